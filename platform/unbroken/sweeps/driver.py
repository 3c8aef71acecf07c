"""The driver's side of a sweep: fit the trials to the cluster, start Tune, and watch."""

import contextlib
import dataclasses
import json
import logging
import tempfile
from collections.abc import Iterator
from concurrent.futures import wait
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler, TrialScheduler

from unbroken.errors import UnbrokenError
from unbroken.launch.on_ray import private
from unbroken.launch.on_ray.capacity import Capacity, Resources, describe_workers, embedded_cpus
from unbroken.launch.on_ray.connection import connect, environment
from unbroken.launch.on_ray.driver import COLLECT_SECONDS, collect_mail
from unbroken.launch.on_ray.relay import start_relay
from unbroken.launch.on_ray.roster import Roster
from unbroken.launch.on_ray.trainer import in_background
from unbroken.launch.options import Hardware, LaunchOptions, WorkerRange
from unbroken.launch.watchdog.stalls import WakingTime
from unbroken.monitoring.events import EventSink, Info, Saved, Warned
from unbroken.sweeps.display import SweepDisplay
from unbroken.sweeps.plan import SweepPlan
from unbroken.sweeps.trainable import TrialActor, TrialContext
from unbroken.sweeps.trial_manager import TrialManager

_MAX_FALSE_STARTS = 2  # how often in a row an actor may die before its first result
_DEFAULT_CONCURRENCY = 64  # for a cluster that does not say how far it can grow
# The actor of a multi-worker trial only drives its workers, so it leaves all CPUs to them.
_DRIVER_ONLY = {private.HEAD_NODE: 0.001}


@contextlib.contextmanager
def on_cluster(
    plan: SweepPlan, address: str | None, report: EventSink
) -> Iterator[tuple[Capacity, Resources]]:
    """A cluster that can hold a trial, and what each worker gets. Nested calls share one Ray."""
    space = plan.space
    threads = max(plan.config(values).settings.threads for values in plan.trainings)
    trials = min(space.concurrency or 1, plan.trial_count)  # Ray starts a process for each CPU
    cpus = trials * space.workers * (space.cpus_per_worker or threads)
    with connect(address, embedded_cpus(cpus), report):
        capacity = Capacity.of_cluster()
        resources = capacity.worker_resources(space.hardware, threads)
        capacity.require(space.workers, resources)
        yield capacity, resources


def run_trials(
    manager: TrialManager, launch: str, address: str | None, display: SweepDisplay
) -> None:
    plan, space = manager.plan, manager.plan.space
    with contextlib.ExitStack() as stack:
        capacity, resources = stack.enter_context(on_cluster(plan, address, display))
        # Tune cannot see the workers of a TorchTrainer, so we limit the concurrency ourselves.
        room = int(min(capacity.room_at_most(resources), 10**6)) // space.workers
        at_once = min(space.concurrency or _DEFAULT_CONCURRENCY, room, manager.trials_left)
        display(Info(f"{at_once} at a time, each on {describe_workers(space.workers, resources)}."))
        if reason := capacity.why_waiting(space.workers, resources):
            display(Info(reason))

        relay = start_relay()
        stack.callback(ray.kill, relay)
        context = TrialContext(
            location=manager.folder.location,
            launch=launch,
            recipe=plan.pickled_recipe,
            options=_trial_options(plan, resources),
            lineage=plan.lineage,
            relay=relay,
            working_directory=str(Path.cwd()),
        )
        stack.enter_context(environment(_tune_environment(at_once)))
        scratch = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        bundle = resources if space.workers == 1 else _DRIVER_ONLY
        slots = _Slots(manager, relay)
        tuned = in_background(lambda: _tuner(context, bundle, slots, at_once, scratch).fit())
        roster = Roster(WakingTime())
        restarts = plan.config(plan.trainings[0]).settings.hang_timeout is not None
        while True:
            ended = bool(wait([tuned], COLLECT_SECONDS).done)
            mail = collect_mail(relay, stop := manager.stop_flag())
            display.update(mail.messages)
            for number, message in mail.messages:
                if isinstance(message, Saved):
                    manager.on_saved(number, message.step)
            if ended:
                break
            for number, heartbeat in mail.heartbeats.items():
                roster.note(number, heartbeat)
            # A trial watches its own progress, but cannot notice that its process is frozen.
            if restarts and (frozen := roster.find_frozen(is_stopping=bool(stop))):
                display(Warned(f"Trial {frozen.sender} {frozen.symptom} It is killed."))
                roster.kill(frozen.sender)
    if error := tuned.exception() or (not manager.is_done() and slots.error):
        raise UnbrokenError(f"The sweep failed: {error}\nRun the same command to resume it.")


def _trial_options(plan: SweepPlan, resources: Resources) -> LaunchOptions:
    space = plan.space
    if space.workers == 1:
        hardware = Hardware(gpus=resources.get("GPU", 0))
        return LaunchOptions(local=True, hardware=hardware, inexact=plan.inexact)
    hardware = Hardware(resources.get("GPU", 0), resources["CPU"], space.accelerator_type)
    workers = WorkerRange(space.workers, space.workers)
    return LaunchOptions(workers, hardware=hardware, inexact=plan.inexact)


def _tune_environment(at_once: int) -> dict[str, str]:
    return {
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # each trial has logs of its own
        "RAY_AIR_NEW_OUTPUT": "0",  # the new output ignores verbose=0
        "TUNE_GLOBAL_CHECKPOINT_S": "86400",
        "TUNE_MAX_PENDING_TRIALS_PG": str(at_once),
        "TUNE_WARN_THRESHOLD_S": "3600",
        "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    }


def _tuner(
    context: TrialContext, bundle: Resources, slots: "_Slots", at_once: int, scratch: str
) -> tune.Tuner:
    for name in ("ray.tune", "ray.air", "ray.train"):  # we report crashed trials ourselves
        logging.getLogger(name).setLevel(logging.CRITICAL)
    trainable: Any = tune.with_parameters(TrialActor, context=context)
    return tune.Tuner(
        tune.with_resources(trainable, tune.PlacementGroupFactory([bundle])),
        param_space={"slot": tune.grid_search(list(range(at_once)))},
        tune_config=tune.TuneConfig(
            scheduler=_Scheduler(slots),
            trial_name_creator=lambda trial: f"slot-{trial.config['slot']}",
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name=f"unbroken-sweep-{context.launch}",
            storage_path=scratch,
            verbose=0,
            stop=_Stopper(slots),
            callbacks=[_Callback(slots)],
            failure_config=tune.FailureConfig(max_failures=_MAX_FALSE_STARTS),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    )


class _Slots:
    """A slot is what Tune calls a trial: one actor. It trains leg after leg of our trials.

    If each leg were a Tune trial, Tune would end the idle actors whenever a round has to wait.
    """

    def __init__(self, manager: TrialManager, relay: Any) -> None:
        self.manager, self._relay = manager, relay
        self._working: dict[int, int | None] = {}  # by live slot, the trial that it trains
        self.error: object = None

    def on_result(self, slot: int, update: str | None, must_restart: bool) -> bool:
        """Gives the slot its next leg, if there is one. Returns whether it is still needed."""
        if number := self._working.get(slot):
            self.manager.on_update(number, json.loads(update or ""))
        if (leg := None if must_restart else self.manager.next_leg()) or number:
            ray.get(self._relay.order.remote(slot, leg and dataclasses.asdict(leg)))
        self._working[slot] = leg.number if leg else None
        is_spare = len(self._working) > self.manager.trials_left or self.manager.stop_flag()
        if is_spare and not leg:
            del self._working[slot]
        return slot in self._working

    def on_crash(self, slot: int, error: object) -> None:
        self.error = error
        if number := self._working.pop(slot, None):
            ray.get(self._relay.order.remote(slot, None))
            self.manager.on_crash(number, error)


class _TuneAdapter:
    """Forwards Tune's calls to the slots, and keeps those out of Tune's snapshots."""

    def __init__(self, slots: _Slots) -> None:
        super().__init__()
        self.slots = slots

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def __deepcopy__(self, _: Any) -> Any:
        return self


class _Scheduler(_TuneAdapter, FIFOScheduler):
    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        trial.max_failures = trial.num_failures + _MAX_FALSE_STARTS + 1
        is_needed = self.slots.on_result(
            trial.config["slot"], result["update"], result["must_restart"]
        )
        return TrialScheduler.CONTINUE if is_needed else TrialScheduler.STOP


class _Callback(_TuneAdapter, tune.Callback):
    def on_trial_recover(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self.slots.on_crash(trial.config["slot"], trial.get_error())

    on_trial_error = on_trial_recover


class _Stopper(_TuneAdapter, tune.Stopper):
    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.slots.manager.is_done()
