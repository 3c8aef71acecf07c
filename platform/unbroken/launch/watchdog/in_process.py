"""Training in this process, beside a thread that watches it and interrupts a hang."""

import contextlib
import dataclasses
import itertools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

from unbroken.determinism.numerics import release_memory
from unbroken.errors import UnbrokenError
from unbroken.launch.signals import STOP_SIGNALS, StopFlag
from unbroken.launch.watchdog.last_resort import last_resort
from unbroken.launch.watchdog.stalls import Hang, StallMonitor
from unbroken.monitoring.activity import Activity, ActivityClock, Interrupted
from unbroken.monitoring.events import Outcome, Warned
from unbroken.run.run import RunReader
from unbroken.run.stall_notice import stall_notice
from unbroken.worker.job import Job, TrainingFunction, Worker

_POLL_SECONDS = 0.25
UNWIND_SECONDS = 10.0  # for an interrupted thread to show life
_WAKE = signal.SIGURG  # ignored by default, and no scheduler sends it


def run_watched(
    function: TrainingFunction,
    job: Job,
    worker: Worker,
    stop_flag: StopFlag,
    hang_timeout: float | None,
    max_failures: int,
) -> Outcome:
    """After a hang, start again in this process, as Ray would restart a group."""
    run = RunReader(job.location)
    with _bounded_stop(stop_flag) as on_poll, stall_notice(run.folder, job.ticket) as publish:
        monitor = StallMonitor(hang_timeout, worker.report, publish)
        for failures in itertools.count(1):
            watchdog = _Watchdog(
                monitor, dataclasses.replace(worker, clock=ActivityClock()), on_poll
            )
            with contextlib.suppress(Interrupted), watchdog.watching():
                return function(job, watchdog.worker)
            assert watchdog.hang
            if stop := worker.should_stop():
                return Outcome.stopped(stop, run.checkpoints.newest_step())
            if watchdog.hang.is_hopeless or 0 <= max_failures < failures:
                break
            worker.report(Warned(f"{watchdog.hang.cause} Training starts again."))
            release_memory()
    assert watchdog.hang
    raise UnbrokenError(watchdog.hang.cause)


def _bounded_stop(stop_flag: StopFlag) -> contextlib.AbstractContextManager[Callable[[], None]]:
    if stop_flag.is_listening:
        return last_resort(STOP_SIGNALS, stop_flag.on_signal, stop_flag.seconds_left)
    return contextlib.nullcontext(lambda: None)  # as in a sweep's trial, which its driver ends


@dataclasses.dataclass
class _Watchdog:
    monitor: StallMonitor
    worker: Worker
    on_poll: Callable[[], None]
    hang: Hang | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        ended = threading.Event()
        thread = threading.Thread(
            target=self._watch, args=[ended], daemon=True, name="unbroken-watch"
        )
        with contextlib.ExitStack() as stack:
            self._can_wake = threading.current_thread() is threading.main_thread()
            if self._can_wake:
                previous = signal.signal(_WAKE, self._on_signal)
                stack.callback(
                    signal.signal, _WAKE, signal.SIG_DFL if previous is None else previous
                )
            thread.start()
            try:
                yield
            finally:
                self.worker.clock.is_interrupted = False
                ended.set()
                thread.join()
                self.monitor.forget()

    def _on_signal(self, *_: object) -> None:
        if self.worker.clock.is_interrupted:
            raise Interrupted

    def _watch(self, ended: threading.Event) -> None:
        clock = self.worker.clock
        while not ended.wait(_POLL_SECONDS):
            self.on_poll()
            self.monitor.note(0, self.worker.node, reading := clock.read())
            if not (hang := self.monitor.check(bool(self.worker.should_stop()))):
                continue
            # Interrupting has failed before, or cannot help: the clean-up waits for a save.
            if self.hang or reading.activity is Activity.SAVE:
                self._exit(hang)
            self.hang, clock.is_interrupted = hang, True
            if self._can_wake:
                signal.pthread_kill(threading.main_thread().ident or 0, _WAKE)
            if not ended.wait(UNWIND_SECONDS) and clock.is_interrupted:
                self._exit(hang)

    def _exit(self, hang: Hang) -> NoReturn:
        """As safe as a kill. A sweep starts the trial again in a new process."""
        text = "It cannot be interrupted, so the process ends. What was saved can be resumed."
        self.worker.report(Warned(f"{hang.cause} {text}"))
        stop = self.worker.should_stop()
        os._exit(128 + stop.signal if stop and stop.signal else 1)
