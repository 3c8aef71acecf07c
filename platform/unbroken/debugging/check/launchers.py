"""Running a check's experiments, either in local processes or on Ray."""

import contextlib
import dataclasses
import functools
import secrets
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unbroken.checkpointing.reader import CHECKPOINTS
from unbroken.debugging.check.experiments import Experiment
from unbroken.debugging.check.fork_server import ForkServer
from unbroken.debugging.check.tracing import Trace, Tracer, trace_in_own_process
from unbroken.errors import UnbrokenError
from unbroken.launch.on_ray.capacity import Capacity, check_this_machine, embedded_cpus
from unbroken.launch.on_ray.connection import connect, will_embed
from unbroken.launch.on_ray.driver import run_on_ray
from unbroken.launch.options import LaunchOptions, WorkerRange
from unbroken.launch.plan import Plan, using_storage
from unbroken.launch.signals import StopFlag
from unbroken.monitoring.events import Event, EventSink, Info, Warned
from unbroken.recipes.reference import RecipeReference
from unbroken.run.layout import require_durable
from unbroken.run.ownership import own
from unbroken.run.run import RunReader
from unbroken.storage import open_folder
from unbroken.storage.folder import Folder
from unbroken.storage.location import LocationLike
from unbroken.worker.job import Job


@dataclass(frozen=True)
class ExperimentLauncher:
    scratch: Folder
    # Runs the tracer on the experiment's workers, each in a new process, and returns any failure.
    launch: Callable[[Job, Tracer, Experiment, float | None], UnbrokenError | None]

    def run(
        self,
        experiment: Experiment,
        recipe: RecipeReference,
        values: Mapping[str, Any],
        steps: int,
        timeout: float | None = None,
    ) -> tuple[RunReader, Trace]:
        """Train to `steps`, and delete the checkpoints. `timeout` applies to each launch."""
        place, trace = self.scratch.child(secrets.token_hex(4)), Trace()
        folder, values = place.child("run"), {**values, **experiment.settings}
        with contextlib.ExitStack() as stack:
            with using_storage(self.scratch):
                launch = stack.enter_context(own(folder))
            for stop in (*experiment.stops, steps):
                job = Job(folder.location, launch, recipe, values, stop)
                tracer = Tracer(place.child(f"to-{stop}").location, experiment.kill_in_step)
                failure = self.launch(job, tracer, experiment, timeout)
                for worker_trace in tracer.traces():
                    trace.extend(worker_trace)
                if failure:
                    trace.record_error(failure)
                    break
                experiment = experiment.after_a_stop()
        folder.delete_folder(CHECKPOINTS)
        return RunReader(folder), trace


@contextlib.contextmanager
def local_launcher() -> Iterator[ExperimentLauncher]:
    """Starts two fork servers, since a process's hash seed is fixed when Python starts."""

    def launch(
        job: Job, tracer: Tracer, experiment: Experiment, timeout: float | None
    ) -> UnbrokenError | None:
        size, store_file = experiment.workers, str(scratch / f"store-{secrets.token_hex(4)}")
        tasks = [
            functools.partial(trace_in_own_process, tracer, job, rank, size, store_file)
            for rank in range(size)
        ]
        failure = (other if experiment.other_hash_seed else usual).run(tasks, timeout)
        return UnbrokenError(failure) if failure else None

    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="unbroken-check-")))
        usual = stack.enter_context(contextlib.closing(ForkServer(scratch, hash_seed=1)))
        other = stack.enter_context(contextlib.closing(ForkServer(scratch, hash_seed=2)))
        yield ExperimentLauncher(open_folder(scratch), launch)


@contextlib.contextmanager
def ray_launcher(
    plan: Plan,
    options: LaunchOptions,
    workers: int,
    run_dir: LocationLike | None,
    report: EventSink,
) -> Iterator[ExperimentLauncher]:
    """Launches as `train` does, into a new folder inside `run_dir` that is deleted afterwards."""
    threads, stop_flag = plan.config.settings.threads, StopFlag()

    def launch(
        job: Job, tracer: Tracer, experiment: Experiment, timeout: float | None
    ) -> UnbrokenError | None:
        """Ignores `timeout`, since a cluster may have to grow first."""
        count = WorkerRange(experiment.workers, experiment.workers)
        restarts = 0 if experiment.kill_in_step is None else 1
        own_options = dataclasses.replace(options, workers=count, max_failures=restarts)
        causes: list[str] = []

        def on_event(event: Event) -> None:
            if isinstance(event, Warned):
                causes.append(event.text)
            elif isinstance(event, Info):
                report(event)

        try:
            outcome = run_on_ray(job, plan.config, own_options, on_event, stop_flag, tracer)
        except UnbrokenError as error:  # leave out the warning about the deliberate kill
            return type(error)("\n".join([*causes[restarts:], str(error)]))
        if stop := stop_flag():
            raise SystemExit(128 + (stop.signal or 0))
        if outcome.signal:
            raise UnbrokenError(f"The check was cut short ({outcome.reason}). Start it again.")
        return None

    if will_embed(options.address):
        check_this_machine(workers, options.hardware)
    with contextlib.ExitStack() as stack:
        stack.enter_context(stop_flag.listening())
        if run_dir is None:
            run_dir = stack.enter_context(tempfile.TemporaryDirectory())
        parent, name = open_folder(run_dir), f"unbroken-check-{secrets.token_hex(4)}"
        require_durable(parent)
        with using_storage(parent):
            parent.write(f"{name}/README", b"`unbroken check` deletes this folder when it ends.\n")
        stack.callback(parent.delete_folder, name)
        cpus = embedded_cpus(workers * (options.hardware.cpus or threads))
        stack.enter_context(connect(options.address, plan.recipe.search_path, cpus, report))
        capacity = Capacity.of_cluster()
        capacity.require(workers, capacity.worker_resources(options.hardware, threads))
        yield ExperimentLauncher(parent.child(name), launch)
