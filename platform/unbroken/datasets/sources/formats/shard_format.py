"""What a format must offer to be streamed, and the size of the blocks that it is cut into."""

from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple, Protocol

import pyarrow

from unbroken.datasets.cache.entries import Record

# Stored runs depend on these two. Small blocks mix better, and large ones take fewer requests.
_BLOCK_SIZES = [2**power for power in range(17, 24)]  # 128 KiB to 8 MiB
_LEAST_BLOCKS = 1024


def block_bytes_for(total_bytes: float) -> int:
    fitting = (size for size in _BLOCK_SIZES if size * _LEAST_BLOCKS <= total_bytes)
    return max(fitting, default=_BLOCK_SIZES[0])


class BlockSpan(NamedTuple):
    """Where a block lies in its shard."""

    start: int
    stop: int
    examples: int
    first_group: int  # a Parquet block's first row group
    checksum: bytes = b""  # of those bytes, and then of the footer if they do not include it


class Description(NamedTuple):
    """What the index knows about a shard, besides its blocks."""

    footer: int  # where the bytes start that every block needs. A tar has none.
    kinds: dict[str, str]  # how each field is decoded
    counts: dict[str, int]  # how many examples have each field
    class_names: dict[str, str]  # a hash of them, for each column whose classes have names
    largest_cls: int = -1  # of a tar's .cls files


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
