"""Reading log.jsonl beside its writer, and parsing no more of it than is asked for."""

import bisect
import contextlib
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from unbroken.errors import UnbrokenError
from unbroken.rundir.directory import LOG
from unbroken.rundir.rows import Row
from unbroken.storage.folder import Folder

_LINE = re.compile(rb'^\{"event": "(\w+)", "step": (\d+),.*\}\r?\n', re.MULTILINE)  # if not torn
_TRIES = 5


class Line(NamedTuple):
    step: int
    event: str
    text: bytes

    def row(self) -> Row:
        """Empty if the line is damaged."""
        try:
            return json.loads(self.text)
        except ValueError:
            return {}


class LogLines:
    def __init__(self, folder: Folder) -> None:
        self._data = _read(folder)

    def after(self, step: int) -> Iterator[Line]:
        for match in _LINE.finditer(self._data, self._offset_after(step)):
            yield Line(int(match[2]), match[1].decode(), match[0])

    def _offset_after(self, step: int) -> int:
        def step_from(offset: int) -> int:
            match = _LINE.search(self._data, offset)
            return int(match[2]) if match else step + 1

        return bisect.bisect_right(range(len(self._data)), step, key=step_from)


def _read(folder: Folder) -> bytes:
    """A run that ends on an object store joins its log's pieces: some vanish, or come twice."""
    log = folder.log(LOG)
    for _ in range(_TRIES):
        with contextlib.suppress(FileNotFoundError):
            if len(data := log.read()) <= log.size():
                return data
    raise UnbrokenError(f"{folder.show(LOG)} keeps being rewritten. Try again.")
