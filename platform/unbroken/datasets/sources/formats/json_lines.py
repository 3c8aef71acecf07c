"""JSON Lines: an example is a line, and a block is a run of lines or a whole compressed file."""

import codecs
import io
import itertools
import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import IO, Any

import pyarrow
import pydantic_core
import xxhash

from unbroken.datasets.cache.entries import Record
from unbroken.datasets.sources.column_types import ColumnType, columns_of, merged, type_of_json
from unbroken.datasets.sources.compression import decompressed
from unbroken.datasets.sources.fields import PLAIN
from unbroken.datasets.sources.formats.shard_format import (
    BlockSpan,
    Description,
    checksum_of,
    refuse_lfs_pointer,
)

Row = dict[str, Any]

_BLANK = b" \t\r\n" + codecs.BOM_UTF8  # joined files have a byte order mark midway


def scan(file: IO[bytes], size: int, block_bytes: int) -> tuple[Description, list[BlockSpan]]:
    refuse_lfs_pointer(file)
    counts: Counter[str] = Counter()
    types: dict[str, ColumnType] = {}
    spans, start = [], 0
    with decompressed(file) as text:
        can_cut = text is file and not _is_array(text)
        for lines, rows in _runs(text, block_bytes):
            for name, values in columns_of(rows).items():
                counts[name] += len(values)
                types[name] = merged(types.get(name), type_of_json(values))
            checksum = xxhash.xxh3_128_digest(content := b"".join(lines))
            if rows:
                spans.append(BlockSpan(start, start + len(content), len(rows), 0, checksum))
            start += len(content)
        if spans and not can_cut:
            examples = sum(span.examples for span in spans)
            spans = [BlockSpan(0, size, examples, 0, checksum_of(file, 0, size).digest())]
    return Description(size, dict.fromkeys(types, PLAIN), dict(counts), {}, types=types), spans


def records(span: BlockSpan, content: bytes, footer: bytes, size: int) -> Iterable[Record]:
    with decompressed(io.BufferedReader(io.BytesIO(content))) as text:
        yield from (Record(own) for line in _lines(text) if (own := line.strip(_BLANK)))


def stored_values(record: bytes, place: int) -> Row:
    try:
        return pydantic_core.from_json(record, cache_strings="keys")  # three times as fast
    except ValueError:  # it refuses half of a surrogate pair, which crawled text may hold
        return json.loads(record.decode())


def column(file: IO[bytes], field: str) -> Iterator[pyarrow.Array]:
    with decompressed(file) as text:
        for _, rows in _runs(text, 2**23):
            yield pyarrow.array([row.get(field) for row in rows])


def rows(file: IO[bytes], wanted: Collection[str], beside: Collection[str]) -> Iterator[Row]:
    with decompressed(file) as text:
        for _, some in _runs(text, 2**16):
            yield from some


def _is_array(text: Any) -> bool:
    return text.peek(1).lstrip(_BLANK).startswith(b"[")


def _lines(text: IO[bytes]) -> Iterator[bytes]:
    """A file may also be one array of examples, as many sets for fine-tuning are."""
    if not _is_array(text):
        return iter(text)
    try:
        return (json.dumps(row).encode() for row in json.load(text))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is neither one array nor an object on each line ({error})") from None


def _runs(text: IO[bytes], least_bytes: int) -> Iterator[tuple[list[bytes], list[Row]]]:
    """Runs of lines, each with the examples on them. Stored runs depend on these cuts."""
    lines, rows, size = [], [], 0
    for number, line in zip(itertools.count(1), _lines(text)):
        lines.append(line)
        if record := line.strip(_BLANK):
            rows.append(_row(record, number))
        if (size := size + len(line)) >= least_bytes:
            yield lines, rows
            lines, rows, size = [], [], 0
    yield lines, rows


def _row(record: bytes, number: int) -> Row:
    try:
        row = stored_values(record, 0)
    except json.JSONDecodeError as error:
        problem = f"is not whole JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    except UnicodeDecodeError:
        problem = "is not UTF-8"
    except RecursionError:
        problem = "is nested too deeply"
    else:
        if isinstance(row, dict):
            return row
        problem = "holds no object"
    raise ValueError(f'line {number:,} {problem}. Each should be like {{"text": "..."}}')
