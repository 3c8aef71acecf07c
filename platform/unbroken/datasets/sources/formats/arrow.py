"""Arrow's streams, as `save_to_disk` writes them, and its files. A block is whole batches."""

import base64
import functools
from collections.abc import Collection, Iterable, Iterator
from typing import IO, Any

import pyarrow
import pyarrow.ipc

from unbroken.datasets.cache.entries import Record
from unbroken.datasets.sources.formats import parquet
from unbroken.datasets.sources.formats.rows import records_of, sliceable
from unbroken.datasets.sources.formats.rows import stored_values as stored_values
from unbroken.datasets.sources.formats.shard_format import (
    BlockSpan,
    Description,
    checksum_of,
    refuse_lfs_pointer,
)

_FILE_MAGIC = b"ARROW1\0\0"  # a file is this and some padding, a stream, and a footer
_OPTIONS = pyarrow.ipc.IpcReadOptions(use_threads=False)


def _reader(file: IO[bytes]) -> pyarrow.ipc.RecordBatchStreamReader:
    """It reads a message at a time, so the file's position is where the next one starts."""
    file.seek(0)
    start = file.read(128)
    is_file = start.startswith(_FILE_MAGIC)
    file.seek(len(start) - len(start[len(_FILE_MAGIC) :].lstrip(b"\0")) if is_file else 0)
    return pyarrow.ipc.open_stream(file, options=_OPTIONS)


def schema(file: IO[bytes]) -> pyarrow.Schema:
    return _reader(file).schema


def scan(file: IO[bytes], size: int, block_bytes: int) -> tuple[Description, list[BlockSpan]]:
    refuse_lfs_pointer(file)
    reader = _reader(file)
    own, spans, rows = reader.schema, [], 0
    start = stop = file.tell()
    for batch in _sound_batches(file, reader):
        stop, rows = file.tell(), rows + len(batch)
        # A batch may need any dictionary before it.
        if rows and stop - start >= block_bytes and not reader.stats.num_dictionary_batches:
            spans.append(BlockSpan(start, stop, rows, 0))
            start, rows = stop, 0
    spans += [BlockSpan(start, stop, rows, 0)] if rows else []

    head = own.remove_metadata().serialize().to_pybytes()
    for number, span in enumerate(spans):
        (checksum := checksum_of(file, span.start, span.stop)).update(head)
        spans[number] = span._replace(checksum=checksum.digest())
    examples = sum(span.examples for span in spans)
    described = parquet.description(own, examples, functools.partial(_batches, file))
    return described._replace(footer=size, schema=base64.b64encode(head).decode()), spans


def records(span: BlockSpan, content: bytes, footer: bytes, size: int) -> Iterable[Record]:
    for batch in pyarrow.ipc.open_stream(footer + content, options=_OPTIONS):
        yield from records_of(batch)


def column(file: IO[bytes], field: str) -> Iterator[pyarrow.Array]:
    for batch in _reader(file):
        is_there = field in batch.schema.names
        yield sliceable(batch.select([field]))[0] if is_there else pyarrow.nulls(len(batch))


def rows(
    file: IO[bytes], wanted: Collection[str], beside: Collection[str]
) -> Iterator[dict[str, Any]]:
    for batch in _sound_batches(file, reader := _reader(file)):
        needed = batch.select(parquet.needed_columns(reader.schema, wanted, beside))
        for start in range(0, len(needed), parquet.FEW_ROWS):
            yield from needed.slice(start, parquet.FEW_ROWS).to_pylist()


def _sound_batches(file: IO[bytes], reader: pyarrow.ipc.RecordBatchStreamReader) -> Iterator[Any]:
    stop = file.tell()
    for batch in reader:
        batch.validate(full=True)  # Arrow trusts the offsets in it, and would crash on a wrong one
        stop = file.tell()
        yield batch
    if file.tell() == stop:
        raise ValueError("it has no end mark, and so may be cut short")


def _batches(file: IO[bytes], field: str) -> Iterator[Any]:
    return (batch.select([field]).slice(0, 16) for batch in _reader(file))
