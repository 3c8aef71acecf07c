"""Telling a live launch from a killed one, on storage that has no locks.

A launch keeps rewriting a file of its own. Before a takeover, the new launch watches whether that
file changes, and so depends on no clock. Only `status` looks at the file's age.
"""

import contextlib
import itertools
import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Self

import psutil

from unbroken.run.claims import OWNER
from unbroken.storage.folder import Folder
from unbroken.wording import printable

HEARTBEAT_SECONDS = 3.0
SILENCE_SECONDS = 12.0  # without a heartbeat, after which a launch is dead
_CLOCK_ERROR_SECONDS = 15 * 60  # S3 refuses a client whose clock is further off


@dataclass(frozen=True)
class OwnerProcess:
    """The process behind a launch, as its bid describes it."""

    host: str
    machine: str
    pid: int
    started: int | None
    run: str  # tells the run from a copy of it
    takes_requests: bool = False  # whether it answers `unbroken stop`
    ray_job: str | None = None  # the id of the submitted job that it runs in

    def __str__(self) -> str:
        job = f" (Ray job {self.ray_job})" if self.ray_job else ""
        return printable(f"process {self.pid} on {self.host}{job}")

    @classmethod
    def this_process(cls, folder: Folder, takes_requests: bool, ray_job: str | None) -> Self:
        pid, run = os.getpid(), folder.location.without_query()
        return cls(
            socket.gethostname(), _machine(), pid, _started_at(pid), run, takes_requests, ray_job
        )

    @classmethod
    def read(cls, folder: Folder, launch: str) -> Self | None:
        """None if the bid is missing or damaged. The heartbeat then decides alone."""
        try:
            described = json.loads(folder.read(_path(launch, ".bid")))
            return cls(**{f.name: described[f.name] for f in fields(cls) if f.name in described})
        except (FileNotFoundError, ValueError, TypeError):
            return None

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    def has_died_here(self) -> bool:
        return self.machine == _machine() and _started_at(self.pid) != self.started

    def lives_here(self, folder: Folder) -> bool:
        """It may be silent all the same: after Ctrl-Z, or in a long call that holds the GIL."""
        is_other = self.machine == _machine() and self.pid != os.getpid()
        return is_other and self.run == folder.location.without_query() and not self.has_died_here()


def _path(launch: str, ending: str = ".heartbeat") -> str:
    return f"{OWNER}/{launch}{ending}"


@contextlib.contextmanager
def beating(folder: Folder, launch: str) -> Iterator[None]:
    ended, counts = threading.Event(), itertools.count()

    def beat() -> None:
        folder.write(_path(launch), b"%012d" % next(counts))

    def try_to_beat() -> None:
        with contextlib.suppress(OSError):  # the run's writer meets the same fault, and reports it
            beat()

    def keep_beating() -> None:
        # A thread for each beat, so that one request that hangs does not silence the launch.
        under_way: list[threading.Thread] = []
        while not ended.wait(HEARTBEAT_SECONDS):
            under_way = [*filter(threading.Thread.is_alive, under_way), _start(try_to_beat)]
        for thread in under_way:
            thread.join()

    beat()
    keeper = _start(keep_beating)
    try:
        yield
    finally:
        ended.set()
        keeper.join(HEARTBEAT_SECONDS)
        with contextlib.suppress(OSError):  # the next launch then waits out the silence
            folder.delete(_path(launch))


def is_alive(folder: Folder, launch: str) -> bool:
    """Waits for two beats of a live launch, or SILENCE_SECONDS for one killed elsewhere."""
    process = OwnerProcess.read(folder, launch)
    if process and process.has_died_here():
        return False
    last, changes = folder.read_if_present(_path(launch)), 0
    changed_at = time.monotonic()
    while last is not None and changes < 2:  # one may be a dead launch's last request, landing late
        time.sleep(HEARTBEAT_SECONDS / 6)
        silence = time.monotonic() - changed_at  # before the read, which may itself be slow
        if (latest := folder.read_if_present(_path(launch))) != last:
            last, changes, changed_at = latest, changes + 1, time.monotonic()
        elif silence > SILENCE_SECONDS:
            return process is not None and process.lives_here(folder)
    return last is not None


def looks_alive(folder: Folder, launch: str) -> bool:
    """A quicker guess for `status`, which trusts the last beat's time if that is clear-cut."""
    stamp = folder.stamp(_path(launch))
    if stamp is None or (
        (process := OwnerProcess.read(folder, launch)) and process.has_died_here()
    ):
        return False
    age = abs(time.time() - stamp[1] / 1e9)
    return age < SILENCE_SECONDS or (age < _CLOCK_ERROR_SECONDS and is_alive(folder, launch))


def _start(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True, name="unbroken-heartbeat")
    thread.start()
    return thread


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
