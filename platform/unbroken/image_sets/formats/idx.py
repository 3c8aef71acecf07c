"""IDX, the format of MNIST and its kin, plain or gzipped."""

import contextlib
import gzip
import re
import struct
from collections.abc import Iterator
from typing import IO, Any, cast

import numpy as np

from unbroken.image_sets.files import Files, is_gzip
from unbroken.image_sets.formats.arrays import StoredArray, pair_up, read_rows
from unbroken.image_sets.source import Source, reading

COMPANIONS = ()

_NAME = re.compile(r".*([-._]idx\d?([-._]\w*byte)?|-ubyte)(\.gz)?", re.IGNORECASE)
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def claims(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def read(files: Files, names: list[str], labels: bool | str) -> Source:
    packed_twins = {f"{name}.gz" for name in names}  # downloaders keep both
    arrays = {name: _array(files, name) for name in names if name not in packed_twins}
    return pair_up(files, arrays, bool(labels))


@contextlib.contextmanager
def _opened(files: Files, name: str) -> Iterator[tuple[IO[bytes], tuple[int, ...], np.dtype[Any]]]:
    with reading(files.show(name)), files.open(name) as stored:
        file = cast(IO[bytes], gzip.GzipFile(fileobj=stored)) if is_gzip(stored) else stored
        magic = file.read(4)
        if len(magic) < 4 or any(magic[:2]) or magic[2] not in _TYPES:
            raise ValueError("it does not start as an IDX file does")
        shape = struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]))
        yield file, shape, np.dtype(_TYPES[magic[2]])


def _array(files: Files, name: str) -> StoredArray:
    def rows() -> Iterator[Any]:
        with _opened(files, name) as opened:
            yield from read_rows(*opened)

    with _opened(files, name) as (_, shape, _):
        return StoredArray(shape, rows)
