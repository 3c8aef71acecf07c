"""Reading log.jsonl. This is safe while the run's writer is at work."""

import bisect
import contextlib
import io
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple, Self, TypeVar

from unbroken.errors import UnbrokenError
from unbroken.run.layout import LOG
from unbroken.run.log_format import Row, parse_row
from unbroken.storage.folder import BLOCK_BYTES, Folder, Log

if TYPE_CHECKING:
    import pyarrow

T = TypeVar("T")

_TRIES = 5
_TAIL_BYTES = 1 << 16
_WHOLE_LINE = re.compile(rb'^\{"event": "(\w+)", "step": (\d{1,18}),.*\}\r?\n', re.MULTILINE)


class LogLine(NamedTuple):
    step: int
    event: str
    text: bytes

    def row(self) -> Row:
        return parse_row(self.text)


class LogReader:
    """A log, as far as it went at one moment. It may have millions of rows, so it is streamed."""

    def __init__(
        self, head: bytes, size: int = 0, read: Callable[[int, int], bytes] | None = None
    ) -> None:
        """`head` is the first block, which most logs fit in. `read(start, stop)` gives the rest."""
        self._head, self._read = head, read
        self.size = max(size, len(head))

    @classmethod
    def read(cls, folder: Folder, name: str = LOG, start: int = 0) -> Self:
        """The part from the byte `start` on."""

        def read(first: int, stop: int) -> bytes:
            return _beside_writer(folder, name, lambda log: log.read(start + first, start + stop))

        head = read(0, BLOCK_BYTES)
        if len(head) < BLOCK_BYTES:
            return cls(head)
        return cls(head, _beside_writer(folder, name, lambda log: log.size()) - start, read)

    def blocks(self) -> Iterator[bytes]:
        """A few megabytes of whole lines at a time. Only damage makes a line too long for one."""
        start, block = 0, self._head
        while block:
            if start + len(block) < self.size:
                block = block[: block.rfind(b"\n") + 1] or block
            yield block
            start += len(block)
            stop = min(start + BLOCK_BYTES, self.size)
            block = self._read(start, stop) if self._read and start < stop else b""

    def lines(self) -> Iterator[bytes]:
        """Every line, whether damaged or not."""
        for block in self.blocks():
            yield from io.BytesIO(block)

    def after(self, step: int) -> Iterator[LogLine]:
        """The lines that look like rows. Parsing them is left to the caller."""
        for block in self.blocks():
            yield from map(_line, _WHOLE_LINE.finditer(block, _offset_after(step, block)))

    def skipped_steps(self) -> set[int]:
        return {line.step for line in self.after(0) if line.event == "skip"}

    def tables(self) -> Iterator["pyarrow.Table"]:
        """All rows in bulk, a few megabytes at a time. Damaged lines are left out."""
        for block in self.blocks():
            yield from _parse_together(block)


def read_logged_step(folder: Folder) -> int:
    """The step of the last whole row, or 0. It reads only the end of the log."""
    return _beside_writer(folder, LOG, _last_step)


def _last_step(log: Log) -> int:
    stop, span = log.size(), _TAIL_BYTES
    while stop > 0:
        for line in reversed(log.read(max(stop - span, 0), stop).split(b"\n")[:-1]):
            if row := parse_row(line):
                return row["step"]
        # The reads overlap, so that each row is whole in one of them.
        stop, span = stop - span + _TAIL_BYTES // 2 if stop > span else 0, BLOCK_BYTES
    return 0


def _offset_after(step: int, block: bytes) -> int:
    def step_from(offset: int) -> int:
        match = _WHOLE_LINE.search(block, offset)
        return int(match[2]) if match else step + 1

    return bisect.bisect_right(range(len(block)), step, key=step_from) if step >= 0 else 0


def _line(match: re.Match[bytes]) -> LogLine:
    return LogLine(int(match[2]), match[1].decode(), match[0])


def _beside_writer(folder: Folder, name: str, read: Callable[[Log], T]) -> T:
    """Retries, since segments vanish while a run in a bucket joins them."""
    for _ in range(_TRIES):
        with contextlib.suppress(FileNotFoundError):
            return read(folder.log(name))
    raise UnbrokenError(f"{folder.show(name)} keeps being rewritten. Try again.")


def _parse_together(lines: bytes) -> Iterator["pyarrow.Table"]:
    """If the lines do not parse, each half is tried, so that only a damaged line is left out."""
    import pyarrow.json  # it is slow to import, and `status` does not need it

    schema = pyarrow.schema({"event": pyarrow.string(), "step": pyarrow.int64()})
    known = pyarrow.json.ParseOptions(schema)
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines) + 1)
    try:
        if lines.startswith(b"{"):  # pyarrow 21 crashes on a first line that says `null`
            yield pyarrow.json.read_json(pyarrow.BufferReader(lines), options, known)
            return
    except pyarrow.ArrowException:
        pass
    half = len(lines) // 2
    if middle := lines.find(b"\n", half, -1) + 1 or lines.rfind(b"\n", 0, half) + 1:
        yield from _parse_together(lines[:middle])
        yield from _parse_together(lines[middle:])
