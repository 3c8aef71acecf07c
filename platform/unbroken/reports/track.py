"""`unbroken track`: sending stored runs and sweeps to trackers."""

from collections.abc import Iterator, Sequence

from unbroken.errors import InputError, UnbrokenError
from unbroken.monitoring.events import EventSink, Info, Warned
from unbroken.reports.status import FolderStatus, read_status
from unbroken.reports.status_reader import RunStatus, Unreadable
from unbroken.reports.sweep_status import SweepStatus
from unbroken.settings.config import PREFIX
from unbroken.storage import open_folder
from unbroken.storage.location import LocationLike
from unbroken.tracking.mirror import Mirror
from unbroken.tracking.sender import cause_of
from unbroken.tracking.tracker import require_installed


def track(location: LocationLike, trackers: Sequence[str], report: EventSink) -> None:
    """Without `trackers`, each run goes to those of its own settings."""
    require_installed(trackers)
    if (found := read_status(location)) is None:
        raise InputError(f"There is no run, sweep or folder of runs at {open_folder(location)}.")
    runs = list(_runs_in(found, report))
    if not any(trackers or _trackers_of(run) for run in runs):
        raise InputError("No run there has trackers in its settings. Give wandb or mlflow.")
    for run in runs:
        for tracker in trackers or _trackers_of(run):
            if run.state == "running" and tracker in _trackers_of(run):
                report(Info(f"{run.folder.show_relative()} is training, and updates {tracker}."))
            else:
                _send(run, tracker, report)


def _send(run: RunStatus, tracker: str, report: EventSink) -> None:
    require_installed([tracker])
    mirror, name = Mirror(run.folder, tracker, lambda: None), run.folder.show_relative()
    try:
        mirror.update()
        mirror.close(run.state)
    except Exception as error:  # noqa: BLE001 (a client may raise anything)
        raise UnbrokenError(
            f"{name} could not be sent to {tracker} ({cause_of(error)}). "
            "The same command goes on where this one ended."
        ) from None
    report(Info(f"Sent {name}: {mirror.copy.link}" if mirror.copy else f"{name} has not begun."))


def _trackers_of(run: RunStatus) -> list[str]:
    return run.settings.get(PREFIX + "trackers", run.settings.get("trackers")) or []


def _runs_in(
    found: RunStatus | SweepStatus | FolderStatus | Unreadable | None, report: EventSink
) -> Iterator[RunStatus]:
    if isinstance(found, RunStatus):
        yield found
    elif isinstance(found, Unreadable):
        report(Warned(found.reason))
    elif isinstance(found, SweepStatus):
        for number in sorted(found.trials):
            yield from _runs_in(found.trials[number].run, report)
    elif found:
        for entry in found.entries.values():
            yield from _runs_in(entry, report)
