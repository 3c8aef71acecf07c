"""A growing file on a store that cannot append, and where a request may land at any later time.

The log is a chain of segments in the folder `.NAME.segments`. Each is written once, under a new and
higher serial number, and names the segment that it continues and the offset at which it does. The
highest one ends the log. So a segment that lands late is in nobody's chain, and a deletion that
lands late hits only what was in none.

The plain file `NAME` is a copy for other programs, which `compact` writes. A late write can make it
stale. It is the log itself only if there are no segments yet, or if someone else has changed it.
"""

import contextlib
import itertools
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterable
from typing import NamedTuple, Self

from unbroken.storage.folder import BLOCK_BYTES, UNFINISHED, Folder, Log, Sink

_SEGMENT = re.compile(r"(\d+)-after-(\d+)-bytes-(\d+)-(\d+)")
_CLAIM = re.compile(r"(\d+)-claim")
_COPY = re.compile(r"copy-(\d+)")  # a size that we have given the plain file. It is never deleted.
_SERIALS_PER_WRITER = 10**9
_JOIN_BYTES = 16 * 2**20  # an append joins no more than this
_COMPARED_BYTES = 4096
_DELETIONS = 128  # in one go. Earlier releases may have left a part for each minute of training.


class _Segment(NamedTuple):
    name: str
    start: int
    stop: int
    serial: int = 0  # 0 for the plain file, and for the parts that earlier releases added to it
    parent: int = 0


class _State(NamedTuple):
    chain: list[_Segment]
    stranded: list[str]
    is_copied: bool  # the plain file holds the whole log

    @property
    def size(self) -> int:
        return self.chain[-1].stop if self.chain else 0


def segments_folder(name: str) -> str:
    parent, slash, base = name.rpartition("/")
    return f"{parent}{slash}.{base}.segments"


class SegmentedLog(Log):
    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self._name, self._home = folder, name, segments_folder(name)
        # These are set by `claim`. From then on, the writer has no need to list anything.
        self._claimed: _State | None = None
        self._serials = itertools.count()
        self._unused: list[str] = []

    def size(self) -> int:
        return self._state().size

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        state = self._state()
        stop = state.size if stop is None else stop

        def read(segment: _Segment) -> bytes:
            first, last = max(start, segment.start), min(stop, segment.stop)
            return self._folder.read(segment.name, first - segment.start, last - segment.start)

        wanted = [each for each in state.chain if max(start, each.start) < min(stop, each.stop)]
        return b"".join(self._folder.each(read, wanted))

    def stranded(self) -> list[str]:
        return self._state().stranded

    def is_compact(self) -> bool:
        return self._state().is_copied

    def claim(self) -> Self:
        """The claim lands before any of its segments is sent, so each later writer sees it."""
        if self._claimed is None:
            files = self._files()
            numbers = (_SEGMENT.fullmatch(name) or _CLAIM.fullmatch(name) for name in files)
            taken = max((int(match[1]) for match in numbers if match), default=0)
            # The clock only matters if the run is deleted, and a new one gets its late writes.
            first = max(taken // _SERIALS_PER_WRITER + 1, int(time.time())) * _SERIALS_PER_WRITER
            self._folder.write(f"{self._home}/{first}-claim", b"")
            state = self._find_state(files)
            ours = (name for name in files if _SEGMENT.fullmatch(name) or _CLAIM.fullmatch(name))
            found = [*(f"{self._home}/{name}" for name in ours), *self._old_parts()]
            used = {*state.stranded, *(segment.name for segment in state.chain)}
            self._unused = [name for name in found if name not in used]
            self._claimed, self._serials = state, itertools.count(first + 1)
        return self

    def append(self, offset: int, data: bytes) -> None:
        """The new segment takes in the small ones before it, so that there are only ever a few."""
        start = offset
        for segment in reversed(self.claim()._state().chain):
            joined = offset + len(data) - start
            if start - segment.start > min(2 * joined, _JOIN_BYTES - joined):
                break
            start = min(start, segment.start)
        try:
            data = self.read(start, offset) + data
        except FileNotFoundError:  # that is damage, which the next reader finds
            start = offset
        self._write(start, [data])

    def truncate(self, size: int) -> None:
        """It writes even if there is nothing to cut, as a killed writer's append may yet land."""
        self._write(min(size, self.claim().size()), [])
        self._unused += self.stranded()
        self._claimed = self._state()._replace(stranded=[])
        self._delete_unused()

    def replace(self, blocks: Iterable[bytes]) -> None:
        self.claim()._write(0, blocks)
        self.compact()

    def sync(self) -> None:
        """An upload that returned is durable."""

    def compact(self) -> None:
        state = self.claim()._state()
        if not state.is_copied:
            if not state.chain[-1].serial:
                self._write(state.size, [])
            self._note_copy(state.size)
            self._folder.write_blocks(self._name, self.blocks())
            self._claimed = self._state()._replace(is_copied=True)
        if self._folder.moves_atomically and not state.stranded:
            # A copy of a run on a disk, where nothing lands late and a DiskLog takes over.
            self._folder.move(self._home, draft := f"{UNFINISHED}-{secrets.token_hex(4)}")
            self._folder.delete_folder(draft)
            self._claimed = None

    def _write(self, start: int, blocks: Iterable[bytes]) -> None:
        """Make the log its first `start` bytes, and then `blocks`."""
        before = self._state()
        plain = [segment for segment in before.chain if not segment.serial]
        if plain:  # no segment can rest on a file that a late write may replace
            start, blocks = 0, itertools.chain(self.blocks(0, start), blocks)
        kept = _cut(before.chain, start)
        serial, parent = next(self._serials), kept[-1].serial if kept else 0
        with tempfile.SpooledTemporaryFile(BLOCK_BYTES) as spool:
            stop = start + sum(map(spool.write, blocks))
            name = f"{self._home}/{serial}-after-{parent}-bytes-{start}-{stop}"

            def copy(sink: Sink) -> None:
                spool.seek(0)
                shutil.copyfileobj(spool, sink)

            self._unused.append(name)  # if this fails, the segment may exist all the same
            self._folder.write(name, copy)
        for size in {segment.stop for segment in plain[:1] + plain[-1:]}:
            self._note_copy(size)
        self._unused.remove(name)
        self._unused += (each.name for each in before.chain[len(kept) :] if each.name != self._name)
        chain = [*kept, _Segment(name, start, stop, serial, parent)]
        self._claimed = _State(chain, before.stranded, is_copied=False)
        self._delete_unused()

    def _note_copy(self, size: int) -> None:
        self._folder.write(f"{self._home}/copy-{size}", b"")

    def _delete_unused(self) -> None:
        with contextlib.suppress(OSError):  # they only take space, and the next write tries again
            self._folder.each(self._folder.delete, self._unused[-_DELETIONS:])
            del self._unused[-_DELETIONS:]

    def _state(self) -> _State:
        return self._claimed or self._find_state(self._files())

    def _files(self) -> dict[str, int]:
        return {name: entry.size for name, entry in self._folder.list(self._home).items()}

    def _find_state(self, files: dict[str, int]) -> _State:
        segments = {}
        for match in filter(None, map(_SEGMENT.fullmatch, files)):
            serial, parent, start, stop = map(int, match.groups())
            if files[match[0]] == stop - start:  # or its upload broke off
                segments[serial] = _Segment(f"{self._home}/{match[0]}", start, stop, serial, parent)
        chain, stranded = _newest_chain(segments)
        if not chain:
            return self._plain_state(stranded)
        stamp, size = self._folder.stamp(self._name), chain[-1].stop
        copies = {int(match[1]) for match in map(_COPY.fullmatch, files) if match}
        if stamp and stamp[0] not in copies and not self._is_start_of(chain, stamp[0]):
            uncopied = [] if size in copies else [segment.name for segment in chain]
            return self._plain_state(uncopied + stranded)
        return _State(chain, stranded, is_copied=stamp is not None and stamp[0] == size)

    def _is_start_of(self, chain: list[_Segment], size: int) -> bool:
        """Whether the plain file was only cut short. If so, the segments bring the rest back."""
        if size > chain[-1].stop:
            return False
        name, start, *_ = (_cut(chain, size) or chain)[-1]
        first = max(size - _COMPARED_BYTES, start)
        theirs = self._folder.read(self._name, first, size)
        return theirs == self._folder.read(name, first - start, size - start)

    def _plain_state(self, stranded: list[str]) -> _State:
        stamp, parts = self._folder.stamp(self._name), self._old_parts()
        chain = [_Segment(self._name, 0, stamp[0])] if stamp else []
        size = stamp[0] if stamp else 0
        while (name := self._old_part(size)) in parts:
            chain.append(_Segment(name, size, size + parts.pop(name)))
            size = chain[-1].stop
        beyond = sorted(name for name in parts if name > self._old_part(size))
        return _State(chain, beyond + stranded, is_copied=len(chain) == bool(stamp))

    def _old_part(self, offset: int) -> str:
        """Before 0.3, each append was an object of this name, which continued the plain file."""
        return f"{self._name}.part-{offset:014d}"

    def _old_parts(self) -> dict[str, int]:
        parent, slash, base = self._name.rpartition("/")
        found = self._folder.list(parent).items()
        return {
            parent + slash + n: entry.size for n, entry in found if n.startswith(f"{base}.part-")
        }


def _newest_chain(segments: dict[int, _Segment]) -> tuple[list[_Segment], list[str]]:
    """The newest chain that is whole, and the newer segments, whose chains have lost one."""
    stranded: list[str] = []
    for serial in sorted(segments, reverse=True):
        chain = [segments[serial]]
        while (parent := segments.get(chain[-1].parent)) and parent.serial < chain[-1].serial:
            chain.append(parent._replace(stop=chain[-1].start))
        if not chain[-1].start:
            return chain[::-1], stranded
        stranded.insert(0, chain[0].name)
    return [], stranded


def _cut(chain: list[_Segment], size: int) -> list[_Segment]:
    return [each._replace(stop=min(each.stop, size)) for each in chain if each.start < size]
