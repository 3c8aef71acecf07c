"""The rows of Parquet and Arrow shards in the cache.

A record is one marshalled row, which is quickest to read. Where a column holds what marshal cannot,
such as dates, or tensors of several dimensions, it is a small Arrow batch.
"""

import functools
import itertools
import marshal
import math
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow
import pyarrow.ipc
import torch
from pyarrow import types

from unbroken.datasets.cache.entries import Record
from unbroken.datasets.sources.formats.tensors import BFLOAT16, is_list, is_tensor_column, tensor_of
from unbroken.errors import DamagedExampleError

_RECORD_BYTES = 2**14  # reading a row reads and checks its whole record
# The first byte of a record, where it is no marshalled dict.
_BATCH, _DAMAGED = b"B", b"D"  # that one holds only why its rows cannot be read
_HEAD = struct.Struct("<c7xQ")  # of a batch, with the size of the schema that comes before its rows
_UTF8 = "utf-8"


def records_of(batch: pyarrow.RecordBatch) -> list[Record]:
    batch = sliceable(batch)
    try:
        names, columns = batch.schema.names, map(_cells, batch.schema, batch.columns)
        rows = map(dict, map(functools.partial(zip, names), zip(*columns, strict=True)))
        return [Record(marshal.dumps(row)) for row in rows]
    except (ValueError, OverflowError):
        return list(_in_batches(batch))


def _cells(field: pyarrow.Field, column: pyarrow.Array) -> list[Any]:
    """A text or a tensor becomes a tuple of its encoding and its bytes."""
    if is_tensor_column(field):
        is_flat = is_list(column.type) and types.is_primitive(column.type.value_type)
        if not is_flat or field.metadata == BFLOAT16 or column.null_count:
            raise ValueError
        numbers = column.flatten().to_numpy()  # a ValueError if they have gaps
        ends = np.append(0, column.value_lengths().to_numpy().cumsum()).tolist()
        return [(numbers.dtype.str, numbers[a:b].data) for a, b in itertools.pairwise(ends)]
    if types.is_string(column.type) or types.is_large_string(column.type):
        texts = column.cast(pyarrow.large_binary()).to_numpy(zero_copy_only=False).tolist()
        return [None if text is None else (_UTF8, text) for text in texts]
    return column.to_pylist()


def _unmarshalled(record: bytes) -> dict[str, Any]:
    row = marshal.loads(record)  # written just above, and checked against its checksum
    for name, value in row.items():
        if type(value) is not tuple:
            continue
        encoding, content = value
        if encoding != _UTF8:
            row[name] = torch.from_numpy(np.frombuffer(content, encoding).copy())
            continue
        try:
            row[name] = content.decode()
        except UnicodeDecodeError as error:
            raise DamagedExampleError(f"its {name} cannot be read ({error})") from None
    return row


def _in_batches(batch: pyarrow.RecordBatch) -> Iterator[Record]:
    schema = batch.schema.serialize().to_pybytes()
    head = _HEAD.pack(_BATCH, len(schema)) + schema
    length = max(math.ceil(_RECORD_BYTES * len(batch) / max(batch.nbytes, 1)), 1)
    for start in range(0, len(batch), length):
        some = batch.slice(start, length)
        yield Record(head + some.serialize().to_pybytes(), len(some))


def damaged_record(reason: str, rows: int) -> Record:
    return Record(_DAMAGED + reason.encode(), rows)


def sliceable(batch: pyarrow.RecordBatch) -> pyarrow.RecordBatch:
    """Without what every record would repeat: metadata, dictionaries and the buffers of views."""
    schema = pyarrow.schema(map(_plain, batch.schema))
    return (batch if schema == batch.schema else batch.cast(schema)).replace_schema_metadata()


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
    if not record.startswith((_BATCH, _DAMAGED)):
        return _unmarshalled(record)
    if record.startswith(_DAMAGED):
        raise DamagedExampleError(record[1:].decode())
    rows_start = _HEAD.size + _HEAD.unpack_from(record)[1]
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
