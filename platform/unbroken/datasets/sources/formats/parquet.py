"""Parquet shards: an example is a row, and a block is one or more whole row groups."""

import functools
import math
import mmap
import struct
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import xxhash
from pyarrow import types

from unbroken.datasets.order.arrangement import digest
from unbroken.datasets.sources.fields import IMAGE, PLAIN, kind_by_name
from unbroken.datasets.sources.formats.parquet_images import LFS_POINTER, class_names_in, feature_of
from unbroken.datasets.sources.formats.shard_format import BlockSpan, Description, Record
from unbroken.datasets.sources.formats.tensors import is_tensor_column, tensor_of
from unbroken.datasets.sources.pixels import looks_like_an_image
from unbroken.datasets.sources.splits import words_in
from unbroken.errors import DamagedExampleError
from unbroken.storage.folder import BLOCK_BYTES

_FOOTERS_IN_A_BLOCK = 16  # at least. The footer is fetched with each block, and must not dominate.
_RECORD_BYTES = 2**14  # reading a row reads and checks its whole record
_BATCH_ROWS = 1024
_HEAD = struct.Struct("<Q")  # the size of the schema, which a record has before its rows
_DAMAGED = _HEAD.pack(0)  # starts a record that holds a reason in place of those
_IMAGE_WORDS = frozenset(("image", "images", "img"))
_BINARIES = (pyarrow.binary(), pyarrow.large_binary(), pyarrow.binary_view())


def scan(file: IO[bytes], size: int, block_bytes: int) -> tuple[Description, list[BlockSpan]]:
    if file.read(len(LFS_POINTER)) == LFS_POINTER:
        raise ValueError("it is only a Git LFS pointer. Run git lfs pull")
    table = opened(file)
    metadata = table.metadata
    file.seek(footer_start := size - 8 - metadata.serialized_size)
    footer = file.read()
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    filled = [index for index, group in enumerate(groups) if group.num_rows]
    spans: list[BlockSpan] = []
    first, start, stop, rows = -1, size, 0, 0
    for index in filled:
        first = first if rows else index
        low, high = _byte_range(groups[index], footer_start)
        start, stop, rows = min(start, low), max(stop, high), rows + groups[index].num_rows
        if index == filled[-1]:
            stop = size  # then one request gets the footer too
        elif stop - start < max(block_bytes, _FOOTERS_IN_A_BLOCK * len(footer)):
            continue
        checksum = xxhash.xxh3_128()
        file.seek(start)
        for offset in range(start, stop, BLOCK_BYTES):
            checksum.update(file.read(min(BLOCK_BYTES, stop - offset)))
        checksum.update(footer if stop < size else b"")
        spans.append(BlockSpan(start, stop, rows, first, checksum.digest()))
        start, stop, rows = size, 0, 0
    kinds = {field.name: _kind(table, field) for field in table.schema_arrow}
    counts = dict.fromkeys(kinds, sum(span.examples for span in spans))
    names = {column: class_names_in(table.schema_arrow, column) for column in kinds}
    classes = {column: digest(own) for column, own in names.items() if own}
    return Description(footer_start, kinds, counts, classes), spans


def opened(file: Any) -> pyarrow.parquet.ParquetFile:
    return pyarrow.parquet.ParquetFile(
        file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
    )


def _byte_range(group: pyarrow.parquet.RowGroupMetaData, footer_start: int) -> tuple[int, int]:
    start, stop = footer_start, 0
    for chunk in map(group.column, range(group.num_columns)):
        own = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
        start, stop = min(start, own), max(stop, own + chunk.total_compressed_size)
    if not 0 <= start <= stop <= footer_start:
        raise ValueError("its footer names bytes that it does not hold")
    return start, stop


def _kind(table: pyarrow.parquet.ParquetFile, field: pyarrow.Field) -> str:
    """Only a column of files is decoded: by its name, or if its first value is an image."""
    is_file = types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0
    if field.type not in _BINARIES and not is_file:
        return PLAIN
    if (kind := kind_by_name(field.name)) != PLAIN:
        return kind
    if (feature := feature_of(table.schema_arrow, field.name).get("_type", "Value")) != "Value":
        return IMAGE if feature == "Image" else PLAIN
    try:
        for batch in table.iter_batches(16, columns=[field.name], use_threads=False):
            values = [v["bytes"] if is_file else v for v in batch[0].drop_null().to_pylist()]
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


def _records_of(table: pyarrow.parquet.ParquetFile, group: int, rows: int) -> list[Record]:
    found = []
    try:
        for batch in table.iter_batches(_BATCH_ROWS, row_groups=[group], use_threads=False):
            batch = _sliceable(batch)
            schema = batch.schema.serialize().to_pybytes()
            head = _HEAD.pack(len(schema)) + schema
            length = math.ceil(_RECORD_BYTES * len(batch) / max(batch.nbytes, 1))
            for start in range(0, len(batch), length):
                some = batch.slice(start, length)
                found.append(Record(head + some.serialize().to_pybytes(), len(some)))
        if (held := sum(record.examples for record in found)) != rows:
            raise ValueError(f"it declares {rows:,} rows, and holds {held:,}")
    except MemoryError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError) as error:  # all of it is in memory
        return [Record(_DAMAGED + f"its row group cannot be read ({error})".encode(), rows)]
    return found


def _sliceable(batch: pyarrow.RecordBatch) -> pyarrow.RecordBatch:
    """Without what every record would repeat: metadata, dictionaries and the buffers of views."""
    return batch.cast(pyarrow.schema(map(_plain, batch.schema))).replace_schema_metadata()


def _plain(field: pyarrow.Field) -> pyarrow.Field:
    kind = field.type
    if types.is_dictionary(kind):
        return _plain(field.with_type(kind.value_type))
    if types.is_struct(kind):
        kind = pyarrow.struct(map(_plain, kind))
    elif types.is_list(kind) or types.is_large_list(kind):
        kind = (pyarrow.list_ if types.is_list(kind) else pyarrow.large_list)(
            _plain(kind.value_field)
        )
    elif types.is_binary_view(kind) or types.is_string_view(kind):
        kind = pyarrow.large_binary() if types.is_binary_view(kind) else pyarrow.large_string()
    return field.with_type(kind)


def stored_values(record: bytes, row: int) -> dict[str, Any]:
    if record.startswith(_DAMAGED):
        raise DamagedExampleError(record[_HEAD.size :].decode())
    rows_start = _HEAD.size + _HEAD.unpack_from(record)[0]
    schema, fields = _parsed(record[_HEAD.size : rows_start])
    batch = pyarrow.ipc.read_record_batch(pyarrow.py_buffer(record)[rows_start:], schema)
    found = {}
    for (name, tensor_field), values in zip(fields, batch.columns, strict=True):
        tensor = None if tensor_field is None else tensor_of(tensor_field, values.slice(row, 1))
        try:
            found[name] = values[row].as_py() if tensor is None else tensor
        except (UnicodeDecodeError, OverflowError) as error:
            raise DamagedExampleError(f"its {name} cannot be read ({error})") from None
    return found


@functools.lru_cache(maxsize=256)
def _parsed(serialized: bytes) -> tuple[pyarrow.Schema, list[tuple[str, pyarrow.Field | None]]]:
    """The schema, and each column's name, with its field if it holds tensors."""
    schema = pyarrow.ipc.read_schema(pyarrow.py_buffer(serialized))
    return schema, [(field.name, field if is_tensor_column(field) else None) for field in schema]


def column(file: IO[bytes], field: str) -> Iterator[pyarrow.Array]:
    table = opened(file)
    if field not in table.schema_arrow.names:
        yield pyarrow.nulls(table.metadata.num_rows)
        return
    for batch in table.iter_batches(columns=[field], use_threads=False):
        yield _sliceable(batch)[field]
