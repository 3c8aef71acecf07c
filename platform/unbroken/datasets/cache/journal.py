"""The results of a long pass so far, so that the next process can go on after a kill."""

import contextlib
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import xxhash

_HEAD = struct.Struct("<2Q")  # a result's length, and its hash, which is seeded with its offset


class Journal:
    """The pass must give the same results each time. Then even two writers do no harm."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._left = file, os.fstat(file.fileno()).st_size

    def take(self) -> bytes | None:
        """The next stored result. None from the first on that is missing or damaged."""
        start = self._file.tell()
        if self._left >= _HEAD.size:
            length, checksum = _HEAD.unpack(self._file.read(_HEAD.size).ljust(_HEAD.size))
            self._left -= _HEAD.size + length
            result = self._file.read(length) if self._left >= 0 else b""
            if xxhash.xxh3_64_intdigest(result, start) == checksum:
                return result
            self._file.seek(start)
        self._left = 0
        return None

    def add(self, result: bytes) -> None:
        head = _HEAD.pack(len(result), xxhash.xxh3_64_intdigest(result, self._file.tell()))
        self._file.write(head + result)
        self._file.flush()


@contextlib.contextmanager
def open_journal(path: Path) -> Iterator[Journal]:
    """The file is deleted if the pass comes to its end."""
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
        yield Journal(file)
    path.unlink(missing_ok=True)
