"""The driver's side of a run on Ray: size the group, start it, and pass messages both ways."""

import dataclasses
import logging
import os
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unbroken.errors import InputError, UnbrokenError
from unbroken.events import (
    FAULTY_NODE,
    PREEMPTED,
    REGROUPING,
    EventSink,
    Info,
    MachineFailed,
    Outcome,
    Started,
    Stop,
    Warned,
    ignore,
)
from unbroken.launching.job import Job, TrainingFunction
from unbroken.launching.on_ray import private
from unbroken.launching.on_ray.capacity import (
    Capacity,
    Resources,
    check_this_machine,
    embedded_cpus,
)
from unbroken.launching.on_ray.connection import connect, environment, will_embed
from unbroken.launching.on_ray.placement import Placement, place_workers
from unbroken.launching.on_ray.relay import Failure, Mail, Message, Restarting, start_relay
from unbroken.launching.on_ray.supervisor import Supervisor
from unbroken.launching.options import LaunchOptions, WorkerRange
from unbroken.launching.signals import StopFlag
from unbroken.launching.training_function import run_job
from unbroken.launching.watchdog.stalls import Hang
from unbroken.numerics import numerics
from unbroken.randomness import CPU
from unbroken.recipes.setup import Setup
from unbroken.run.run import Run
from unbroken.run.stall_notice import stall_notice
from unbroken.settings.config import Config

COLLECT_SECONDS = 0.25
_TEARDOWN_SECONDS = 15.0
_WAITING_NOTICE_SECONDS = 60.0
_RESIZE_SECONDS = 15.0  # how often an elastic run looks for new nodes
_POINTERS_KEPT = 20

# Ray reads these when `fit` starts. A value in the user's environment wins.
_TRAIN_ENVIRONMENT = {
    # Finishing and restarting wait for the next poll, but each poll takes CPU from every worker.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "1",
    "RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S": "1",
    # How long Ray waits for a placement before planning another, as it must after losing a node.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "15",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


def run_on_ray(
    job: Job,
    config: Config,
    options: LaunchOptions,
    report: EventSink,
    stop_flag: StopFlag,
    function: TrainingFunction = run_job,
) -> Outcome:
    settings = config.settings
    workers = options.workers and WorkerRange(
        *(min(n, settings.microbatches) for n in options.workers)
    )
    if workers != options.workers:
        limit = f"The run has microbatches={settings.microbatches}, and more workers cannot help"
        report(Warned(f"{limit}. Starting {workers}, not {options.workers}."))
    if will_embed(options.address):
        check_this_machine(workers.least if workers else 1, options.hardware)
        # Find bad data before Ray starts. The result is discarded, so skip deterministic mode,
        # which imports torch's compiler.
        with numerics(settings.model_copy(update={"deterministic": False}), CPU):
            Setup(job.recipe.load(), config, CPU)
    cpus = (workers.most if workers else 1) * (options.hardware.cpus or settings.threads)
    with connect(options.address, job.recipe.search_path, embedded_cpus(cpus), report):
        capacity = Capacity.of_cluster()
        resources = capacity.worker_resources(options.hardware, settings.threads)
        if workers is None:
            count = int(max(min(settings.microbatches, capacity.room_at_most(resources)), 1))
            workers = WorkerRange(count, count)
        if workers.most > 1 and 0 < resources.get("GPU", 0) < 1:
            raise InputError("The workers of one run cannot share a GPU: NCCL does not allow it.")
        capacity.require(workers.least, resources)
        run = Run(job.location)
        with stall_notice(run.folder, job.launch) as publish:
            supervisor = Supervisor(settings.hang_timeout, report, publish)
            while True:  # a run starts again without a node that is preempted or faulty
                placement = place_workers(run, workers, resources, report)
                fit = _Fit(function, job, placement, resources, supervisor, report, stop_flag)
                outcome = fit.run(options.max_failures)
                is_preempted = outcome.reason == PREEMPTED.reason and workers.least < workers.most
                if not (is_preempted or outcome.reason == FAULTY_NODE.reason):
                    return outcome
                if stop := stop_flag():
                    return Outcome.stopped(stop, outcome.step)
                if is_preempted:
                    report(Info(f"A node is being taken away. Step {outcome.step} is saved."))


def in_background(work: Callable[[], Any]) -> Future[Any]:
    """Run `work` in a thread, where Ray Train and Ray Tune install no signal handlers."""
    result: Future[Any] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:  # noqa: BLE001
            result.set_exception(error)

    threading.Thread(target=run, daemon=True, name="unbroken-ray").start()
    return result


def collect_mail(relay: Any, stop: Stop | None) -> Mail:
    import ray

    try:
        return ray.get(relay.collect.remote(stop))
    except ray.exceptions.RayError as error:
        raise _resumable(f"Ray itself failed: {error}") from None


@dataclass
class _Fit:
    """Runs one `TorchTrainer.fit` in the background, and handles the workers' messages."""

    function: TrainingFunction
    job: Job
    placement: Placement
    resources: Resources
    supervisor: Supervisor
    report: EventSink
    stop_flag: StopFlag
    training: bool = False
    next_notice: float = 0.0
    hang: Hang | None = None  # that is the cause of the coming restart
    leaves_a_node: bool = False

    def run(self, max_failures: int) -> Outcome:
        import ray.train.torch

        logging.getLogger("ray.train").setLevel(logging.ERROR)  # after the import, which sets it
        variables = {key: os.environ.get(key, value) for key, value in _TRAIN_ENVIRONMENT.items()}
        with environment(variables), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as tmp:
            relay = start_relay()
            try:
                self._say_why_waiting(Capacity.why_waiting)
                trainer = self._build_trainer(relay, max_failures, tmp)
                return self._watch(in_background(trainer.fit), relay)
            finally:
                ray.kill(relay)  # any worker that is left, or starts late, stops without the relay

    def _build_trainer(self, relay: Any, max_failures: int, ray_storage: str) -> Any:
        from ray.train.v2.api import config

        from unbroken.launching.on_ray.controller import GroupConfig, OnWorkerFailure, WritePointers
        from unbroken.launching.on_ray.worker import train_on_worker

        function = self.function
        least, most = self.placement.workers
        job = dataclasses.replace(self.job, recipe=self.job.recipe.portable())
        private.start_autoscaling_coordinator()

        # A closure, since the dashboard shows train_loop_config and a URI may hold credentials.
        # Ray pickles the closure, so it must not refer to `self`.
        def train_loop_per_worker() -> None:
            train_on_worker(function, job, relay)

        return private.lean_torch_trainer()(
            train_loop_per_worker,
            torch_config=GroupConfig(str(Path.cwd())),
            scaling_config=config.ScalingConfig(
                num_workers=most if least == most else (least, most),
                use_gpu="GPU" in self.resources,
                resources_per_worker=self.resources,
                label_selector=self.placement.label_selector,
                elastic_resize_monitor_interval_s=_RESIZE_SECONDS,
            ),
            run_config=config.RunConfig(
                # Ray Train's own folder is new for each launch. A resume needs nothing from it.
                name=f"unbroken-{job.recipe.name}-{job.launch}",
                storage_path=ray_storage,
                failure_config=config.FailureConfig(max_failures=max_failures),
                checkpoint_config=config.CheckpointConfig(num_to_keep=_POINTERS_KEPT),
                callbacks=[OnWorkerFailure(relay), WritePointers()],
            ),
        )

    def _watch(self, fitted: Future[Any], relay: Any) -> Outcome:
        while True:
            ended = bool(wait([fitted], COLLECT_SECONDS).done)
            for _, message in self._collect(relay):
                if last := self._handle(message):
                    return self._end(last, fitted, relay)
            stop = self.stop_flag()
            if hang := self.supervisor.check(is_stopping=bool(stop)):
                self.hang, self.training = hang, False
                if hang.is_hopeless:
                    return self._end(Failure(hang.cause, is_bad_input=False), fitted, relay)
            if stop and not self.training:  # nothing is left to save, so wait for no new workers
                self._wait_for_survivors(fitted, relay)
                return Outcome.stopped(stop, Run(self.job.location).checkpoints.newest_step())
            if ended:
                raise _resumable(_explain_end(fitted))
            if not self.training:
                self._say_why_waiting(Capacity.why_too_small)

    def _collect(self, relay: Any) -> list[tuple[int, Message]]:
        mail = collect_mail(
            relay, self.stop_flag() or (FAULTY_NODE if self.leaves_a_node else None)
        )
        for rank, presence in mail.presences.items():
            self.supervisor.note(rank, presence)
        return mail.messages

    def _end(self, last: Outcome | Failure, fitted: Future[Any], relay: Any) -> Outcome:
        self.supervisor.retire_group()
        self._wait_for_survivors(fitted, relay)
        if not self.hang:  # else Ray may be starting new workers
            wait([fitted], _TEARDOWN_SECONDS)  # for Ray to free the workers
        if isinstance(last, Failure):
            raise (InputError if last.is_bad_input else UnbrokenError)(last.text)
        return last

    def _wait_for_survivors(self, fitted: Future[Any], relay: Any) -> None:
        """One may be saving the last step. The controller's `on_shutdown` limits their time."""
        while self.supervisor.has_survivors() and not wait([fitted], COLLECT_SECONDS).done:
            self._collect(relay)

    def _handle(self, message: Message) -> Outcome | Failure | None:
        """Report a message, or return it if it ends the run."""
        match message:
            case Outcome(reason=REGROUPING.reason):
                self.training = False
                self.report(Info(f"The worker group changes size. Step {message.step} is saved."))
            case Failure(text) if self.hang:  # the controller saw only that a worker died
                causes = [self.hang.cause, *text.splitlines()[1:]]
                return Failure("\n".join(causes), is_bad_input=False)
            case Outcome() | Failure():
                return message
            case Restarting(cause):
                self.supervisor.retire_group()
                self.report(Warned(f"{self.hang.cause} It was killed." if self.hang else cause))
                self.training, self.next_notice, self.hang = False, 0.0, None
            case MachineFailed():
                self.report(message)
                run, workers = Run(self.job.location), self.placement.workers
                better = place_workers(run, workers, self.resources, ignore)
                self.leaves_a_node = bool(better.avoided - self.placement.avoided)
            case _:
                self.training = self.training or isinstance(message, Started)
                self.report(message)
        return None

    def _say_why_waiting(self, ask: Callable[[Capacity, int, Resources], str | None]) -> None:
        if time.monotonic() < self.next_notice:
            return
        reason = ask(Capacity.of_cluster(), self.placement.workers.least, self.resources)
        self.next_notice = time.monotonic() + (_WAITING_NOTICE_SECONDS if reason else 2.0)
        if reason:
            self.report(Info(reason))


def _explain_end(fitted: Future[Any]) -> str:
    from ray.train import WorkerGroupError

    error = fitted.exception()
    if isinstance(error, WorkerGroupError):
        return "The workers failed more often than --max-failures allows."
    return f"Ray Train ended before the run did: {error}"


def _resumable(text: str) -> UnbrokenError:
    return UnbrokenError(f"{text.strip()}\nWhat was saved is intact, and can be resumed.")
