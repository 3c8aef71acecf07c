"""What a format must offer to be streamed, and the size of the blocks that it is cut into."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import IO, Any, NamedTuple, Protocol

import pyarrow
import xxhash

from unbroken.datasets.cache.entries import Record

# Stored runs depend on these two. Small blocks mix better, and large ones take fewer requests.
_BLOCK_SIZES = [2**power for power in range(17, 24)]  # 128 KiB to 8 MiB
_LEAST_BLOCKS = 1024
_HASHED_BYTES = 2**22  # at a time
_LFS_POINTER = b"version https://git-lfs"


def block_bytes_for(total_bytes: float) -> int:
    fitting = (size for size in _BLOCK_SIZES if size * _LEAST_BLOCKS <= total_bytes)
    return max(fitting, default=_BLOCK_SIZES[0])


def checksum_of(file: IO[bytes], start: int, stop: int) -> xxhash.xxh3_128:
    checksum = xxhash.xxh3_128()
    file.seek(start)
    for offset in range(start, stop, _HASHED_BYTES):
        checksum.update(file.read(min(_HASHED_BYTES, stop - offset)))
    return checksum


def refuse_lfs_pointer(file: IO[bytes]) -> None:
    file.seek(0)
    if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
        raise ValueError("it is only a Git LFS pointer. Run git lfs pull") from None
    file.seek(0)


class BlockSpan(NamedTuple):
    """Where a block lies in its shard."""

    start: int
    stop: int
    examples: int
    first_group: int  # a Parquet block's first row group
    checksum: bytes = b""  # of those bytes, and then of the footer if they do not include it


class Description(NamedTuple):
    """What the index knows about a shard, besides its blocks."""

    footer: int  # where the bytes start that every block needs. Only Parquet has any.
    kinds: dict[str, str]  # how each field is decoded
    counts: dict[str, int]  # how many examples have each field
    class_names: dict[str, str]  # a hash of them, for each column whose classes have names
    largest_cls: int = -1  # of a tar's .cls files
    types: Mapping[str, Any] = {}  # of a table's columns: see column_types
    schema: str = ""  # an Arrow shard's, in base64. Its blocks get that in place of a footer.


class ShardFormat(Protocol):
    """A module with these functions. They raise ValueError where a shard is not sound."""

    def scan(
        self, file: IO[bytes], size: int, block_bytes: int
    ) -> tuple[Description, list[BlockSpan]]:
        """Read a whole shard, and cut it into blocks of about `block_bytes`."""

    def records(
        self, span: BlockSpan, content: bytes, footer: bytes, size: int
    ) -> Iterable[Record]:
        """A block as the cache holds it, with a row for each example. `size` is the shard's."""

    def stored_values(self, record: bytes, place: int) -> dict[str, Any]:
        """One example of a record, with its files still encoded."""

    def column(self, file: IO[bytes], field: str) -> Iterator[pyarrow.Array]:
        """One field of every example in a shard, null where it is missing."""


class TableFormat(ShardFormat, Protocol):
    def rows(
        self, file: IO[bytes], wanted: Collection[str], beside: Collection[str]
    ) -> Iterator[dict[str, Any]]:
        """Every example, in order. If any `wanted` column is there, only these need be read."""
