"""WebDataset's tars: an example is a run of files whose names agree up to their first dot.

The headers are read here, and not by `tarfile`, which takes ten times as long for each.
"""

import gzip
import io
import marshal
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

import pyarrow
import xxhash

from unbroken.datasets.cache.entries import Record
from unbroken.datasets.sources.fields import KEY, kind_by_name
from unbroken.datasets.sources.files import is_gzip
from unbroken.datasets.sources.formats.shard_format import BlockSpan, Description, checksum_of

_UNIT = 512  # a header's size, and what a file's content is padded to
_END = bytes(_UNIT)
_FILES, _LINKS, _SPARSE = b"0\x007", b"12", ord("S")
_LONG_NAME, _PAX = ord("L"), ord("x")
_READ_BYTES = 2**24  # at a time, since a header may declare more than there is


class _Member(NamedTuple):
    name: str
    content: bytes
    stored: list[bytes]  # the tar's bytes from the end of the previous member to the end of this


class _Example(NamedTuple):
    key: str
    files: dict[str, bytes]  # by extension
    stored: list[bytes]


def scan(file: IO[bytes], size: int, block_bytes: int) -> tuple[Description, list[BlockSpan]]:
    is_packed = is_gzip(file)
    spans: list[BlockSpan] = []
    counts: Counter[str] = Counter()
    seen: dict[str, tuple[str, ...]] = {}
    start, stop, examples, checksum, largest_cls = 0, 0, 0, xxhash.xxh3_128(), -1
    for key, files, stored in _examples(_unpacked(file), is_whole=True):
        if key in seen and files.keys().isdisjoint(seen[key]):
            raise ValueError(
                f"the files of {key} do not follow one another. Pack it with tar --sort=name"
            )
        seen[key] = tuple(files)
        counts.update(files.keys())
        if (label := files.get("cls", b"").strip()).isdigit() and len(label) < 10:
            largest_cls = max(largest_cls, int(label))
        checksum.update(content := b"".join(stored))
        stop, examples = stop + len(content), examples + 1
        if stop - start >= block_bytes and not is_packed:
            spans.append(BlockSpan(start, stop, examples, 0, checksum.digest()))
            start, examples, checksum = stop, 0, xxhash.xxh3_128()
    if examples and is_packed:  # gzip cannot be entered midway, so the shard is one block
        start, stop, checksum = 0, size, checksum_of(file, 0, size)
    if examples:
        spans.append(BlockSpan(start, stop, examples, 0, checksum.digest()))
    kinds = {field: kind_by_name(field) for field in counts}
    return Description(size, kinds, dict(counts), {}, largest_cls), spans


def records(span: BlockSpan, content: bytes, footer: bytes, size: int) -> Iterable[Record]:
    for key, files, _ in _examples(_unpacked(io.BytesIO(content)), is_whole=False):
        yield Record(marshal.dumps({KEY: key, **files}))


def stored_values(record: bytes, place: int) -> dict[str, Any]:
    return marshal.loads(record)  # written just above, and checked against its checksum


def column(file: IO[bytes], field: str) -> Iterator[pyarrow.Array]:
    examples = _examples(_unpacked(file), is_whole=True)
    if field == KEY:
        yield pyarrow.array([example.key for example in examples], pyarrow.large_string())
    else:
        yield pyarrow.array([e.files.get(field) for e in examples], pyarrow.large_binary())


def _unpacked(file: IO[bytes]) -> Any:
    return gzip.GzipFile(fileobj=file) if is_gzip(file) else file


def _examples(file: IO[bytes], is_whole: bool) -> Iterator[_Example]:
    current = _Example("", {}, [])
    try:
        for name, content, stored in _files(file, is_whole):
            dot = name.find(".", name.rfind("/") + 1)
            key, field = name[:dot], name[dot + 1 :].lower()
            if key != current.key or field in current.files:
                if current.files:
                    yield current
                current = _Example(key, {}, [])
            current.files[field] = content
            current.stored.extend(stored)
    except (ValueError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{error}, after {current.key}" if current.key else error) from None
    if current.files:
        yield current


def _files(file: IO[bytes], is_whole: bool) -> Iterator[_Member]:
    """Leaves out folders, hidden files and those with no extension. A block has no end mark."""
    stored: list[bytes] = []
    extended: dict[bytes, bytes] = {}  # what earlier headers said about the next file
    while (header := file.read(_UNIT)) != _END:
        if not header and not is_whole:
            return
        if len(header) < _UNIT:
            raise ValueError("it is cut short, or is no tar")
        if is_whole:  # a block has been compared with its own checksum already
            _check(header)
        kind = header[156]
        size = int(extended[b"size"]) if b"size" in extended else _number(header[124:136])
        padded = _read(file, size + -size % _UNIT)
        stored += header, padded
        if kind == _LONG_NAME:
            extended[b"path"] = padded[:size].rstrip(b"\0")
        elif kind == _PAX:
            extended |= _pax_values(padded[:size])
        else:
            name = (extended.get(b"path") or _name(header)).decode(errors="backslashreplace")
            base = name[name.rfind("/") + 1 :]
            if base.find(".") > 0 and not name.startswith("__MACOSX/"):
                if kind in _LINKS or kind == _SPARSE or b"GNU.sparse.major" in extended:
                    raise ValueError(
                        f"{name} is a link or a sparse file. "
                        "Pack it with tar --dereference --hard-dereference"
                    )
                if kind in _FILES:
                    yield _Member(name.removeprefix("./"), padded[:size], stored)
                    stored = []
            extended = {}
    while rest := file.read(_READ_BYTES):
        if rest.strip(b"\0"):
            raise ValueError("it goes on past an end mark, as damaged or joined tars do")


def _read(file: IO[bytes], count: int) -> bytes:
    parts = []
    while count > 0 and (part := file.read(min(count, _READ_BYTES))):
        parts.append(part)
        count -= len(part)
    if count:
        raise ValueError("it is cut short")
    return b"".join(parts)


def _check(header: bytes) -> None:
    """The checksum is the sum of the header's bytes, with spaces in its own place."""
    try:
        is_sound = _number(header[148:156]) == sum(header) - sum(header[148:156]) + 8 * ord(" ")
    except ValueError:
        is_sound = False
    if not is_sound:
        raise ValueError("it has a damaged header, or is no tar")


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's form for 8 GB and more
        return int.from_bytes(field[1:])
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _pax_values(content: bytes) -> dict[bytes, bytes]:
    """Each line is "LENGTH KEY=VALUE", where the length counts the whole line."""
    values, start = {}, 0
    while start < len(content):
        space = content.index(b" ", start)
        stop = start + int(content[start:space])
        if stop <= space:
            raise ValueError("it has a damaged header")
        key, _, value = content[space + 1 : stop - 1].partition(b"=")
        values[key], start = value, stop
    return values
