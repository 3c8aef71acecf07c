"""A growing file on a store that cannot append.

Each append is an object `NAME.part-OFFSET`, so it costs the same however long the log is.
Compacting joins them into `NAME`, which no append writes, so a late one cannot cut the log short.
In order of name, the objects are the log.
"""

from typing import NamedTuple

from unbroken.storage.folder import Folder, Log


class _Segment(NamedTuple):
    offset: int
    size: int
    name: str


class SegmentedLog(Log):
    def __init__(self, folder: Folder, name: str) -> None:
        self._folder = folder
        self._name = name

    def _segment_name(self, offset: int) -> str:
        return f"{self._name}.part-{offset:014d}"

    def _segments(self) -> tuple[list[_Segment], list[str]]:
        """The log's segments in order, and the names of stale ones."""
        parent, slash, base = self._name.rpartition("/")
        sizes = {
            parent + slash + name: entry.size
            for name, entry in self._folder.list(parent).items()
            if name == base or name.startswith(f"{base}.part-")
        }
        chain = [_Segment(0, sizes.pop(self._name), self._name)] if self._name in sizes else []
        offset = sum(segment.size for segment in chain)
        while (name := self._segment_name(offset)) in sizes:
            chain.append(_Segment(offset, sizes.pop(name), name))
            offset += chain[-1].size
        return chain, list(sizes)

    def size(self) -> int:
        return sum(segment.size for segment in self._segments()[0])

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        pieces = []
        for offset, size, name in self._segments()[0]:
            # No more than was listed, since a compaction may have made the first segment longer.
            first, last = max(start - offset, 0), size if stop is None else min(stop - offset, size)
            if first < last:
                pieces.append(self._folder.read(name, first, last))
        return b"".join(pieces)

    def append(self, offset: int, data: bytes) -> None:
        self._folder.write(self._segment_name(offset), data)

    def truncate(self, size: int) -> None:
        chain, leftovers = self._segments()
        for name in leftovers:  # first, or a stale segment could continue the shortened log
            self._folder.delete(name)
        for segment in reversed(chain):
            if segment.offset >= size:
                self._folder.delete(segment.name)
            elif segment.offset + segment.size > size:
                self._folder.write_blocks(segment.name, self.blocks(segment.offset, size))

    def sync(self) -> None:
        """An upload that returned is durable."""

    def compact(self) -> None:
        chain, leftovers = self._segments()
        appended = [segment.name for segment in chain if segment.name != self._name]
        if appended:
            self._folder.write_blocks(self._name, self.blocks())
        stranded = self._beyond(chain, leftovers)
        for name in appended + leftovers:
            if name not in stranded:
                self._folder.delete(name)

    def stranded(self) -> list[str]:
        return self._beyond(*self._segments())

    def _beyond(self, chain: list[_Segment], leftovers: list[str]) -> list[str]:
        end = self._segment_name(sum(segment.size for segment in chain))
        return sorted(name for name in leftovers if name > end)
