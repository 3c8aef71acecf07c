"""Turning signals and a time limit into a request to stop."""

import contextlib
import functools
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from unbroken.monitoring.events import Stop

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class StopFlag:
    """Calling the flag returns the first stop that was requested, or None. It is never reset."""

    def __init__(self, seconds: float | None = None) -> None:
        self._deadline = None if seconds is None else time.monotonic() + seconds
        self._stop: Stop | None = None
        self._announced: set[int] = set()
        self.is_listening = False

    def __call__(self) -> Stop | None:
        if self._deadline is not None and time.monotonic() >= self._deadline:
            self.request(Stop("--stop-after"))
        return self._stop

    @property
    def seconds_left(self) -> float:
        return math.inf if self._deadline is None else self._deadline - time.monotonic()

    def request(self, stop: Stop) -> None:
        self._stop = self._stop or stop

    def on_signal(self, number: int, _: FrameType | None = None) -> None:
        self.request(Stop(signal.Signals(number).name, int(number)))

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Take over the stop signals. A second Ctrl-C exits at once, which is always safe."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = take_stop_signals(self._announce_signal)
        self.is_listening = True
        try:
            yield
        finally:
            self.is_listening = False
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _announce_signal(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and number in self._announced:
            os._exit(128 + signal.SIGINT)
        self.on_signal(number)
        if number in self._announced:  # a job script may send it over and over
            return
        self._announced.add(number)
        again = " Ctrl-C again exits at once, unsaved." if number == signal.SIGINT else ""
        # Bypass sys.stderr: the signal may have interrupted code that holds its lock.
        with contextlib.suppress(OSError):
            os.write(2, f"\nStopping after this step.{again}\n".encode())


def take_stop_signals(handler: Callable[[int, FrameType | None], None]) -> dict[int, Any]:
    """Install a `StopFlag`'s method, and return the former handlers. Needs the main thread."""
    _let_sigterm_end_forks()
    return {number: signal.signal(number, handler) for number in STOP_SIGNALS}


@functools.cache
def _let_sigterm_end_forks() -> None:
    """A recipe's multiprocessing.Pool ends its processes with SIGTERM, and then waits for them."""
    forking = threading.local()

    def hold_sigterm() -> None:  # or one that came before the child's first line would be lost
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def release_sigterm() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def in_child() -> None:
        if isinstance(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), StopFlag):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)  # or the parent would take the child's signals for its own
        release_sigterm()

    os.register_at_fork(
        before=hold_sigterm, after_in_parent=release_sigterm, after_in_child=in_child
    )
