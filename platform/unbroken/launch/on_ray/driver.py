"""The driver's watch over one job on Ray: it passes messages both ways until the job ends."""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

from unbroken.errors import InputError, UnbrokenError
from unbroken.launch.on_ray.capacity import Capacity, Resources
from unbroken.launch.on_ray.placement import Placement, place_workers
from unbroken.launch.on_ray.relay import Failure, Mail, Message, Restarting
from unbroken.launch.on_ray.supervisor import Supervisor
from unbroken.launch.on_ray.trainer import TEARDOWN_SECONDS, BackgroundTrainer, GroupRequest
from unbroken.launch.signals import StopFlag
from unbroken.launch.watchdog.stalls import Hang
from unbroken.monitoring.events import (
    AT_STEP,
    FAULTY_NODE,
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
from unbroken.run.run import RunReader
from unbroken.worker.job import Job, TrainingFunction

COLLECT_SECONDS = 0.25
_WAITING_NOTICE_SECONDS = 60.0


def collect_mail(relay: Any, stop: Stop | None) -> Mail:
    import ray

    try:
        return ray.get(relay.collect.remote(stop))
    except ray.exceptions.RayError as error:
        raise _resumable(f"Ray itself failed: {error}") from None


@dataclass
class JobDriver:
    """Gives the job to a TorchTrainer, and handles the workers' messages."""

    function: TrainingFunction
    job: Job
    trainer: BackgroundTrainer
    placement: Placement
    resources: Resources
    supervisor: Supervisor
    report: EventSink
    stop_flag: StopFlag
    training: bool = False
    next_notice: float = 0.0
    hang: Hang | None = None  # if the supervisor has killed a worker, and the restart is to come
    must_leave_a_node: bool = False
    has_restarted: bool = False

    def run(self, max_failures: int) -> Outcome:
        trainer = self.trainer
        request, keeps_workers = GroupRequest(self.placement, self.resources, max_failures), False
        try:
            if not trainer.is_up_for(request):
                self._say_why_waiting(Capacity.why_waiting)
            trainer.submit(self.function, self.job, request)
            outcome = self._watch(trainer.fitted, trainer.relay)
            has_ended_as_planned = outcome.status != "stopped" or outcome.reason == AT_STEP.reason
            # After a restart, the next job would not have all of its max_failures.
            if (
                keeps_workers := trainer.keeps_workers
                and has_ended_as_planned
                and not self.has_restarted
            ):
                trainer.withdraw_job()
            return outcome
        finally:
            if not keeps_workers:
                trainer.close(waits=trainer.keeps_workers)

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
                return Outcome.stopped(stop, RunReader(self.job.location).checkpoints.newest_step())
            if ended:
                raise _resumable(_explain_end(fitted))
            if not self.training:
                self._say_why_waiting(Capacity.why_too_small)

    def _collect(self, relay: Any) -> list[tuple[int, Message]]:
        mail = collect_mail(
            relay, self.stop_flag() or (FAULTY_NODE if self.must_leave_a_node else None)
        )
        for rank, heartbeat in mail.heartbeats.items():
            self.supervisor.note(rank, heartbeat)
        return mail.messages

    def _end(self, last: Outcome | Failure, fitted: Future[Any], relay: Any) -> Outcome:
        self.supervisor.retire_group()
        self._wait_for_survivors(fitted, relay)
        # After a hang, Ray may be starting new workers, and would not end by itself.
        if not (self.hang or self.trainer.keeps_workers):
            wait([fitted], TEARDOWN_SECONDS)
        if isinstance(last, Failure):
            raise (InputError if last.is_bad_input else UnbrokenError)(last.text)
        return last

    def _wait_for_survivors(self, fitted: Future[Any], relay: Any) -> None:
        """A surviving worker may be saving. The controller's `on_shutdown` limits its time."""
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
                self.has_restarted = True
            case MachineFailed():
                self.report(message)
                run, workers = RunReader(self.job.location), self.placement.workers
                better = place_workers(run, workers, self.resources, ignore)
                self.must_leave_a_node = bool(better.avoided - self.placement.avoided)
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
