"""Making a stop signal count while the main thread is stuck outside Python, where no handler runs.

Python's C-level handler still writes the signal's number to a socket, which a small child process
reads. The child sends it back to the watchdog's thread. If the stuck call holds the GIL, that
thread is silent too, and the child kills the process. This file is also the child's program, so it
imports only the standard library.
"""

import contextlib
import math
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Collection, Iterator

SILENT_SECONDS = 30


@contextlib.contextmanager
def last_resort(
    signals: Collection[int], on_signal: Callable[[int], None], seconds_left: float
) -> Iterator[Callable[[], None]]:
    """Yields a function that a thread must call often. Only the main thread can enter this."""
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    arguments = map(str, (SILENT_SECONDS, seconds_left, *map(int, signals)))
    with theirs:
        child = os.posix_spawn(
            sys.executable,
            [sys.executable, "-I", "-S", __file__, *arguments],
            os.environ,
            file_actions=[(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)],
            setsigmask=signals,  # a terminal or a scheduler sends them to every process
        )

    def keep_in_touch() -> None:
        with contextlib.suppress(OSError):
            ours.send(b"\0")
            for number in ours.recv(16):
                on_signal(number)

    previous = signal.set_wakeup_fd(ours.fileno(), warn_on_full_buffer=False)
    try:
        yield keep_in_touch
    finally:
        signal.set_wakeup_fd(previous)
        ours.close()
        with contextlib.suppress(OSError):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _watch(patience: float, seconds_left: float, *signals: float) -> None:
    parent, deadline, silence = os.getppid(), time.monotonic() + seconds_left, 0
    while silence < patience:
        if select.select([0], [], [], 1.0)[0]:
            if not (received := os.read(0, 4096)):
                return
            if stops := bytes(number for number in received if number in signals):
                deadline = -math.inf
                os.write(0, stops)
            silence = 0 if 0 in received else silence
        elif time.monotonic() >= deadline:
            silence += 1
    if os.getppid() == parent:
        with contextlib.suppress(OSError):
            os.write(2, b"The process does not answer, and is killed. It can be resumed.\n")
        os.kill(parent, signal.SIGKILL)


if __name__ == "__main__":
    with contextlib.suppress(OSError):  # the parent was killed
        _watch(*map(float, sys.argv[1:]))
