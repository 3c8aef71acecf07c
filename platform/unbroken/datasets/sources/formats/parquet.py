"""Reading Parquet: an example is a row, and a block is one or more whole row groups."""

import json
import mmap
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import IO, Any

import pyarrow
from pyarrow import types
from pyarrow.parquet import FileMetaData, ParquetFile, RowGroupMetaData

from unbroken.datasets.cache.entries import Record
from unbroken.datasets.order.arrangement import digest
from unbroken.datasets.sources.column_types import type_of_arrow
from unbroken.datasets.sources.fields import IMAGE, PLAIN, kind_by_name
from unbroken.datasets.sources.formats.rows import damaged_record, records_of, sliceable
from unbroken.datasets.sources.formats.rows import stored_values as stored_values
from unbroken.datasets.sources.formats.shard_format import (
    BlockSpan,
    Description,
    checksum_of,
    refuse_lfs_pointer,
)
from unbroken.datasets.sources.formats.tensors import is_list
from unbroken.datasets.sources.pixels import looks_like_an_image
from unbroken.datasets.sources.split_names import words_in

Sampler = Callable[[str], Iterable[pyarrow.RecordBatch]]  # small batches of one column

_FOOTERS_IN_A_BLOCK = 16  # at least. The footer is fetched with each block, and must not dominate.
_BATCH_ROWS, _COLUMN_ROWS = 1024, 2**16
FEW_ROWS = 64  # at a time, where a row may be a book
_BUFFER_BYTES = 2**20  # without a buffer, a whole row group is read at once
_IMAGE_WORDS = frozenset(("image", "images", "img"))
_BINARIES = (pyarrow.binary(), pyarrow.large_binary(), pyarrow.binary_view())


def opened(file: Any) -> ParquetFile:
    try:
        return ParquetFile(
            file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
    except pyarrow.ArrowInvalid:
        refuse_lfs_pointer(file)
        raise


def schema(file: IO[bytes]) -> pyarrow.Schema:
    return opened(file).schema_arrow


def batches(
    table: ParquetFile,
    rows: int = _BATCH_ROWS,
    columns: list[str] | None = None,
    groups: list[int] | None = None,
) -> Iterator[pyarrow.RecordBatch]:
    """On the caller's thread. Callers read several files at once, or decode on other threads."""
    return table.iter_batches(rows, row_groups=groups, columns=columns, use_threads=False)


def holds_files(kind: pyarrow.DataType) -> bool:
    """Bytes, or Hugging Face's {bytes, path}."""
    return kind in _BINARIES or (types.is_struct(kind) and kind.get_field_index("bytes") >= 0)


def text_columns(schema: pyarrow.Schema) -> list[str]:
    def is_text(kind: pyarrow.DataType) -> bool:
        kind = kind.value_type if is_list(kind) or types.is_dictionary(kind) else kind
        return kind in (pyarrow.string(), pyarrow.large_string(), pyarrow.string_view())

    return [field.name for field in schema if is_text(field.type)]


def class_names_in(schema: pyarrow.Schema, column: str | None) -> list[str]:
    return list(map(str, _feature_of(schema, column).get("names", [])))


def _features(schema: pyarrow.Schema) -> dict[Any, Any]:
    """What Hugging Face's `datasets` says about the columns, if it wrote the file."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return described.get("info", {}).get("features", {})


def _feature_of(schema: pyarrow.Schema, column: str | None) -> dict[str, Any]:
    return feature if isinstance(feature := _features(schema).get(column), dict) else {}


def scan(file: IO[bytes], size: int, block_bytes: int) -> tuple[Description, list[BlockSpan]]:
    table = opened(file)
    file.seek(footer_start := size - _footer_bytes(table.metadata))
    footer = file.read()
    spans = []
    for span in blocks_of(table.metadata, size, block_bytes):
        checksum = checksum_of(file, span.start, span.stop)
        checksum.update(footer if span.stop < size else b"")
        spans.append(span._replace(checksum=checksum.digest()))
    examples = sum(span.examples for span in spans)
    described = description(table.schema_arrow, examples, _sampler(table))
    return described._replace(footer=footer_start), spans


def description(schema: pyarrow.Schema, examples: int, sample: Sampler) -> Description:
    kinds = {field.name: _kind(schema, field, sample) for field in schema}
    names = {column: class_names_in(schema, column) for column in kinds}
    classes = {column: digest(own) for column, own in names.items() if own}
    features = _features(schema)
    own = {field.name: type_of_arrow(field, features.get(field.name)) for field in schema}
    return Description(0, kinds, dict.fromkeys(kinds, examples), classes, types=own)


def blocks_of(metadata: FileMetaData, size: int, block_bytes: int) -> list[BlockSpan]:
    """From the footer alone, and so without checksums. Stored runs depend on these cuts."""
    footer_bytes = _footer_bytes(metadata)
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    filled = [index for index, group in enumerate(groups) if group.num_rows]
    spans: list[BlockSpan] = []
    first, start, stop, rows = -1, size, 0, 0
    for index in filled:
        first = first if rows else index
        low, high = _byte_range(groups[index], size - footer_bytes)
        start, stop, rows = min(start, low), max(stop, high), rows + groups[index].num_rows
        if index == filled[-1]:
            stop = size  # then one request gets the footer too
        elif stop - start < max(block_bytes, _FOOTERS_IN_A_BLOCK * footer_bytes):
            continue
        spans.append(BlockSpan(start, stop, rows, first))
        start, stop, rows = size, 0, 0
    return spans


def _footer_bytes(metadata: FileMetaData) -> int:
    return metadata.serialized_size + 8  # its length and the magic number follow it


def _byte_range(group: RowGroupMetaData, footer_start: int) -> tuple[int, int]:
    start, stop = footer_start, 0
    for chunk in map(group.column, range(group.num_columns)):
        own = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
        start, stop = min(start, own), max(stop, own + chunk.total_compressed_size)
    if not 0 <= start <= stop <= footer_start:
        raise ValueError("its footer names bytes that it does not hold")
    return start, stop


def kinds_of(table: ParquetFile) -> dict[str, str]:
    return description(table.schema_arrow, 0, _sampler(table)).kinds


def _sampler(table: ParquetFile) -> Sampler:
    return lambda column: batches(table, 16, [column])


def _kind(schema: pyarrow.Schema, field: pyarrow.Field, sample: Sampler) -> str:
    """Only a column of files is decoded: by its name, or if its first value is an image."""
    if not holds_files(field.type):
        return PLAIN
    if (kind := kind_by_name(field.name)) != PLAIN:
        return kind
    if (feature := _feature_of(schema, field.name).get("_type", "Value")) != "Value":
        return IMAGE if feature == "Image" else PLAIN
    try:
        for batch in sample(field.name):
            values = [v["bytes"] if isinstance(v, dict) else v for v in batch[0].to_pylist()]
            if values := list(filter(None, values)):
                return IMAGE if any(map(looks_like_an_image, values)) else PLAIN
    except (pyarrow.ArrowInvalid, OSError) as error:
        if getattr(error, "errno", None):  # the storage failed, and not the page
            raise
    return IMAGE if _IMAGE_WORDS.intersection(words_in(field.name)) else PLAIN


def records(span: BlockSpan, content: bytes, footer: bytes, size: int) -> Iterable[Record]:
    sparse = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)  # pages that stay unwritten take no memory
    sparse[span.start : span.stop] = content
    sparse[size - len(footer) : size] = footer
    table = opened(pyarrow.BufferReader(pyarrow.py_buffer(sparse)))
    group, left = span.first_group, span.examples
    while left:
        if rows := table.metadata.row_group(group).num_rows:
            yield from _records_of(table, group, rows)
        group, left = group + 1, left - rows


def _records_of(table: ParquetFile, group: int, rows: int) -> list[Record]:
    found: list[Record] = []
    try:
        for batch in batches(table, groups=[group]):
            found += records_of(batch)
        if (held := sum(record.rows for record in found)) != rows:
            raise ValueError(f"it declares {rows:,} rows, and holds {held:,}")
    except MemoryError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError) as error:  # no storage is involved
        return [damaged_record(f"its row group cannot be read ({error})", rows)]
    return found


def column(file: IO[bytes], field: str) -> Iterator[pyarrow.Array]:
    table = opened(file)
    if field not in table.schema_arrow.names:
        yield pyarrow.nulls(table.metadata.num_rows)
        return
    for batch in batches(table, _COLUMN_ROWS, [field]):
        yield sliceable(batch)[field]


def rows(
    file: IO[bytes], wanted: Collection[str], beside: Collection[str]
) -> Iterator[dict[str, Any]]:
    table = opened(file)
    columns = needed_columns(table.schema_arrow, wanted, beside)
    for group in range(table.num_row_groups):  # one call for all would keep what it has read
        for batch in batches(table, FEW_ROWS, columns, [group]):
            yield from batch.to_pylist()


def needed_columns(
    schema: pyarrow.Schema, wanted: Collection[str], beside: Collection[str]
) -> list[str]:
    found = [name for name in schema.names if name in wanted]
    return [name for name in schema.names if not found or name in found or name in beside]
