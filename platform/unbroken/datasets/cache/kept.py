"""Entries that take a pass over all the data. One process makes one, and the rest wait for it.

They are never evicted. Each subject, such as a location's images at one size, has a folder with one
entry, which is replaced when the data changes.
"""

import contextlib
import sys
from collections.abc import Callable, Generator
from pathlib import Path
from typing import TypeVar

from unbroken.datasets.cache.entries import CacheDamage, MappedEntry, Record, entry_parts
from unbroken.datasets.cache.folder import KEPT, LOCK, VARIABLE, alone_in, own_folder
from unbroken.errors import UnbrokenError
from unbroken.storage.disk import DiskFolder
from unbroken.storage.folder import Sink

T = TypeVar("T")


def read_kept(
    subject: str,
    version: str,
    make: Callable[[Path], Generator[Record, None, None]],
    read: Callable[[MappedEntry], T],
    work: str,
) -> T:
    """`read` of the entry, which is made first if it is absent or `read` finds it damaged.

    `subject` and `version` are hashes. `make` gets a folder for temporary files. `work` says what
    it does, as in "decode PATH".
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
            _clear(folder)
        folder.write(file.name, write)  # under another name until it is whole
        try:
            return read(MappedEntry(file))
        except CacheDamage as damage:
            raise UnbrokenError(
                f"{damage}, though it was just written. Set {VARIABLE} to another disk."
            ) from None


def _clear(folder: DiskFolder) -> None:
    """Delete the entry of an earlier version, and what a killed process left unfinished."""
    for name in folder.list().keys() - {LOCK}:
        with contextlib.suppress(OSError):  # NFS cannot delete a file that is mapped
            folder.delete(name)
