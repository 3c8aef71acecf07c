"""Finding out what a path holds: a run, a sweep, or a folder of those."""

import re
from dataclasses import dataclass
from typing import Any

from unbroken.errors import InputError
from unbroken.reports.run_status import RunStatus, run_status
from unbroken.reports.sweep_status import SweepStatus, sweep_status
from unbroken.reports.unreadable import Unreadable, read_each, try_reading
from unbroken.storage import Location, open_folder
from unbroken.storage.folder import Folder

_NOT_OURS = re.compile(r"\..*|lost\+found")


@dataclass(frozen=True)
class FolderStatus:
    folder: Folder
    entries: dict[str, RunStatus | SweepStatus | Unreadable]  # by name

    def as_json(self) -> dict[str, Any]:
        entries = [entry.as_json() for entry in self.entries.values()]
        return {"kind": "folder", "path": str(self.folder), "entries": entries}


def survey(location: Location) -> RunStatus | SweepStatus | FolderStatus | None:
    """None if it is none of these."""
    found = try_reading(_anything, open_folder(location))
    if isinstance(found, Unreadable):
        raise InputError(found.reason)
    return found


def nothing_there(location: Location) -> InputError:
    return InputError(f"There is no run, sweep or folder of runs at {open_folder(location)}.")


def _anything(folder: Folder) -> RunStatus | SweepStatus | FolderStatus | None:
    try:
        listed = folder.list().items()
    except NotADirectoryError:
        return None
    if found := _run_or_sweep(folder):
        return found
    names = [name for name, entry in listed if entry.is_folder and not _NOT_OURS.fullmatch(name)]
    names.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    read = zip(names, read_each(_run_or_sweep, folder, names), strict=True)
    entries = {name: entry for name, entry in read if entry}
    return FolderStatus(folder, entries) if entries else None


def _run_or_sweep(folder: Folder) -> RunStatus | SweepStatus | None:
    return run_status(folder) or sweep_status(folder)
