"""Parquet, with images as encoded bytes (the Hugging Face layout) or as nested lists."""

import contextlib
import functools
import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import pyarrow
import pyarrow.parquet
from numpy.typing import NDArray
from pyarrow import types

from unbroken.datasets.sources.captions import caption_column
from unbroken.datasets.sources.examples import Example, ExampleStream
from unbroken.datasets.sources.files import DataFiles, FileOpener, reading
from unbroken.datasets.sources.formats.arrays import LABEL_WORDS
from unbroken.datasets.sources.pixels import check_values
from unbroken.datasets.sources.splits import split_in_name, words_in
from unbroken.errors import InputError
from unbroken.wording import listed

COMPANIONS = ("README.md", "dataset_infos.json", "_SUCCESS", "_metadata")
SHARD = re.compile(r"(.+)-\d{5}-of-(\d{5})(-\w+)?\.parquet")  # as Hugging Face names them

LFS_POINTER = b"version https://git-lfs"
_BATCH_ROWS = 64
_BATCH_VALUES = 2**24  # large images that are stored as lists come in smaller batches
_BUFFER_BYTES = 2**20  # without a buffer, a whole row group is read at once


def is_parquet(name: str) -> bool:
    return name.lower().endswith((".parquet", ".pq"))


def has_images(files: DataFiles, name: str) -> bool:
    with _opened(files, name) as file:
        return any(_holds_images(field.type) for field in file.schema_arrow)


def text_rows(files: DataFiles, name: str) -> Iterator[dict[str, Any]]:
    """Each row's values in the columns of text."""
    with _opened(files, name) as file:
        for batch in file.iter_batches(columns=text_columns(file.schema_arrow), use_threads=False):
            yield from batch.to_pylist()


def read(files: DataFiles, names: list[str], labels: bool | str) -> list[ExampleStream]:
    groups = _splits(files, names)
    where = files.show(groups[0][0])
    with _opened(files, groups[0][0]) as file:
        schema = file.schema_arrow
        image = _image_column(schema, where)
        label = label_column(schema, labels, image, where)
        class_names = class_names_in(schema, label)
    if labels and not label and (others := [name for name in schema.names if name != image]):
        files.notes.append(f"{where} has no column of labels. labels= can name {listed(others)}.")
    return [
        ExampleStream.chain([_stream(files, name, image, label, class_names) for name in group])
        for group in groups
    ]


def read_captioned(files: DataFiles, names: list[str], captions: bool | str) -> list[ExampleStream]:
    groups = _splits(files, names)
    where = files.show(groups[0][0])
    with _opened(files, groups[0][0]) as file:
        image = _image_column(file.schema_arrow, where)
        column = caption_column(files.notes, text_columns(file.schema_arrow), captions, where)
    shards = ([_stream(files, name, image, column, []) for name in group] for group in groups)
    return list(map(ExampleStream.chain, shards))


def _splits(files: DataFiles, names: list[str]) -> list[list[str]]:
    groups = files.by_split(names if files.splits else _without_other_splits(files, names))
    for group in groups:
        if (shard := SHARD.fullmatch(group[0])) and len(group) < int(shard[2]):
            files.notes.append(
                f"Reading only {len(group):,} of the {int(shard[2]):,} shards of "
                f"{files.show(shard[1])}."
            )
        folders = sorted({name.rpartition("/")[0] or "." for name in group})
        if len(folders) > 1 and not files.splits:
            raise InputError(
                f"{files.root} has Parquet files in several folders ({listed(folders)}), which may "
                "be versions of one set. Give one folder, or move the files together."
            )
    return groups


def _without_other_splits(files: DataFiles, names: list[str]) -> list[str]:
    """Leave out splits such as `extra` and `unlabeled`, which lie beside the training shards."""
    other = [name for name in names if SHARD.fullmatch(name) and not split_in_name(name)]
    if not other or "train" not in map(split_in_name, names):
        return names
    files.notes.append(f"These splits of {files.root} are left out: {listed(other)}.")
    return sorted(set(names) - set(other))


@contextlib.contextmanager
def _opened(files: DataFiles, name: str) -> Iterator[pyarrow.parquet.ParquetFile]:
    with reading(files.show(name)), files.open(name) as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise InputError(f"{files.show(name)} is only a Git LFS pointer. Run git lfs pull.")
        yield pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)


def is_list(kind: pyarrow.DataType) -> bool:
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def _holds_images(kind: pyarrow.DataType) -> bool:
    if types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    if isinstance(kind, pyarrow.BaseExtensionType):
        return isinstance(kind, pyarrow.FixedShapeTensorType) or _holds_images(kind.storage_type)
    is_nested = is_list(kind) and is_list(kind.value_type)
    return is_nested or kind in (pyarrow.binary(), pyarrow.large_binary(), pyarrow.binary_view())


def text_columns(schema: pyarrow.Schema) -> list[str]:
    def is_text(kind: pyarrow.DataType) -> bool:
        kind = kind.value_type if is_list(kind) or types.is_dictionary(kind) else kind
        return kind in (pyarrow.string(), pyarrow.large_string(), pyarrow.string_view())

    return [field.name for field in schema if is_text(field.type)]


def _image_column(schema: pyarrow.Schema, where: str) -> str:
    found = [field.name for field in schema if _holds_images(field.type)]
    found = [name for name in found if name.lower() in ("image", "img")] or found
    if len(found) > 1:
        raise InputError(f"{where} has images in {listed(found)}. Call the one to use 'image'.")
    if not found:
        raise InputError(
            f"{where} has no column of images, only {listed(schema.names)}. Store each image as "
            "the bytes of its file, or as a list of rows."
        )
    return found[0]


def label_column(schema: pyarrow.Schema, labels: bool | str, image: str, where: str) -> str | None:
    others = [name for name in schema.names if name != image]
    if isinstance(labels, str) and labels not in others:
        raise InputError(f"{where} has no labels in {labels!r}. It has {listed(schema.names)}.")
    if labels is not True:
        return labels or None
    found = [name for name in others if name.lower() in ("label", "labels")] or [
        name for name in others if LABEL_WORDS & set(words_in(name)) or class_names_in(schema, name)
    ]
    if len(found) > 1:
        raise InputError(f"{where} has labels in {listed(found)}. Choose, as in labels={found[0]}.")
    return found[0] if found else None


def class_names_in(schema: pyarrow.Schema, column: str | None) -> list[str]:
    return list(map(str, feature_of(schema, column).get("names", [])))


def feature_of(schema: pyarrow.Schema, column: str | None) -> dict[str, Any]:
    """What Hugging Face's `datasets` says about a column, if it wrote the file."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    feature = described.get("info", {}).get("features", {}).get(column)
    return feature if isinstance(feature, dict) else {}


def _stream(
    files: DataFiles, name: str, image: str, label: str | None, class_names: list[str]
) -> ExampleStream:
    where, columns = files.show(name), [image, label] if label else [image]
    with _opened(files, name) as file:
        size, schema = file.metadata.num_rows, file.schema_arrow
        if not set(columns) <= set(schema.names) or class_names_in(schema, label) != class_names:
            raise InputError(f"{where} has other columns or classes than the rest. Remove it.")
        values_per_row = _values_per_row(file.metadata, image)
    check_values(values_per_row, where)
    batch_rows = min(max(_BATCH_VALUES // values_per_row, 1), _BATCH_ROWS)

    def examples() -> Iterator[Example]:
        rows = itertools.count()
        with _opened(files, name) as file:
            for batch in file.iter_batches(batch_rows, columns=columns, use_threads=False):
                values = batch[label].to_pylist() if label else [None] * len(batch)
                for index, value in enumerate(values):
                    row = f"{where} row {next(rows)}"
                    with reading(row):
                        pixels = _image(batch[image].slice(index, 1))
                    yield Example(row, pixels, value)
            if (count := next(rows)) != size:
                raise ValueError(f"it declares {size:,} rows, and holds {count:,}")

    return ExampleStream(size, examples, class_names)


def _values_per_row(metadata: pyarrow.parquet.FileMetaData, column: str) -> int:
    """On average, and at least 1. Compression has no bound, so counts only check one another."""
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    if metadata.num_rows != (rows := sum(group.num_rows for group in groups)):
        raise ValueError(f"it declares {metadata.num_rows:,} rows, and holds {rows:,}")
    leaves = [metadata.schema.column(index).path for index in range(metadata.num_columns)]
    own = [index for index, path in enumerate(leaves) if f"{path}.".startswith(f"{column}.")]
    values = sum(group.column(index).num_values for group in groups for index in own)
    if values < rows:
        raise ValueError(f"it declares {rows:,} rows, and holds at most {values:,}")
    return max(values // max(rows, 1), 1)


def _image(cell: pyarrow.Array) -> NDArray[Any] | FileOpener:
    if cell.null_count:
        raise ValueError("it has no image")
    if isinstance(cell.type, pyarrow.FixedShapeTensorType):
        return cell.to_numpy_ndarray()[0]
    cell = getattr(cell, "storage", cell)
    if not is_list(cell.type):
        value = cell[0].as_py()
        if (data := value["bytes"] if isinstance(value, dict) else value) is None:
            raise ValueError("it has only the path of an image, and not its bytes")
        return functools.partial(io.BytesIO, data)
    shape = []
    while is_list(cell.type):
        lengths = cell.value_lengths().unique().to_pylist()
        cell = cell.flatten()
        if len(lengths) != 1 or cell.null_count:
            raise ValueError("its image has gaps, or rows of unequal length")
        shape += lengths
    return cell.to_numpy(zero_copy_only=False).reshape(shape)
