"""What tar and Parquet shards have in common, to the index and the cache."""

from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple, Protocol

import pyarrow


class BlockSpan(NamedTuple):
    """Consecutive examples of a shard, and the bytes that hold them."""

    start: int
    stop: int
    examples: int
    first_group: int  # a Parquet block's first row group
    checksum: bytes  # of those bytes, and then of the footer if they do not include it


class Description(NamedTuple):
    """What the index knows about a shard, besides its blocks."""

    footer: int  # where the bytes start that every block needs. A tar has none.
    kinds: dict[str, str]  # how each field is decoded
    counts: dict[str, int]  # how many examples have each field
    class_names: dict[str, str]  # a hash of them, for each column whose classes have names
    largest_cls: int = -1  # of a tar's .cls files


class Record(NamedTuple):
    """A few examples as the cache holds them, which can be read without the rest of the block."""

    content: bytes
    examples: int


class Format(Protocol):
    """A module with these functions. They raise ValueError where a shard is not sound."""

    def scan(
        self, file: IO[bytes], size: int, block_bytes: int
    ) -> tuple[Description, list[BlockSpan]]:
        """Read a whole shard, and cut it into blocks of about `block_bytes`."""

    def records(
        self, span: BlockSpan, content: bytes, footer: bytes, size: int
    ) -> Iterable[Record]:
        """A block's examples, from its bytes. `size` is the shard's."""

    def stored_values(self, record: bytes, row: int) -> dict[str, Any]:
        """One example of a record, with its files still encoded."""

    def column(self, file: IO[bytes], field: str) -> Iterator[pyarrow.Array]:
        """One field of every example in a shard, null where it is missing."""
