"""Training a check's experiments with a tracer, in new local processes or on Ray."""

import contextlib
import dataclasses
import secrets
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unbroken.checkpointing.reader import CHECKPOINTS
from unbroken.debugging.check.experiments import Experiment
from unbroken.debugging.check.tracing import Trace, Tracer
from unbroken.errors import UnbrokenError
from unbroken.launch.fork_server import ForkLauncher, ForkServer
from unbroken.launch.launcher import Launcher
from unbroken.launch.on_ray.launcher import RayLauncher
from unbroken.launch.options import LaunchOptions, WorkerRange
from unbroken.launch.plan import Plan, using_storage
from unbroken.launch.signals import StopFlag
from unbroken.monitoring.events import Event, EventSink, Info, Warned, ignore
from unbroken.recipes.reference import RecipeReference
from unbroken.run.layout import require_durable
from unbroken.run.ownership import own
from unbroken.run.run import RunReader
from unbroken.settings.config import Config
from unbroken.storage import open_folder
from unbroken.storage.folder import Folder
from unbroken.storage.location import LocationLike
from unbroken.worker.job import Job


@dataclass(frozen=True)
class TracedRuns:
    scratch: Folder
    # For an experiment and a timeout. The launcher must give every job new processes.
    launcher_for: Callable[[Experiment, float | None], Launcher]
    report: EventSink = ignore
    stop_flag: StopFlag = dataclasses.field(default_factory=StopFlag)

    def run(
        self,
        experiment: Experiment,
        recipe: RecipeReference,
        config: Config,
        free_settings: Mapping[str, Any],
        steps: int,
        timeout: float | None = None,
    ) -> tuple[RunReader, Trace]:
        """Train to `steps`, and delete the checkpoints. `timeout` applies to each launch."""
        place, trace = self.scratch.child(secrets.token_hex(4)), Trace()
        folder = place.child("run")
        values = {**config.values(), **free_settings, **experiment.settings}
        with contextlib.ExitStack() as stack:
            with using_storage(self.scratch):
                ticket = stack.enter_context(own(folder))
            for stop in (*experiment.stops, steps):
                job = Job(folder.location, ticket, recipe, values, stop, inexact=True)
                tracer = Tracer(place.child(f"to-{stop}").location, experiment.kill_in_step)
                failure = self._train(self.launcher_for(experiment, timeout), tracer, job, config)
                for worker_trace in tracer.traces():
                    trace.extend(worker_trace)
                if failure:
                    trace.record_error(failure)
                    break
                experiment = experiment.after_a_stop()
        folder.delete_folder(CHECKPOINTS)
        return RunReader(folder), trace

    def _train(
        self, launcher: Launcher, tracer: Tracer, job: Job, config: Config
    ) -> UnbrokenError | None:
        """Returns the failure, if any."""
        warnings: list[str] = []

        def on_event(event: Event) -> None:
            if isinstance(event, Warned):
                warnings.append(event.text)
            elif isinstance(event, Info):
                self.report(event)

        try:
            outcome = launcher.train(tracer, job, config, on_event, self.stop_flag)
        except UnbrokenError as error:
            if tracer.kill_in_step is not None:
                del warnings[:1]  # which tells of that kill
            return type(error)("\n".join([*warnings, str(error)]))
        if stop := self.stop_flag():
            raise SystemExit(128 + (stop.signal or 0))
        if outcome.signal:
            raise UnbrokenError(f"The check was cut short ({outcome.reason}). Start it again.")
        return None


@contextlib.contextmanager
def local_runs() -> Iterator[TracedRuns]:
    """Starts two fork servers, since a process's hash seed is fixed when Python starts."""

    def launcher_for(experiment: Experiment, timeout: float | None) -> Launcher:
        server = other if experiment.other_hash_seed else usual
        return ForkLauncher(server, experiment.workers, timeout)

    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="unbroken-check-")))
        usual = stack.enter_context(contextlib.closing(ForkServer(scratch, hash_seed=1)))
        other = stack.enter_context(contextlib.closing(ForkServer(scratch, hash_seed=2)))
        yield TracedRuns(open_folder(scratch), launcher_for)


@contextlib.contextmanager
def runs_on_ray(
    plan: Plan, options: LaunchOptions, run_dir: LocationLike | None, report: EventSink
) -> Iterator[TracedRuns]:
    """They go into a new folder inside `run_dir`, which is deleted afterwards."""

    def launcher_for(experiment: Experiment, _timeout: float | None) -> Launcher:
        """With no timeout, since a cluster may have to grow first."""
        workers = WorkerRange(experiment.workers, experiment.workers)
        restarts = 0 if experiment.kill_in_step is None else 1
        return RayLauncher(dataclasses.replace(options, workers=workers, max_failures=restarts))

    ray, stop_flag = RayLauncher(options), StopFlag()
    ray.require_gpus(options.workers)
    with contextlib.ExitStack() as stack:
        stack.enter_context(stop_flag.listening())
        if run_dir is None:
            run_dir = stack.enter_context(tempfile.TemporaryDirectory())
        parent, name = open_folder(run_dir), f"unbroken-check-{secrets.token_hex(4)}"
        require_durable(parent)
        with using_storage(parent):
            parent.write(f"{name}/README", b"`unbroken check` deletes this folder when it ends.\n")
        stack.callback(parent.delete_folder, name)
        stack.enter_context(ray.connected(options.workers, plan.config.settings.threads, report))
        yield TracedRuns(parent.child(name), launcher_for, report, stop_flag)
