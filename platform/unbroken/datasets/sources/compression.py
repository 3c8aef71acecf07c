"""Compressed files. The first bytes say how, since browsers may unpack one and keep its name."""

import bz2
import contextlib
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import IO, Any

import pyarrow

ENDINGS = (".gz", ".zst", ".zstd", ".bz2", ".xz")

_BUFFER_BYTES = 2**20


def _zstd(file: IO[bytes]) -> Any:
    """Arrow would close `file` along with its own stream."""
    borrowed = SimpleNamespace(read=file.read, closed=False, close=lambda: None)
    return pyarrow.CompressedInputStream(pyarrow.PythonFile(borrowed, "r"), "zstd")


_OPENERS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": _zstd,
    b"\x50\x2a\x4d\x18": _zstd,  # pzstd starts with a frame to skip
}


def without_ending(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(ENDINGS) else name


@contextlib.contextmanager
def decompressed(file: IO[bytes]) -> Iterator[IO[bytes]]:
    """`file` itself if it is not compressed. Damage that is found meanwhile is a ValueError."""
    start = file.read(8)
    file.seek(0)
    opener = next((own for magic, own in _OPENERS.items() if start.startswith(magic)), None)
    try:
        yield io.BufferedReader(opener(file), _BUFFER_BYTES) if opener else file
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise ValueError(error) from None
