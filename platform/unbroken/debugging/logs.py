"""The lines of log.jsonl, of which no more are parsed than is asked for."""

import bisect
import io
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from unbroken.rundir.reading import read_log
from unbroken.rundir.rows import Row
from unbroken.storage.folder import Folder

_LINE = re.compile(rb'^\{"event": "(\w+)", "step": (\d+),.*\}\r?\n', re.MULTILINE)  # if not torn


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


def _line(match: re.Match[bytes]) -> Line:
    return Line(int(match[2]), match[1].decode(), match[0])


class LogLines:
    def __init__(self, folder: Folder) -> None:
        self._data = read_log(folder)

    def after(self, step: int) -> Iterator[Line]:
        for match in _LINE.finditer(self._data, self._offset_after(step)):
            yield _line(match)

    def numbered(self) -> Iterator[tuple[int, Line | None]]:
        """Every line but a torn last one. None stands for one that does not even begin as a row."""
        for number, text in enumerate(io.BytesIO(self._data), 1):
            if text.endswith(b"\n"):
                yield number, _line(match) if (match := _LINE.match(text)) else None

    def _offset_after(self, step: int) -> int:
        def step_from(offset: int) -> int:
            match = _LINE.search(self._data, offset)
            return int(match[2]) if match else step + 1

        return bisect.bisect_right(range(len(self._data)), step, key=step_from)
