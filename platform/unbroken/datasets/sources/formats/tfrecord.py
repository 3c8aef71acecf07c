"""TFRecord files of `tf.train.Example`s, as img2dataset writes them, read without TensorFlow."""

import functools
import io
import struct
from collections.abc import Iterator
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from unbroken.datasets.sources.captions import caption_column
from unbroken.datasets.sources.examples import Example, ImageOptions, ImageSource
from unbroken.datasets.sources.files import DataFiles, reading
from unbroken.datasets.sources.targets import LABEL_KEYS, Target, nested_target
from unbroken.errors import InputError
from unbroken.wording import listed

_IMAGES = ("jpg", "png", "webp")
_HEAD, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
_Field = descriptor_pb2.FieldDescriptorProto
_MESSAGES: dict[str, list[tuple[str, int, Any]]] = {  # each member's name, number and type
    "Bytes": [("value", 1, _Field.TYPE_BYTES)],
    "Ints": [("value", 1, _Field.TYPE_INT64)],
    "Feature": [("bytes", 1, "Bytes"), ("ints", 3, "Ints")],  # floats are no labels or captions
    "Entry": [("key", 1, _Field.TYPE_STRING), ("value", 2, "Feature")],
    "Features": [("entries", 1, "Entry")],
    "Example": [("features", 1, "Features")],
}
_LISTS = ("Bytes", "Ints", "Features")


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
    for record in _records(files, name):
        with reading(files.show(name)):
            entries = _example_class().FromString(record).features.entries
        lists = {own.key: [*own.value.bytes.value, *own.value.ints.value] for own in entries}
        yield {key: own[0] if len(own) == 1 else own for key, own in lists.items() if own}


@functools.cache
def _example_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, members in _MESSAGES.items():
        label = _Field.LABEL_REPEATED if name in _LISTS else _Field.LABEL_OPTIONAL
        add = file.message_type.add(name=name).field.add
        for member, number, kind in members:
            typed = {"type_name": f".{kind}"} if isinstance(kind, str) else {"type": kind}
            add(name=member, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
