"""TFRecord files of `tf.train.Example`s, as img2dataset writes them, read without TensorFlow."""

import functools
import io
import struct
from collections.abc import Iterator
from typing import Any

from unbroken.datasets.sources.captions import caption_column
from unbroken.datasets.sources.examples import Example, ImageOptions, ImageSource
from unbroken.datasets.sources.files import DataFiles, reading
from unbroken.datasets.sources.targets import LABEL_KEYS, Target, nested_target
from unbroken.errors import InputError
from unbroken.wording import listed

_IMAGES = ("jpg", "png", "webp")
_HEAD, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
_VARINT, _BYTES, _FIXED_32 = 0, 2, 5  # protobuf's wire types
_BYTES_LIST, _INT64_LIST = 1, 3  # the numbers of those members of a Feature


def is_tfrecord(name: str) -> bool:
    return name.lower().endswith((".tfrecord", ".tfrecords"))


def read(files: DataFiles, names: list[str], options: ImageOptions) -> list[ImageSource]:
    groups = files.by_split(names)
    first = next((row for name in groups[0] for row in _rows(files, name)), {})
    if not (image := next((field for field in _IMAGES if field in first), None)):
        raise InputError(
            f"Only img2dataset's TFRecord files can be read, which have a jpg, png or webp. Those "
            f"in {files.root} have {listed(first) or 'no examples'}. Store them as tars or Parquet."
        )
    target = _choose_target(files, {k: v for k, v in first.items() if k != image}, options)

    def source(name: str) -> ImageSource:
        def examples() -> Iterator[Example]:
            for number, row in enumerate(_rows(files, name)):
                value = target.inside(row.get(target.column or ""))
                with reading(where := f"{files.show(name)} record {number}"):
                    label = value.decode() if isinstance(value, bytes) else value
                yield Example(where, functools.partial(io.BytesIO, row.get(image) or b""), label)

        return ImageSource(sum(1 for _ in _records(files, name)), examples)

    return [ImageSource.chain(list(map(source, group))) for group in groups]


def _choose_target(files: DataFiles, row: dict[str, Any], options: ImageOptions) -> Target:
    wanted, rules = options.captions or options.labels, files.rules
    fields = [name for name in row if isinstance(row[name], bytes) or not options.captions]
    if wanted is True and options.captions and "txt" in row:  # `caption` repeats it
        return Target("txt")
    if wanted is True and options.labels:
        fields = [name for name in fields if name in LABEL_KEYS]
    if nested := nested_target(fields, lambda: [row], options, files.root, rules):
        return nested
    if options.captions:
        return Target(caption_column(fields, options.captions, files.root, rules, files.notes))
    if isinstance(wanted, str) and wanted not in row:
        raise InputError(f"{files.root} has no labels in {wanted!r}. It has {listed(row)}.")
    return Target(wanted if isinstance(wanted, str) else fields[0] if wanted and fields else None)


def _records(files: DataFiles, name: str) -> Iterator[bytes]:
    with reading(files.show(name)), files.open(name) as file:
        while head := file.read(_HEAD.size):
            if len(head) < _HEAD.size or _checksum(head[:8]) != _HEAD.unpack(head)[1]:
                raise ValueError("it is damaged, compressed or no TFRecord file")
            record = file.read(min(_HEAD.unpack(head)[0], files.size(name)))
            if file.read(_CHECKSUM.size) != _CHECKSUM.pack(_checksum(record)):
                raise ValueError("it is damaged or cut short")
            yield record


def _checksum(content: bytes) -> int:
    """The format stores each CRC-32C rotated and shifted."""
    try:
        import google_crc32c
    except ImportError:
        raise InputError("TFRecord files need a package: pip install google-crc32c") from None
    crc = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


def _rows(files: DataFiles, name: str) -> Iterator[dict[str, Any]]:
    """The bytes and whole numbers of each example. Floats are neither labels nor captions."""
    for record in _records(files, name):
        row = {}
        with reading(files.show(name)):
            for _, entry in _fields(dict(_fields(record)).get(1, b"")):
                members = dict(_fields(entry))
                for kind, content in _fields(members.get(2, b"")):
                    values = [value for _, value in _fields(content)]
                    if kind == _INT64_LIST:
                        values = [n - (n >> 63 << 64) for own in values for n in _numbers(own)]
                    if kind in (_BYTES_LIST, _INT64_LIST):
                        row[members[1].decode()] = values[0] if len(values) == 1 else values
        yield row


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    file = io.BytesIO(message)
    while file.tell() < len(message):
        number, wire_type = divmod(_varint(file), 8)
        if wire_type not in (_VARINT, _BYTES, _FIXED_32):
            raise ValueError("it holds no tf.train.Example")
        value = 4 if wire_type == _FIXED_32 else _varint(file)
        yield number, value if wire_type == _VARINT else file.read(value)


def _numbers(stored: int | bytes) -> Iterator[int]:
    """One number, or several that are packed together."""
    if isinstance(stored, int):
        yield stored
        return
    file = io.BytesIO(stored)
    while file.tell() < len(stored):
        yield _varint(file)


def _varint(file: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("it holds no tf.train.Example")
