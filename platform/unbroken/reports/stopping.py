"""`unbroken stop`: ask a live run or sweep to end, wait for that, and say how it went."""

import shlex
import time

from unbroken.errors import InputError, UnbrokenError, os_errors_as_input
from unbroken.reports.status_reader import RunStatus, run_status
from unbroken.reports.sweep_status import SweepStatus, sweep_status
from unbroken.run.claims import Claims
from unbroken.run.heartbeat import OwnerProcess
from unbroken.run.layout import SWEEP_RECORD, TRIALS
from unbroken.run.ownership import current_launch, is_owned, live_launch
from unbroken.run.stop_request import Answer, answer_in, request_stop
from unbroken.storage import open_folder, open_parent
from unbroken.storage.folder import Folder, read_errors_as_input
from unbroken.storage.location import LocationLike
from unbroken.wording import printable

ANSWER_SECONDS = 60.0
_DISK_POLL_SECONDS, _BUCKET_POLL_SECONDS = 0.1, 1.0


def stop(run: LocationLike) -> str:
    """Ask a live run or sweep to save and end, and wait until it has. Returns its state then.

    It works from any machine that can write to the folder. If nothing is live there, it only says
    so. It raises `UnbrokenError` if the run fails or dies instead, or gives no answer in a minute.
    """
    folder = open_folder(run)
    with read_errors_as_input(folder):
        _refuse_a_trial(folder)
        if (launch := live_launch(folder)) is None:
            if (found := _status(folder)) is None:
                raise InputError(f"There is no run or sweep in {folder}.")
            _say(f"{folder} is not live, so there is nothing to stop. {_where(found)}")
            return found.state
        owner = OwnerProcess.read(folder, launch)
    if not (owner and owner.takes_requests):
        raise InputError(
            f"{folder} is in use by {owner or 'another process'}, which takes no requests to stop. "
            f"Only `train`, `resume` and `sweep` do, since release 0.3.{_by_hand(owner)}"
        )
    with os_errors_as_input(f"Cannot write to {folder}"):
        request_stop(folder, launch)
    _say(f"Asked {owner} to save and end.")
    with read_errors_as_input(folder):
        return _conclude(folder, owner, _wait(folder, launch, owner))


def _refuse_a_trial(folder: Folder) -> None:
    """Its sweep would only start it again."""
    parent = open_parent(folder.location)[0]
    sweep = open_parent(parent.location)[0]
    if parent.location.name == TRIALS and sweep.stamp(SWEEP_RECORD) and is_owned(sweep):
        raise InputError(
            f"{folder} is a trial of a live sweep. Stop the sweep: "
            f"unbroken stop {shlex.quote(str(sweep))}"
        )


def _wait(folder: Folder, launch: str, owner: OwnerProcess) -> Answer | None:
    """Returns the launch's last answer. A save may take any time, and the run watches for hangs."""
    deadline, answer = time.monotonic() + ANSWER_SECONDS, None
    while True:
        is_live, claims = is_owned(folder), Claims.read(folder)
        answer = answer_in(claims, launch) or answer
        if not is_live or current_launch(claims) != launch:
            return answer
        if answer is None and time.monotonic() > deadline:
            raise UnbrokenError(
                f"There is no answer from {owner} after {ANSWER_SECONDS:.0f} seconds. It may be "
                f"suspended or stuck, and stops if it wakes.{_by_hand(owner)}"
            )
        time.sleep(_DISK_POLL_SECONDS if folder.moves_atomically else _BUCKET_POLL_SECONDS)


def _conclude(folder: Folder, owner: OwnerProcess, answer: Answer | None) -> str:
    if (found := _status(folder)) is None:
        raise UnbrokenError(f"The command has ended, and left no run or sweep in {folder}.")
    if found.state == "running":
        raise UnbrokenError(
            f"That command has ended, but {found.owner or 'another'} has started on {folder} "
            "since. To stop that too, repeat this command."
        )
    if answer == "ended" and found.state != "diverged":
        # A launch that is stopped before its workers are up records no state of its own.
        state = "finished" if found.state == "finished" else "stopped"
        _say(f"{folder} has {state}. {_where(found, state)}")
        return state
    how = "died" if answer in (None, "stopping") else "ended with an error"
    raise UnbrokenError(f"Instead of stopping, {owner} {how}. {_where(found)}")


def _status(folder: Folder) -> RunStatus | SweepStatus | None:
    return run_status(folder) or sweep_status(folder)


def _where(found: RunStatus | SweepStatus, state: str | None = None) -> str:
    known = "" if state else f"State: {found.state}. "
    if isinstance(found, SweepStatus):
        return f"{known}Trials: {found.tally}."
    if not found.checkpoints:
        return f"{known}It has no checkpoint."
    return f"{known}Its last checkpoint is of step {found.checkpoints[-1]}."


def _by_hand(owner: OwnerProcess | None) -> str:
    if owner and owner.ray_job:
        return f" To end it by hand: ray job stop {shlex.quote(printable(owner.ray_job))}"
    return f" To end it by hand, on that host: kill {owner.pid}" if owner else ""


def _say(text: str) -> None:
    print(printable(text), flush=True)
