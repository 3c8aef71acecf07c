"""One writer at a time, with no lock that a kill could leave stale.

A launch (one `train` or `resume` command) owns the run for as long as it lives. Within it, rank 0
of the current worker group is the writer. Both are named in a token file, which the writer checks
before each change, so one that outlives its launch or its group is fenced off.
"""

import contextlib
import fcntl
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from unbroken.errors import InputError, SupersededError, UnbrokenError
from unbroken.storage.folder import Folder

FOLDER = ".owner"
_TOKEN = f"{FOLDER}/token"
_HEARTBEAT = f"{FOLDER}/heartbeat"
_LAUNCH_LOCK = f"{FOLDER}/launch.lock"
_WRITE_LOCK = f"{FOLDER}/write.lock"

HEARTBEAT_SECONDS = 3.0
SILENCE_SECONDS = 12.0  # without a heartbeat, after which a launch on another machine is dead
_WRITE_PATIENCE = 60.0


@contextlib.contextmanager
def own(folder: Folder) -> Iterator[str]:
    """Own the run, or refuse if a live process does. Yields the launch's token."""
    launch = secrets.token_hex(8)
    with contextlib.ExitStack() as stack:
        locked = _lock_launch(folder, stack)
        if not locked and (holder := _live_holder(folder)):
            raise _in_use(folder, holder)
        with folder.lock(_WRITE_LOCK, _WRITE_PATIENCE):
            _write_json(folder, _TOKEN, {"launch": launch, **_identity(folder)})
        if not locked:
            stack.enter_context(_heartbeat(folder, launch))
        yield launch


def is_owned(folder: Folder) -> bool:
    """Whether a live launch owns the run. This writes nothing, and turns no launch away."""
    if _is_locked(folder):
        return True
    beat = _own_heartbeat(folder)
    if beat and beat["machine"] != _machine() and abs(time.time() - beat["time"]) < SILENCE_SECONDS:
        return True  # unlike a takeover, a look can afford to be wrong for these seconds
    return _live_holder(folder) is not None


@contextlib.contextmanager
def as_owner(folder: Folder, launch: str) -> Iterator[dict[str, Any]]:
    """Wrap a launch's own changes in this. It raises if another launch has taken over."""
    with folder.lock(_WRITE_LOCK, _WRITE_PATIENCE):
        yield require_launch(folder, launch)


class Fence:
    """Makes this process the launch's writer, in place of any earlier one."""

    def __init__(self, folder: Folder, launch: str) -> None:
        self._folder = folder
        self._writer = secrets.token_hex(8)
        with as_owner(folder, launch) as token:
            _write_json(folder, _TOKEN, token | {"writer": self._writer})

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Wrap each change in this. Where there are locks, no takeover can come in between."""
        with self._folder.lock(_WRITE_LOCK, _WRITE_PATIENCE):
            if _read_json(self._folder, _TOKEN).get("writer") != self._writer:
                raise _superseded(self._folder)
            yield


def require_launch(folder: Folder, launch: str) -> dict[str, Any]:
    """Check that this process sees the very folder that `launch` owns."""
    token = _read_json(folder, _TOKEN)
    if not token:
        raise InputError(
            f"{folder} cannot be seen from the worker on {socket.gethostname()}. "
            "Give a --run-dir that every node shares: a mounted file system, s3:// or gs://."
        )
    if token.get("launch") != launch:
        raise _superseded(folder)
    return token


def _lock_launch(folder: Folder, stack: contextlib.ExitStack) -> bool:
    while True:
        try:
            # The moment of patience lets a process that was just killed finish dying.
            return stack.enter_context(folder.lock(_LAUNCH_LOCK, patience=1.0))
        except TimeoutError:
            if _is_locked(folder):  # else someone who only looks was held up at that instant
                raise _in_use(folder, _read_json(folder, _TOKEN)) from None


def _is_locked(folder: Folder) -> bool:
    """Takes the lock for an instant, and shared, so that those who look do not see each other."""
    try:
        with folder.open(_LAUNCH_LOCK) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:  # there may be no such file, or no locks
        return isinstance(error, BlockingIOError)
    return False


def _own_heartbeat(folder: Folder) -> dict[str, Any] | None:
    """Not one that was copied with the run."""
    beat = _read_json(folder, _HEARTBEAT)
    return beat if beat.get("run") == _identity(folder)["run"] else None


def _live_holder(folder: Folder) -> dict[str, Any] | None:
    if not (beat := _own_heartbeat(folder)):
        return None
    if beat["machine"] == _machine():
        return beat if _started_at(beat["pid"]) == beat["started"] else None
    # Clocks may disagree, so only an old beat is judged by its time. A new one is watched.
    deadline = time.monotonic() + SILENCE_SECONDS * (time.time() - beat["time"] < 120)
    while time.monotonic() < deadline:
        time.sleep(HEARTBEAT_SECONDS / 6)
        if (latest := _read_json(folder, _HEARTBEAT)) != beat:
            return latest or None
    return None


@contextlib.contextmanager
def _heartbeat(folder: Folder, launch: str) -> Iterator[None]:
    ended = threading.Event()

    def beat() -> None:
        require_launch(folder, launch)
        _write_json(folder, _HEARTBEAT, {"time": time.time(), **_identity(folder)})

    def keep_beating() -> None:
        while not ended.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError, UnbrokenError):  # the writer meets the same fault
                beat()

    beat()
    thread = threading.Thread(target=keep_beating, daemon=True, name="unbroken-heartbeat")
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        with contextlib.suppress(OSError, UnbrokenError):
            require_launch(folder, launch)
            folder.delete(_HEARTBEAT)


def _identity(folder: Folder) -> dict[str, Any]:
    return {
        "run": str(folder).partition("?")[0],
        "host": socket.gethostname(),
        "machine": _machine(),
        "pid": os.getpid(),
        "started": _started_at(os.getpid()),
    }


def _machine() -> str:
    """Equal for two processes only if a process id means the same to both."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{Path('/proc/self/ns/pid').stat().st_ino}"
    except OSError:
        return socket.gethostname()


def _started_at(pid: int) -> int | None:
    """Tells a process from a later one with the same id. None if it is dead."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return round(100 * (process.create_time() - psutil.boot_time()))  # immune to clock changes
    except psutil.Error:
        return None


def _read_json(folder: Folder, name: str) -> dict[str, Any]:
    try:
        return json.loads(folder.read(name))
    except (FileNotFoundError, ValueError):
        return {}


def _write_json(folder: Folder, name: str, content: dict[str, Any]) -> None:
    # Of one length, because a read from S3 asks for the size first and may straddle a rewrite.
    folder.write(name, json.dumps(content).ljust(2048).encode())


def _in_use(folder: Folder, holder: dict[str, Any]) -> InputError:
    who = f"process {holder['pid']} on {holder['host']}" if holder else "another process"
    return InputError(f"{folder} is in use by {who}. Stop that first, or choose another --run-dir.")


def _superseded(folder: Folder) -> SupersededError:
    return SupersededError(f"Another process has taken over {folder}, so this one stops.")
