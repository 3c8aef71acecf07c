"""attempts/: one small file for each time that workers started on the run.

Starts, stops and changed settings live here, so that the logs are those of an unbroken run.
"""

import json
import re
from datetime import UTC, datetime
from typing import Any

from unbroken.checkpointing.store import Guard
from unbroken.rundir.directory import ATTEMPTS
from unbroken.storage.folder import Folder


def _path(number: int) -> str:
    return f"{ATTEMPTS}/{number:04d}.json"


def _numbers(folder: Folder) -> list[int]:
    matches = (re.fullmatch(r"(\d{4,})\.json", name) for name in folder.list(ATTEMPTS))
    return sorted(int(match[1]) for match in matches if match)


def _last_number(folder: Folder) -> int:
    return max(_numbers(folder), default=0)


def _read(folder: Folder, number: int) -> dict[str, Any]:
    try:
        return dict(json.loads(folder.read(_path(number))))
    except (FileNotFoundError, IsADirectoryError, ValueError, TypeError):
        return {}


def last_attempt(folder: Folder) -> dict[str, Any]:
    """The newest attempt's record. It has no "status" if it is running or was killed."""
    return _read(folder, _last_number(folder))


def all_attempts(folder: Folder) -> list[dict[str, Any]]:
    """Oldest first. One that cannot be read is empty."""
    return [_read(folder, number) for number in _numbers(folder)]


def changed_on_resume(folder: Folder) -> dict[int, set[str]]:
    """The settings that resumes changed, by the step that they resumed at."""
    changed: dict[int, set[str]] = {}
    for attempt in all_attempts(folder):
        for change in attempt.get("changes", ()):
            changed.setdefault(attempt.get("from_step", 0), set()).add(change.partition(":")[0])
    return changed


class Attempt:
    def __init__(self, folder: Folder, guard: Guard, **facts: Any) -> None:
        self._folder = folder
        self._guard = guard
        self.number = _last_number(folder) + 1
        self._record: dict[str, Any] = {}
        self._write(started=_now(), **facts)

    def end(self, **facts: Any) -> None:
        self._write(ended=_now(), **facts)

    def _write(self, **facts: Any) -> None:
        self._record |= facts
        with self._guard():
            self._folder.write(_path(self.number), json.dumps(self._record, indent=1).encode())


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
