"""The launching command's side: start a sender for each tracker, and say which runs to follow."""

import contextlib
import json
import os
import queue
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import unbroken
from unbroken.monitoring.events import EventSink, Info, Stop, Warned
from unbroken.storage.folder import Folder

# How long the command's end waits for a sender that shows no progress, and in all after a signal.
_SILENT_SECONDS, _SIGNAL_SECONDS = 60.0, 10.0

Follow = Callable[[Folder, bool], None]  # takes a run, and whether it is training


@contextlib.contextmanager
def following(
    trackers: Sequence[str], place: Folder, report: EventSink, stop: Callable[[], Stop | None]
) -> Iterator[Follow]:
    """`place` is the run or the sweep. On leaving, the trackers get what they still lack."""
    senders = [_SenderProcess(tracker, report) for tracker in trackers]

    def follow(run: Folder, is_live: bool) -> None:
        for sender in senders:
            sender.order((os.fspath(run.location), is_live))

    try:
        yield follow
    finally:
        for sender in senders:
            sender.order(None)
        ended_at = time.monotonic()
        for sender in senders:
            if not sender.finish(ended_at, stop):
                command = shlex.join(["unbroken", "track", place.show_relative(), sender.tracker])
                report(
                    Warned(f"{sender.tracker} may lack steps. A resume sends them, or: {command}")
                )


class _SenderProcess:
    def __init__(self, tracker: str, report: EventSink) -> None:
        self.tracker, self._report, self._heard_at = tracker, report, 0.0
        # A Ray job's copy of this package is on no path that a new process has.
        path = [str(Path(unbroken.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "unbroken.tracking.sender", tracker],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))},
            start_new_session=True,
            bufsize=0,
        )
        self._orders: queue.SimpleQueue[object] = queue.SimpleQueue()
        self.order = self._orders.put  # through a thread, so that a full pipe holds up nothing
        self._listener = threading.Thread(target=self._listen, daemon=True, name="unbroken-news")
        self._listener.start()
        threading.Thread(target=self._speak, daemon=True, name="unbroken-orders").start()

    def finish(self, ended_at: float, stop: Callable[[], Stop | None]) -> bool:
        """Returns whether the tracker has everything."""
        while self._process.poll() is None:
            deadline = max(ended_at, self._heard_at) + _SILENT_SECONDS
            if (request := stop()) and request.signal:
                deadline = ended_at + _SIGNAL_SECONDS
            if time.monotonic() > deadline:
                self._process.kill()
            time.sleep(0.05)
        self._listener.join(1.0)
        assert self._process.stdin
        self._process.stdin.close()
        return self._process.returncode == 0

    def _speak(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):  # it has ended
            for order in iter(self._orders.get, None):
                self._process.stdin.write(f"{json.dumps(order)}\n".encode())
            self._process.stdin.write(b"null\n")

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as news:
            for kind, text in map(json.loads, news):
                self._heard_at = time.monotonic()
                if kind != "progress":
                    self._report(Warned(text) if kind == "warning" else Info(text))
