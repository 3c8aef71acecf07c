"""The stored examples of a set of shards, by index. Their blocks come through the node's cache."""

import base64
import functools
import io
import os
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow
import pyarrow.parquet
import xxhash

from unbroken.datasets.cache.blocks import FETCHING_THREADS, MOST_BYTES_UNDER_WAY, node_cache
from unbroken.datasets.cache.entries import Found, entry_parts, find
from unbroken.datasets.order import Indices
from unbroken.datasets.order.arrangement import digest, groups_of
from unbroken.datasets.rules import Rules
from unbroken.datasets.sources.column_types import STRING, ColumnType, common_type, type_of_json
from unbroken.datasets.sources.fields import KEY, PLAIN, kind_in_tar
from unbroken.datasets.sources.formats.detection import shard_format
from unbroken.datasets.sources.formats.shard_format import BlockSpan, block_bytes_for
from unbroken.datasets.sources.hold_out import ShardLayout
from unbroken.datasets.sources.listing import is_tar
from unbroken.datasets.sources.partitions import Partition
from unbroken.datasets.sources.shard_index import Index
from unbroken.errors import InputError
from unbroken.storage import open_folder
from unbroken.storage.folder import Folder, Stamp
from unbroken.storage.location import Location
from unbroken.wording import printable

_FORMAT = 3  # increase this whenever the same block would make another cache entry
RETRY_WAITS = (0.5, 2.0, 10.0)  # seconds, on top of the retries of each request to a bucket

Stored = tuple[Found, int]  # an example in the cache, and the number of its shard


@functools.cache
def _folder_in(process: int, location: Location) -> Folder:
    """One for each process, since a fork must not use its parent's connections."""
    return open_folder(location)


def _key(checksum: bytes) -> str:
    return f"{checksum.hex()}-{_FORMAT}"


class ShardStore:
    def __init__(
        self,
        folder: Folder,
        stamps: Mapping[str, Stamp],
        rules: Rules,
        partitions: Mapping[str, Partition],
        is_precomputed: bool,
    ) -> None:
        self.is_precomputed = is_precomputed
        self._location = folder.location
        self._block_bytes = block_bytes_for(sum(stamp[0] for stamp in stamps.values()))
        shards = Index(folder, self._block_bytes).shards(stamps).values()
        self.names = list(stamps)
        self._stored_values = shard_format(self.names[0]).stored_values
        self._sizes = np.array([shard.stamp[0] for shard in shards])
        self._footers = np.array([shard.description.footer for shard in shards])
        schemas = {s.description.schema: base64.b64decode(s.description.schema) for s in shards}
        self._schemas = [schemas[shard.description.schema] for shard in shards]
        self._blocks = np.concatenate([shard.blocks for shard in shards])
        self._shard_ends = np.cumsum([len(shard.blocks) for shard in shards])
        self.counts: Indices = self._blocks["examples"].copy()
        self._ends = self.counts.cumsum()
        self.size = int(self.counts.sum())
        self.fingerprint = digest(self.counts, self._blocks["checksum"])

        self.kinds: dict[str, str] = {}
        self.field_counts: dict[str, int] = {}
        # The types that each column has, each under the name of the first shard to have it.
        self.types: dict[str, dict[str, ColumnType]] = {}
        self._partitions: list[Partition] = []
        seen = set()
        for name, shard in zip(self.names, shards, strict=True):
            own = shard.description
            added = {k: v for k, v in partitions.get(name, {}).items() if k not in own.kinds}
            self._partitions.append(added)
            if not (examples := int(shard.blocks["examples"].sum())):
                continue
            for field, count in (own.counts | dict.fromkeys(added, examples)).items():
                self._note_kind(field, own.kinds.get(field, PLAIN), rules)
                self.field_counts[field] = self.field_counts.get(field, 0) + count
            types = {field: type_of_json([value]) for field, value in added.items()}
            for field, kind in {**own.types, **types}.items():
                if (key := (field, repr(kind))) not in seen:
                    seen.add(key)
                    self.types.setdefault(field, {})[name] = kind
        if any(self._partitions):
            self.fingerprint = digest(self.fingerprint, repr(self._partitions))
        self.class_names = {tuple(shard.description.class_names.items()) for shard in shards}
        self.largest_cls = max(shard.description.largest_cls for shard in shards)

    def _note_kind(self, field: str, kind: str, rules: Rules) -> None:
        if not rules.converts_values:
            self.kinds.setdefault(field, kind)
        elif self.kinds.get(field, PLAIN) == PLAIN:  # a column may hold only nulls in some shards
            self.kinds[field] = kind_in_tar(field) if is_tar(self.names[0]) else kind

    def schema(self) -> pyarrow.Schema:
        """That of the first shard, which is Parquet or Arrow, with the partitions' columns."""
        with self.index.opened(name := self.names[0]) as file:
            schema = shard_format(name).schema(file)  # type: ignore[attr-defined]
        for field in self._partitions[0]:
            is_text = common_type(self.types[field].values()) == STRING
            schema = schema.append(pyarrow.field(field, "string" if is_text else "int64"))
        return schema

    @property
    def folder(self) -> Folder:
        return _folder_in(os.getpid(), self._location)

    @property
    def index(self) -> Index:
        return Index(self.folder, self._block_bytes)

    @property
    def layout(self) -> ShardLayout:
        return ShardLayout(int(self._sizes.sum()), self.counts)

    def block(self, number: int) -> "StoredBlock":
        return StoredBlock(self, number)

    def records(self, indices: Indices) -> list[Stored]:
        """Fetches the blocks that the cache lacks, several at a time."""
        numbers = self._ends.searchsorted(indices, "right")
        rows = indices - self._ends[numbers] + self.counts[numbers]
        cache = node_cache()
        keys = map(_key, self._blocks["checksum"][numbers].tolist())
        found = list(map(cache.read, keys, rows.tolist()))
        if lacking := [place for place, record in enumerate(found) if record is None]:
            places = np.array(lacking)
            wanted = [(number, places[own]) for number, own in groups_of(numbers[places])]
            largest = max(self.block(number).size for number, _ in wanted)
            threads = min(MOST_BYTES_UNDER_WAY // largest + 2, FETCHING_THREADS)
            with ThreadPoolExecutor(threads) as pool:
                fetched = pool.map(lambda w: self._fetch(w[0], rows[w[1]].tolist()), wanted)
                for (_, own), records in zip(wanted, fetched, strict=True):
                    for place, record in zip(own.tolist(), records, strict=True):
                        found[place] = record
        shards = self._shard_ends.searchsorted(numbers, "right").tolist()
        return list(zip(found, shards, strict=True))  # type: ignore[arg-type]

    def stored_values(self, stored: Stored) -> dict[str, Any]:
        found, shard = stored
        return self._stored_values(*found) | self._partitions[shard]

    def describe(self, index: int, values: Mapping[str, Any]) -> str:
        """An example's key or row, and its shard. Not the folder, since the shards may move."""
        shard = self._shard_of(int(self._ends.searchsorted(index, "right")))
        first_block = self._shard_ends[shard - 1] if shard else 0
        row = index - (self._ends[first_block - 1] if first_block else 0)
        return printable(f"{values.get(KEY, f'row {row}')} in {self.names[shard]}")

    def column(self, field: str) -> pyarrow.ChunkedArray:
        index, numbers = self.index, {name: number for number, name in enumerate(self.names)}
        counts = np.diff(np.append(0, self._ends)[np.append(0, self._shard_ends)])

        def read(name: str) -> list[pyarrow.Table]:
            if field in (partition := self._partitions[numbers[name]]):
                value = pyarrow.scalar(partition[field])
                return [pyarrow.table({"value": pyarrow.repeat(value, counts[numbers[name]])})]
            with index.opened(name) as file:
                return [pyarrow.table({"value": a}) for a in shard_format(name).column(file, field)]

        def make() -> bytes:
            parts = index.read_each(f"Reading {field}", self.names, read)
            tables = [table for tables in parts for table in tables]
            try:
                whole = pyarrow.concat_tables(tables, promote_options="permissive")
            except pyarrow.ArrowException as error:
                raise InputError(f"The shards store {field} in different ways: {error}") from None
            pyarrow.parquet.write_table(whole, sink := io.BytesIO(), write_page_checksum=True)
            return sink.getvalue()

        def parse(content: bytes) -> pyarrow.ChunkedArray:
            file = pyarrow.parquet.ParquetFile(io.BytesIO(content), page_checksum_verification=True)
            return file.read(use_threads=False)["value"]

        return index.made_once(f"{digest(self.fingerprint, field)}.column", make, parse)

    def key(self, number: int) -> str:
        return _key(self._blocks["checksum"][number].tobytes())

    def span(self, number: int) -> BlockSpan:
        return BlockSpan(*self._blocks[number].item())

    def download(self, number: int) -> bytes:
        """The block's cache entry."""
        span, shard = self.span(number), self._shard_of(number)
        name, size = self.names[shard], int(self._sizes[shard])
        footer_start = int(self._footers[shard]) if span.stop < size else size
        read = functools.partial(self.folder.read_part, name)
        for wait in (*RETRY_WAITS, None):
            try:
                content = read(span.start, span.stop)
                footer = read(footer_start, size) if footer_start < size else b""
                footer = footer or self._schemas[shard]
            except (FileNotFoundError, PermissionError) as error:
                where, reason = self._shown(name), error.strerror or "it is gone"
                raise InputError(f"Cannot read the shard {where}: {reason}. Restore it.") from None
            except OSError as error:
                if wait is None:
                    raise OSError(f"Cannot read the shard {self._shown(name)}: {error}") from None
            else:
                checksum = xxhash.xxh3_128(content)
                checksum.update(footer)
                if checksum.digest() == span.checksum:
                    records = shard_format(name).records(span, content, footer, size)
                    return b"".join(entry_parts(records))
                if wait != RETRY_WAITS[0]:  # the first time, a transfer may have garbled it
                    break
            time.sleep(wait or 0)
        self.index.forget(name)
        raise InputError(
            f"The shard {self._shown(name)} has changed since it was indexed, in bytes "
            f"{span.start:,} to {span.stop:,}. Restore it, or start a new run."
        )

    def _fetch(self, number: int, rows: list[int]) -> list[Found | None]:
        cache, key = node_cache(), self.key(number)
        with cache.downloading(key):
            if None not in (found := [cache.read(key, row) for row in rows]):
                return found
            entry = self.download(number)
            cache.put(key, entry, is_urgent=True)
        # From memory, since another process may evict the file at once.
        return [find(lambda count, at: entry[at : at + count], len(entry), row) for row in rows]

    def _shown(self, name: str) -> str:
        return printable(self.folder.show(name))

    def _shard_of(self, number: int) -> int:
        return int(self._shard_ends.searchsorted(number, "right"))


class StoredBlock(NamedTuple):
    """The `Block` that prefetching handles."""

    shards: ShardStore
    number: int

    @property
    def size(self) -> int:
        span = self.shards.span(self.number)
        return span.stop - span.start

    def is_cached(self) -> bool:
        return node_cache().has(self.shards.key(self.number))

    def pin(self) -> None:
        node_cache().pin(self.shards.key(self.number))

    def unpin(self) -> None:
        node_cache().unpin(self.shards.key(self.number))

    def download(self, take: Callable[[bytes], object]) -> None:
        cache, key = node_cache(), self.shards.key(self.number)
        if not cache.has(key):
            with cache.downloading(key):
                if not cache.has(key):
                    take(self.shards.download(self.number))

    def store(self, entry: bytes, is_urgent: bool) -> bool:
        cache, key = node_cache(), self.shards.key(self.number)
        return cache.has(key) or cache.put(key, entry, is_urgent)
