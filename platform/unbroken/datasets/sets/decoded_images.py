"""Decoded images on this node's disk. One process decodes, and the rest wait for it.

Each location and choice of options has one folder, which holds one entry. KEY is a hash of the
names, sizes and times of the data's files. KEY.json is written after KEY.bin, to mark it complete.
"""

import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import xxhash

from unbroken.datasets.cache.entries import CacheDamage, CacheEntry
from unbroken.datasets.cache.folder import LOCK, VARIABLE, alone_in, cache_root
from unbroken.datasets.sets.decoding import CacheIndex, DecodeOptions, Digests, decode
from unbroken.datasets.sources.files import CACHE_FOLDER, FileListing, open_files
from unbroken.errors import InputError, UnbrokenError
from unbroken.storage.disk import DiskFolder
from unbroken.storage.folder import Sink

T = TypeVar("T")

_FORMAT = 2  # increase this whenever the same files would decode to a different entry


class CachedImages:
    """A location's cache entry, which is decoded again if a read finds it damaged."""

    def __init__(self, listing: FileListing, options: DecodeOptions) -> None:
        self._location, self._options = listing.folder.location.child(listing.file), options
        self._entry: CacheEntry | None = _load(listing, options)
        self.index = self._entry.index

    def __getstate__(self) -> dict[str, object]:
        """Without the entry, since the copy may be read on another node."""
        return vars(self) | {"_entry": None}

    def read(self, take: Callable[[CacheEntry], T]) -> T:
        if self._entry:
            with contextlib.suppress(CacheDamage):
                return take(self._entry)
        entry = _load(FileListing.of(self._location), self._options, take)
        if entry.index.fingerprints != self.index.fingerprints:
            raise InputError(
                f"The decoded images were damaged or absent, and {self._location} has changed "
                "since it was loaded. Restore the data, or start a new run."
            )
        self._entry = entry
        try:
            return take(entry)
        except CacheDamage as damage:
            raise UnbrokenError(
                f"{damage}, though it was just written. Set {VARIABLE} to another disk."
            ) from None


def _load(
    listing: FileListing,
    options: DecodeOptions,
    failed_read: Callable[[CacheEntry], object] | None = None,
) -> CacheEntry:
    """A `failed_read` is repeated, and passes if another process has mended the entry since."""
    place = listing.folder.uri(""), listing.file
    folder_name = _key(_FORMAT, place, list(_without_defaults(options).values()))
    folder = DiskFolder(cache_root() / CACHE_FOLDER / folder_name)
    file = folder.path / f"{_key(sorted(listing.stamps.items()))}.bin"
    sums = file.with_suffix(".sums")

    def stored(may_hash: bool) -> CacheEntry | None:
        """None if it is absent or damaged."""
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError, IndexError):
            entry = CacheEntry.open(file, hash_anew=may_hash and not sums.exists())
            if failed_read:
                failed_read(entry)
            return entry
        return None

    try:
        # One process hashes an earlier release's entry for all, unless the cache is read-only.
        if entry := stored(may_hash=not os.access(folder.path, os.W_OK)):
            return entry
        with alone_in(folder, f"decode {listing}") as has_lock:
            if not (entry := stored(may_hash=True)):
                _clear(folder, file, has_lock)
                entry = _build(folder, file, listing, options)
            elif sums.exists():
                return entry
            folder.write(sums.name, entry.sums())
        return stored(may_hash=False) or entry  # with its digests mapped, so that all share them
    except OSError as error:
        raise InputError(
            f"Cannot cache the images in {cache_root()}: {error.strerror or error}. "
            f"Set {VARIABLE} to another folder. Shards that a pattern names, such as *.parquet, "
            "are streamed and need little room."
        ) from None


def _without_defaults(record: DecodeOptions | CacheIndex) -> dict[str, object]:
    """Leave out the newer fields where unused, so that older cache entries stay valid."""
    values = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
    return {field.name: value for field, value in values if value != field.default}


def _key(*values: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values).encode())


def _clear(folder: DiskFolder, file: Path, has_lock: bool) -> None:
    """Delete a damaged entry, what a kill left, and entries for files that have changed."""
    if (index := file.with_suffix(".json")).exists():
        print(f"Warning: {file} is damaged, and is decoded again.", file=sys.stderr, flush=True)
        folder.delete(index.name)  # first, so that after a kill the next load decodes at once
    for name in folder.list().keys() - {LOCK} if has_lock else ():
        with contextlib.suppress(OSError):  # NFS cannot delete a file that is mapped
            folder.delete(name)


def _build(
    folder: DiskFolder, file: Path, listing: FileListing, options: DecodeOptions
) -> CacheEntry:
    decoded: list[tuple[CacheIndex, Digests]] = []

    def write(sink: Sink) -> None:
        with open_files(listing, folder.path, options.splits) as files:
            decoded.append(decode(files, options, sink))

    folder.write(file.name, write)
    index, digests = decoded[-1]
    folder.write(file.with_suffix(".json").name, json.dumps(_without_defaults(index)).encode())
    return CacheEntry(file, index, digests)
