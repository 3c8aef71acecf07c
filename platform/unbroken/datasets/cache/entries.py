"""The layout of every entry of the cache: records, then a table, then a trailer.

A record is the smallest part that can be read and checked alone. It holds one row or several. The
table has a line for each row, and lists the last row first, so a reader finds a line by counting
from the end of the file. Every read compares its record with the checksum in that line. So damage
is found whenever it happens, and no process has to read a whole entry before it starts.
"""

import array
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

# A record's offset and length, the row's place in the record, and a checksum. That is the record's
# hash, mixed with the row's number and place so that a moved or changed line fails too.
_LINE = struct.Struct("<4Q")
_TRAILER = struct.Struct("<2Q")  # the number of rows, and the table's hash
_hash = xxhash.xxh3_64_intdigest

Found = tuple[bytes, int]  # a record, and a row's place in it


class Record(NamedTuple):
    content: bytes
    rows: int = 1


class CacheDamage(Exception):
    """An entry is not as it was written."""


def entry_parts(records: Iterable[Record]) -> Iterator[bytes]:
    """An entry's bytes, in order. Only the table is held in memory."""
    lines, offset, row = array.array("Q"), 0, 0
    for content, rows in records:
        length, hashed = len(content), _hash(content)
        for place in range(rows):
            lines.extend((offset, length, place, hashed ^ ((row + place) << 32) ^ place))
        offset, row = offset + length, row + rows
        yield content
    table = np.frombuffer(lines, np.uint64).reshape(row, 4)[::-1].astype("<u8", copy=False)
    yield (content := table.tobytes())
    yield _TRAILER.pack(row, _hash(content))


def find(read: Callable[[int, int], bytes], size: int, row: int) -> Found | None:
    """A row of an entry of `size` bytes, or None if that is damaged. `read` is like `os.pread`."""
    if (line := size - _TRAILER.size - (row + 1) * _LINE.size) < 0:
        return None
    offset, length, place, checksum = _LINE.unpack(read(_LINE.size, line))
    record = read(length, offset) if offset + length <= size else b""
    return (record, place) if _hash(record) ^ (row << 32) ^ place == checksum else None


class MappedEntry:
    """An entry with one row in each record, in a memory map that the node's processes share."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self._require(file.stat().st_size >= _TRAILER.size)
        self._content = np.asarray(np.memmap(file, mode="r"))
        self.rows, checksum = _TRAILER.unpack(self._content[-_TRAILER.size :].tobytes())
        table = self._content[: -_TRAILER.size][-self.rows * _LINE.size :]
        self._require(len(table) == self.rows * _LINE.size and _hash(table.data) == checksum)
        self._table = table.view("<u8").reshape(self.rows, 4)[::-1]
        self._checksums = self._table[:, 3]

    def hashes(self, rows: NDArray[np.int64]) -> NDArray[np.uint64]:
        """Those of the records, which are not read."""
        return self._checksums[rows] ^ (rows << 32).view(np.uint64)

    def records(self, rows: NDArray[np.int64]) -> list[bytes]:
        spans = self._table[rows, :2].tolist()
        found = [self._content[offset : offset + length].tobytes() for offset, length in spans]
        self._check(found, rows)
        return found

    def record(self, row: int) -> bytes:
        return self.records(np.array([row]))[0]

    def stacked(self, rows: NDArray[np.int64], length: int) -> NDArray[np.uint8]:
        """The fast path for an entry that starts with records of one `length`: a single copy."""
        count = len(self._content) // length
        found = self._content[: count * length].reshape(count, length)[rows]
        self._check(found, rows)
        return found

    def _check(self, copies: Iterable[Any], rows: NDArray[np.int64]) -> None:
        """Copies, since the map itself may still change after a check."""
        self._require(list(map(_hash, copies)) == self.hashes(rows).tolist())

    def _require(self, is_sound: bool) -> None:
        if not is_sound:
            raise CacheDamage(f"{self.file} does not match its checksums")
