"""The rows of Parquet and Arrow shards in the cache: a record is a small Arrow batch."""

import functools
import math
import struct
from collections.abc import Iterator
from typing import Any

import pyarrow
import pyarrow.ipc
from pyarrow import types

from unbroken.datasets.cache.entries import Record
from unbroken.datasets.sources.formats.tensors import is_tensor_column, tensor_of
from unbroken.errors import DamagedExampleError

_RECORD_BYTES = 2**14  # reading a row reads and checks its whole record
_HEAD = struct.Struct("<Q")  # the size of the schema, which a record has before its rows
_DAMAGED = _HEAD.pack(0)  # starts a record that holds only why its rows cannot be read


def records_of(batch: pyarrow.RecordBatch) -> Iterator[Record]:
    batch = sliceable(batch)
    schema = batch.schema.serialize().to_pybytes()
    head = _HEAD.pack(len(schema)) + schema
    length = max(math.ceil(_RECORD_BYTES * len(batch) / max(batch.nbytes, 1)), 1)
    for start in range(0, len(batch), length):
        some = batch.slice(start, length)
        yield Record(head + some.serialize().to_pybytes(), len(some))


def damaged_record(reason: str, rows: int) -> Record:
    return Record(_DAMAGED + reason.encode(), rows)


def sliceable(batch: pyarrow.RecordBatch) -> pyarrow.RecordBatch:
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
