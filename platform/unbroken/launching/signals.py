"""Turning signals and a time limit into a request to stop."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

from unbroken.events import Stop

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class StopFlag:
    """Calling the flag returns the first stop that was requested, or None. It is never reset."""

    def __init__(self, seconds: float | None = None) -> None:
        self._deadline = None if seconds is None else time.monotonic() + seconds
        self._stop: Stop | None = None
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

        received: list[int] = []

        def handle(number: int, _: FrameType | None) -> None:
            received.append(number)
            if received.count(signal.SIGINT) > 1:
                os._exit(128 + signal.SIGINT)
            self.on_signal(number)
            again = " Ctrl-C again exits at once, unsaved." if number == signal.SIGINT else ""
            # Bypass sys.stderr: the signal may have interrupted code that holds its lock.
            with contextlib.suppress(OSError):
                os.write(2, f"\nStopping after this step.{again}\n".encode())

        previous = {number: signal.signal(number, handle) for number in STOP_SIGNALS}
        self.is_listening = True
        try:
            yield
        finally:
            self.is_listening = False
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
