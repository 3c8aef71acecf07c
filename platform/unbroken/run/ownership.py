"""One writer at a time, with no lock that a kill could leave stale.

A launch (one `train` or `resume` command) owns the run for as long as it lives. Within it, rank 0
of the current worker group is the writer. Each claims its role. The writer checks both claims
before each change, so a writer that outlives its launch or its group can change nothing.

A new launch first makes sure that the owner is dead: by a file lock where there are locks, and by
its heartbeat elsewhere.
"""

import contextlib
import fcntl
import secrets
import shlex
import socket
import time
from collections.abc import Callable, Iterator

from unbroken.errors import InputError, SupersededError
from unbroken.monitoring.events import Stop
from unbroken.run import heartbeat
from unbroken.run.claims import OWNER, Claims
from unbroken.run.heartbeat import OwnerProcess
from unbroken.run.stop_request import answering
from unbroken.storage.folder import Folder

_LAUNCH = "launch"
_LAUNCH_LOCK = f"{OWNER}/launch.lock"
_WRITE_LOCK = f"{OWNER}/write.lock"
_WRITE_TIMEOUT = 60.0


@contextlib.contextmanager
def own(
    folder: Folder, on_stop: Callable[[Stop], None] | None = None, ray_job: str | None = None
) -> Iterator[str]:
    """Own the run, or refuse if a live process does. Yields the launch's ticket.

    If `unbroken stop` asks this launch to end, another thread calls `on_stop`.
    """
    process = OwnerProcess.this_process(folder, on_stop is not None, ray_job)
    with contextlib.ExitStack() as stack:
        stack.callback(folder.anchor, None)
        is_locked = _lock_launch(folder, stack)
        while (launch := _try_to_own(folder, process, is_locked, stack)) is None:
            time.sleep(secrets.randbelow(1000) / 1000)  # so that two do not bid at once again
        folder.anchor(OWNER)
        if on_stop:
            stack.enter_context(answering(folder, launch, on_stop))
        yield launch


def _try_to_own(
    folder: Folder, process: OwnerProcess, is_locked: bool, stack: contextlib.ExitStack
) -> str | None:
    claims = Claims.read(folder)
    launch = claims.new_ticket(_LAUNCH)
    with contextlib.ExitStack() as bidding:
        if not is_locked:
            for contender in claims.contenders(_LAUNCH):
                if heartbeat.is_alive(folder, contender):
                    raise _in_use(folder, contender)
            bidding.enter_context(heartbeat.beating(folder, launch))
        with folder.lock(_WRITE_LOCK, _WRITE_TIMEOUT):
            if not claims.try_to_win(_LAUNCH, launch, process.encode()):
                return None
        stack.enter_context(bidding.pop_all())
    return launch


def is_owned(folder: Folder) -> bool:
    """Whether a live launch owns the run. Asking writes nothing and blocks no launch."""
    if _is_locked(folder):
        return True
    launch = Claims.read(folder).holder(_LAUNCH)
    return launch is not None and heartbeat.looks_alive(folder, launch)


def current_launch(claims: Claims) -> str | None:
    """The ticket of the launch that owned the run last."""
    return claims.holder(_LAUNCH)


def live_launch(folder: Folder) -> str | None:
    return current_launch(Claims.read(folder)) if is_owned(folder) else None


def read_owner(folder: Folder) -> OwnerProcess | None:
    """The process that owned the run last. Only `is_owned` tells whether it still does."""
    launch = current_launch(Claims.read(folder))
    return OwnerProcess.read(folder, launch) if launch else None


@contextlib.contextmanager
def as_owner(folder: Folder, launch: str) -> Iterator[Claims]:
    """Wrap a launch's own changes in this. It raises if another launch has taken over."""
    with _write_lock(folder):
        yield require_launch(folder, launch)


class Fence:
    """Makes this process the launch's writer, in place of any earlier one."""

    def __init__(self, folder: Folder, launch: str) -> None:
        self._folder = folder
        self._launch = launch
        self._role = f"{launch}.writer"
        has_won = False
        while not has_won:
            with as_owner(folder, launch) as claims:
                self._ticket = claims.new_ticket(self._role)
                has_won = claims.try_to_win(self._role, self._ticket)

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Wrap each change in this. Where there are locks, no takeover can come in between."""
        with _write_lock(self._folder):
            claims = Claims.read(self._folder)
            if not claims.tickets(_LAUNCH):
                raise _gone(self._folder)
            holders = claims.holder(_LAUNCH), claims.holder(self._role)
            if holders != (self._launch, self._ticket):
                raise _superseded(self._folder)
            yield


def is_launch_current(folder: Folder, launch: str) -> bool:
    return current_launch(Claims.read(folder)) == launch


def require_launch(folder: Folder, launch: str) -> Claims:
    """Check that `launch` still owns the folder, and that this process can see it."""
    claims = Claims.read(folder)
    if claims.holder(_LAUNCH) is None:
        raise InputError(
            f"{folder} cannot be seen from the worker on {socket.gethostname()}. "
            "Give a --run-dir that every node shares: a mounted file system, s3:// or gs://. "
            "If it was just moved, resume it at its new place."
        )
    if claims.holder(_LAUNCH) != launch:
        raise _superseded(folder)
    folder.anchor(OWNER)
    return claims


@contextlib.contextmanager
def _write_lock(folder: Folder) -> Iterator[None]:
    try:
        with folder.lock(_WRITE_LOCK, _WRITE_TIMEOUT):
            yield
    except FileNotFoundError:
        if Claims.read(folder).names:
            raise
        raise _gone(folder) from None


def _lock_launch(folder: Folder, stack: contextlib.ExitStack) -> bool:
    while True:
        try:
            # The short wait lets a process that was just killed finish dying.
            return stack.enter_context(folder.lock(_LAUNCH_LOCK, timeout=1.0))
        except TimeoutError:
            if _is_locked(folder):  # otherwise `status` held the lock for an instant
                raise _in_use(folder, Claims.read(folder).holder(_LAUNCH)) from None


def _is_locked(folder: Folder) -> bool:
    """Takes the lock for an instant, as a shared one so that two who ask do not block."""
    try:
        with folder.open(_LAUNCH_LOCK) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:  # there may be no such file, or no locks
        return isinstance(error, BlockingIOError)
    return False


def _in_use(folder: Folder, launch: str | None) -> InputError:
    process = OwnerProcess.read(folder, launch) if launch else None
    can_ask = process and process.takes_requests
    how = f" with `unbroken stop {shlex.quote(str(folder))}`" if can_ask else ""
    return InputError(
        f"{folder} is in use by {process or 'another process'}. "
        f"Stop that first{how}, or choose another --run-dir."
    )


def _gone(folder: Folder) -> SupersededError:
    return SupersededError(
        f"{folder}, or its {OWNER}/, was moved or deleted while in use, so this process stops. "
        "After a move, all that it saved is there. Repeat the command with the new place."
    )


def _superseded(folder: Folder) -> SupersededError:
    return SupersededError(f"Another process has taken over {folder}, so this one stops.")
