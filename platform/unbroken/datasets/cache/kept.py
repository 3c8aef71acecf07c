"""Entries that take a pass over all the data. One process makes one, and the rest wait for it.

They are never evicted. Each subject, such as a location's images at one size, has a folder with one
entry, which is replaced when the data changes.
"""

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable, Generator
from pathlib import Path
from typing import TypeVar

from unbroken.datasets.cache.entries import (
    CacheDamage,
    Found,
    MappedEntry,
    Record,
    entry_parts,
    find,
)
from unbroken.datasets.cache.folder import KEPT, LOCK, VARIABLE, alone_in, own_folder, using_cache
from unbroken.errors import InputError, UnbrokenError
from unbroken.storage.disk import DiskFolder
from unbroken.storage.folder import Sink

T = TypeVar("T")
Make = Callable[[Path], Generator[Record, None, None]]


def read_kept(
    subject: str,
    version: str,
    make: Make,
    read: Callable[[MappedEntry], T],
    work: str,
) -> T:
    """`read` of the entry, which is made first if it is absent or `read` finds it damaged.

    `subject` and `version` are hashes. `make` gets a folder for temporary files, of which only
    VERSION.journal outlasts a kill. `work` says what it does, as in "decode PATH".
    """
    folder = DiskFolder(own_folder(KEPT) / subject)
    file = folder.path / f"{version}.bin"

    def write(sink: Sink) -> None:
        with contextlib.closing(make(folder.path)) as records:
            for part in entry_parts(records):
                sink.write(part)

    with contextlib.suppress(FileNotFoundError, NotADirectoryError, CacheDamage):
        return read(MappedEntry(file))
    with alone_in(folder, work) as has_lock:
        try:
            with contextlib.suppress(FileNotFoundError):
                return read(MappedEntry(file))  # another process has made it meanwhile
        except CacheDamage:
            print(f"Warning: {file} is damaged, and is made again.", file=sys.stderr, flush=True)
            folder.delete(file.name)
        if has_lock:
            _clear(folder, f"{version}.journal")
        folder.write(file.name, write)  # under another name until it is whole
        try:
            return read(MappedEntry(file))
        except CacheDamage as damage:
            raise UnbrokenError(
                f"{damage}, though it was just written. Set {VARIABLE} to another disk."
            ) from None


class KeptRecords:
    """A kept entry that is read with no memory map, so that no process grows as it reads on.

    Its `last` record must describe the others. Damage is mended whenever it is found.
    """

    def __init__(self, subject: str, version: str, make: Make, work: str) -> None:
        self._subject, self._version, self._make, self._work = subject, version, make, work
        self._find: Callable[[int], Found | None] | None = None
        self.last = b""
        self._open_and_read(0)

    def __getstate__(self) -> dict[str, object]:
        """Without the open file, since the copy may be read on another node."""
        return vars(self) | {"_find": None}

    def record(self, row: int) -> bytes:
        found = self._find(row) if self._find else None
        return found[0] if found else self._open_and_read(row)

    def _open_and_read(self, row: int) -> bytes:
        def read(entry: MappedEntry) -> bytes:
            last = entry.record(entry.rows - 1)
            if self.last not in (b"", last):
                raise InputError(
                    f"Had to {self._work} again, and it has changed since it was loaded. "
                    "Restore the data, or start a new run."
                )
            file = os.open(entry.file, os.O_RDONLY)
            size = os.fstat(file).st_size

            def pread(count: int, offset: int) -> bytes:
                return os.pread(file, count, offset).ljust(count)  # it may have been cut short

            weakref.finalize(pread, os.close, file)
            self._find, self.last = functools.partial(find, pread, size), last
            return entry.record(row)

        with using_cache():
            return read_kept(self._subject, self._version, self._make, read, self._work)


def _clear(folder: DiskFolder, journal: str) -> None:
    """Delete the entry of an earlier version, and what a killed process left unfinished."""
    for name in folder.list().keys() - {LOCK, journal}:
        with contextlib.suppress(OSError):  # NFS cannot delete a file that is mapped
            folder.delete(name)
