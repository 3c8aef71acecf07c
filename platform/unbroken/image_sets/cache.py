"""Decoded images on this node's disk. One process decodes, and the rest wait for it.

A location and its options have one folder. In it, KEY.bin holds the images and KEY.json, written
last, makes them count. KEY stands for the names, sizes and times of the stored files.
"""

import contextlib
import dataclasses
import json
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from unbroken.errors import InputError
from unbroken.image_sets.decoding import Index, Wanted, decode
from unbroken.image_sets.files import open_files
from unbroken.image_sets.listing import CACHE_FOLDER, Listing
from unbroken.storage.disk import DiskFolder
from unbroken.storage.folder import Sink
from unbroken.storage.uris import local_path

VARIABLE = "UNBROKEN_CACHE_DIR"

_FORMAT = 2  # raise it whenever the same files would give another entry
_LOCK = "lock"
_SILENT_WAIT = 5.0


class Decoded:
    """A cache entry, mapped. The processes that map it share one copy in the page cache."""

    def __init__(self, file: Path, index: Index) -> None:
        self.file, self.index = file, index
        content, size = np.asarray(np.memmap(file, mode="r")), index.count * math.prod(index.shape)
        self.images: NDArray[np.uint8] = content[:size].reshape(index.count, *index.shape)
        self.labels: NDArray[np.int64] = content[size:].view("<i8").reshape(index.count)

    def __reduce__(self) -> tuple[object, ...]:
        return Decoded, (self.file, self.index)  # or pickle would copy every pixel


def cache_root() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "unbroken")
    return Path(local_path(os.environ.get(VARIABLE) or str(usual)))


def cached(listing: Listing, wanted: Wanted) -> Decoded:
    place = listing.folder.uri(""), listing.file
    entry = _key(_FORMAT, place, dataclasses.astuple(wanted))
    folder = DiskFolder(cache_root() / CACHE_FOLDER / entry)
    key = _key(sorted(listing.stamps.items()))
    try:
        if decoded := _read(folder, key):
            return decoded
        with _turn(folder, listing) as is_alone:
            if decoded := _read(folder, key):
                return decoded
            if is_alone:  # what a kill left, and what the files were before they changed
                for name in folder.list().keys() - {_LOCK}:
                    with contextlib.suppress(OSError):  # NFS keeps what is still mapped
                        folder.delete(name)
            return _build(folder, key, listing, wanted)
    except OSError as error:
        raise InputError(
            f"Cannot cache the images in {cache_root()}: {error.strerror or error}. "
            f"Set {VARIABLE} to another folder."
        ) from None


def _key(*facts: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(facts).encode())


@contextlib.contextmanager
def _turn(folder: DiskFolder, listing: Listing) -> Iterator[bool]:
    with contextlib.ExitStack() as stack:
        try:
            is_alone = stack.enter_context(folder.lock(_LOCK, _SILENT_WAIT))
        except TimeoutError:
            print(f"Waiting for another process to decode {listing}", file=sys.stderr, flush=True)
            is_alone = stack.enter_context(folder.lock(_LOCK, math.inf))
        yield is_alone


def _read(folder: DiskFolder, key: str) -> Decoded | None:
    try:
        return Decoded(folder.path / f"{key}.bin", Index(**json.loads(folder.read(f"{key}.json"))))
    except (FileNotFoundError, ValueError, TypeError):  # absent, or cut short
        return None


def _build(folder: DiskFolder, key: str, listing: Listing, wanted: Wanted) -> Decoded:
    made: list[Index] = []

    def write(sink: Sink) -> None:
        with open_files(listing, folder.path) as files:
            made.append(decode(files, wanted, sink))

    folder.write(f"{key}.bin", write)
    folder.write(f"{key}.json", json.dumps(dataclasses.asdict(made[-1])).encode())
    return Decoded(folder.path / f"{key}.bin", made[-1])
