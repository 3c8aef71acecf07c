"""Reading Parquet: an example is a row, and a block is one or more whole row groups."""

import functools
import json
import math
import mmap
import struct
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow
import pyarrow.ipc
import xxhash
from pyarrow import types
from pyarrow.parquet import FileMetaData, ParquetFile, RowGroupMetaData

from unbroken.datasets.cache.entries import Record
from unbroken.datasets.order.arrangement import digest
from unbroken.datasets.sources.fields import IMAGE, PLAIN, kind_by_name
from unbroken.datasets.sources.formats.shard_format import BlockSpan, Description
from unbroken.datasets.sources.formats.tensors import is_list, is_tensor_column, tensor_of
from unbroken.datasets.sources.pixels import looks_like_an_image
from unbroken.datasets.sources.splits import words_in
from unbroken.errors import DamagedExampleError

_FOOTERS_IN_A_BLOCK = 16  # at least. The footer is fetched with each block, and must not dominate.
_RECORD_BYTES = 2**14  # reading a row reads and checks its whole record
_BATCH_ROWS, _COLUMN_ROWS = 1024, 2**16
_BUFFER_BYTES = 2**20  # without a buffer, a whole row group is read at once
_HASHED_BYTES = 2**22  # at a time
_LFS_POINTER = b"version https://git-lfs"
_HEAD = struct.Struct("<Q")  # the size of the schema, which a record has before its rows
_DAMAGED = _HEAD.pack(0)  # starts a record that holds only why its rows cannot be read
_IMAGE_WORDS = frozenset(("image", "images", "img"))
_BINARIES = (pyarrow.binary(), pyarrow.large_binary(), pyarrow.binary_view())


def opened(file: Any) -> ParquetFile:
    try:
        return ParquetFile(
            file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
    except pyarrow.ArrowInvalid:
        file.seek(0)
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError("it is only a Git LFS pointer. Run git lfs pull") from None
        raise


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


def _feature_of(schema: pyarrow.Schema, column: str | None) -> dict[str, Any]:
    """What Hugging Face's `datasets` says about a column, if it wrote the file."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    feature = described.get("info", {}).get("features", {}).get(column)
    return feature if isinstance(feature, dict) else {}


def scan(file: IO[bytes], size: int, block_bytes: int) -> tuple[Description, list[BlockSpan]]:
    table = opened(file)
    file.seek(footer_start := size - _footer_bytes(table.metadata))
    footer = file.read()
    spans = []
    for span in blocks_of(table.metadata, size, block_bytes):
        checksum = xxhash.xxh3_128()
        file.seek(span.start)
        for offset in range(span.start, span.stop, _HASHED_BYTES):
            checksum.update(file.read(min(_HASHED_BYTES, span.stop - offset)))
        checksum.update(footer if span.stop < size else b"")
        spans.append(span._replace(checksum=checksum.digest()))
    kinds = kinds_of(table)
    counts = dict.fromkeys(kinds, sum(span.examples for span in spans))
    names = {column: class_names_in(table.schema_arrow, column) for column in kinds}
    classes = {column: digest(own) for column, own in names.items() if own}
    return Description(footer_start, kinds, counts, classes), spans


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
    return {field.name: _kind(table, field) for field in table.schema_arrow}


def _kind(table: ParquetFile, field: pyarrow.Field) -> str:
    """Only a column of files is decoded: by its name, or if its first value is an image."""
    if not holds_files(field.type):
        return PLAIN
    if (kind := kind_by_name(field.name)) != PLAIN:
        return kind
    if (feature := _feature_of(table.schema_arrow, field.name).get("_type", "Value")) != "Value":
        return IMAGE if feature == "Image" else PLAIN
    try:
        for batch in batches(table, 16, [field.name]):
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
    found = []
    try:
        for batch in batches(table, groups=[group]):
            batch = _sliceable(batch)
            schema = batch.schema.serialize().to_pybytes()
            head = _HEAD.pack(len(schema)) + schema
            length = math.ceil(_RECORD_BYTES * len(batch) / max(batch.nbytes, 1))
            for start in range(0, len(batch), length):
                some = batch.slice(start, length)
                found.append(Record(head + some.serialize().to_pybytes(), len(some)))
        if (held := sum(record.rows for record in found)) != rows:
            raise ValueError(f"it declares {rows:,} rows, and holds {held:,}")
    except MemoryError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError) as error:  # no storage is involved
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


def stored_values(record: bytes, place: int) -> dict[str, Any]:
    if record.startswith(_DAMAGED):
        raise DamagedExampleError(record[_HEAD.size :].decode())
    rows_start = _HEAD.size + _HEAD.unpack_from(record)[0]
    schema, fields = _parsed(record[_HEAD.size : rows_start])
    batch = pyarrow.ipc.read_record_batch(pyarrow.py_buffer(record)[rows_start:], schema)
    found = {}
    for (name, tensor_field), values in zip(fields, batch.columns, strict=True):
        tensor = None if tensor_field is None else tensor_of(tensor_field, values.slice(place, 1))
        try:
            found[name] = values[place].as_py() if tensor is None else tensor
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
    for batch in batches(table, _COLUMN_ROWS, [field]):
        yield _sliceable(batch)[field]
