"""Images in Parquet: which columns hold them and their labels or captions, and all rows in turn."""

import contextlib
import functools
import io
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow
from numpy.typing import NDArray
from pyarrow.parquet import FileMetaData, ParquetFile

from unbroken.datasets.rules import Rules
from unbroken.datasets.sources.captions import caption_column
from unbroken.datasets.sources.examples import Example, ImageOptions, ImageSource
from unbroken.datasets.sources.fields import IMAGE, TEXT, Decoder, file_content
from unbroken.datasets.sources.files import DataFiles, FileOpener, reading
from unbroken.datasets.sources.formats import img2dataset, parquet
from unbroken.datasets.sources.formats.shard_format import block_bytes_for
from unbroken.datasets.sources.formats.tensors import array_of, is_list
from unbroken.datasets.sources.hold_out import ShardLayout
from unbroken.datasets.sources.labels import LABEL_WORDS
from unbroken.datasets.sources.pixels import check_values
from unbroken.datasets.sources.split_names import refuse_mixed_rows, words_in
from unbroken.datasets.sources.targets import Sample, Target, nested_target
from unbroken.errors import DamagedExampleError, InputError
from unbroken.wording import listed

COMPANIONS = ("README.md", "dataset_infos.json", "_SUCCESS", "_metadata")
IMAGE_NAMES = ("image", "img")

_BATCH_ROWS = 64
_BATCH_VALUES = 2**24  # large images that are stored as lists come in smaller batches


def choose_target(
    schema: pyarrow.Schema,
    kinds: Mapping[str, str],
    image: str,
    sample: Sample,
    options: ImageOptions,
    where: str,
    rules: Rules,
    notes: list[str],
) -> Target:
    texts = parquet.text_columns(schema) + [name for name in kinds if kinds[name] == TEXT]
    fields = others = [name for name in schema.names if name != image]
    if options.captions or options.labels is True:
        fields = texts if options.captions else _label_columns(schema, others, True, where)
    if others and (nested := nested_target(fields, sample, options, where, rules)):
        return nested
    if options.captions:
        return Target(caption_column(texts, options.captions, where, rules, notes))
    if not options.labels or not (found := _label_columns(schema, others, options.labels, where)):
        if options.labels and others:
            notes.append(f"{where} has no column of labels. labels= can name {listed(others)}.")
        return Target(None)
    if len(found) > 1:
        raise InputError(f"{where} has labels in {listed(found)}. Choose, as in labels={found[0]}.")
    return Target(found[0], parquet.class_names_in(schema, found[0]))


def _label_columns(
    schema: pyarrow.Schema, names: list[str], labels: bool | str, where: str
) -> list[str]:
    if isinstance(labels, str):
        if labels not in names:
            raise InputError(f"{where} has no labels in {labels!r}. It has {listed(schema.names)}.")
        return [labels]
    return [name for name in names if name.lower() in ("label", "labels")] or [
        name
        for name in names
        if LABEL_WORDS.intersection(words_in(name)) or parquet.class_names_in(schema, name)
    ]


@contextlib.contextmanager
def opened(files: DataFiles, name: str) -> Iterator[ParquetFile]:
    with reading(files.show(name)), files.open(name) as file:
        yield parquet.opened(file)


def has_images(files: DataFiles, name: str) -> bool:
    with opened(files, name) as table:
        return any(_may_hold_images(field.type) for field in table.schema_arrow)


def read(files: DataFiles, names: list[str], options: ImageOptions) -> list[ImageSource]:
    files.splitter.check_formats(names, files.names)
    groups = files.by_split(names)
    for group in groups:
        files.splitter.check_folders(group)
    where = files.show(groups[0][0])
    with opened(files, groups[0][0]) as table:
        schema, kinds = table.schema_arrow, parquet.kinds_of(table)
    image = _image_column(schema, kinds, where)
    if files.rules.refuses_doubt and not files.splits and "split" in parquet.text_columns(schema):
        values = (_column(files, name, "split").to_pylist() for name in groups[0])
        refuse_mixed_rows(files.root, itertools.chain.from_iterable(values))
    if options.captions is True and parquet.text_columns(schema) and not files.rules.refuses_doubt:
        kinds = {}  # stored runs chose among those, whatever .txt files another column holds

    def sample() -> list[dict[str, Any]]:
        others = [name for name in schema.names if name != image]
        with opened(files, groups[0][0]) as table:
            first = itertools.islice(parquet.batches(table, _BATCH_ROWS, others), 1)
            return [row for batch in first for row in batch.to_pylist()]

    target = choose_target(schema, kinds, image, sample, options, where, files.rules, files.notes)
    is_download = img2dataset.has_failed_rows(schema.names, image, files.rules)
    absent = "" if is_download and options.captions else None  # as in the download's other forms
    decoder = Decoder(kinds if options.captions else {})  # a caption may be a .txt file's bytes

    def source(group: list[str]) -> ImageSource:
        stored_bytes = sum(map(files.size, group))
        block_bytes = block_bytes_for(stored_bytes)
        found = [_read_file(files, n, image, target, decoder, absent, block_bytes) for n in group]
        counts = np.array([count for _, own in found for count in own], np.int64)
        whole = ImageSource.chain([examples for examples, _ in found])
        return whole._replace(shards=ShardLayout(stored_bytes, counts))

    return list(map(source, groups))


def _column(files: DataFiles, name: str, column: str) -> pyarrow.ChunkedArray:
    with opened(files, name) as table:
        is_there = column in table.schema_arrow.names
        nulls = pyarrow.chunked_array([pyarrow.nulls(0 if is_there else table.metadata.num_rows)])
        return table.read([column], use_threads=False)[column] if is_there else nulls


def _may_hold_images(kind: pyarrow.DataType) -> bool:
    if isinstance(kind, pyarrow.BaseExtensionType):
        return isinstance(kind, pyarrow.FixedShapeTensorType) or _may_hold_images(kind.storage_type)
    return parquet.holds_files(kind) or (is_list(kind) and is_list(kind.value_type))


def _image_column(schema: pyarrow.Schema, kinds: Mapping[str, str], where: str) -> str:
    found = [field.name for field in schema if _may_hold_images(field.type)]
    found = [name for name in found if name.lower() in IMAGE_NAMES] or found
    found = [name for name in found if kinds[name] == IMAGE] or found
    if len(found) > 1:
        raise InputError(f"{where} has images in {listed(found)}. Call the one to use 'image'.")
    if not found:
        raise InputError(
            f"{where} has no column of images, only {listed(schema.names)}. Store each image as "
            "the bytes of its file, or as a list of rows."
        )
    return found[0]


def _read_file(
    files: DataFiles,
    name: str,
    image: str,
    target: Target,
    decoder: Decoder,
    absent: str | None,
    block_bytes: int,
) -> tuple[ImageSource, list[int]]:
    """Its examples, and how many of them each of its blocks has."""
    where, label = files.show(name), target.column
    columns = [image, label] if label else [image]
    with opened(files, name) as table:
        metadata, schema = table.metadata, table.schema_arrow
        has_classes = parquet.class_names_in(schema, label) == list(target.class_names)
        if not (set(columns) <= set(schema.names) and has_classes):
            raise InputError(f"{where} has other columns or classes than the rest. Remove it.")
        size, values_per_row = metadata.num_rows, _values_per_row(metadata, image)
        blocks = parquet.blocks_of(metadata, files.size(name), block_bytes)
    check_values(values_per_row, where)
    counts, kept = [span.examples for span in blocks], None
    if img2dataset.has_failed_rows(schema.names, image, files.rules):
        kept = img2dataset.fetched(_column(files, name, img2dataset.STATUS))
        counts = np.diff(np.append(0, kept.cumsum())[np.cumsum([0, *counts])]).tolist()
    batch_rows = min(max(_BATCH_VALUES // values_per_row, 1), _BATCH_ROWS)

    def examples() -> Iterator[Example]:
        rows = itertools.count()
        with opened(files, name) as table:
            for batch in parquet.batches(table, batch_rows, columns):
                values = batch[label].to_pylist() if label else [None] * len(batch)
                for pixels, value in zip(_images(batch[image]), values, strict=True):
                    row = f"{where} row {(number := next(rows))}"
                    if kept is not None and not kept[number]:
                        continue
                    try:
                        own = target.inside(decoder(label or "", value))
                        yield Example(row, _checked(pixels), absent if own is None else own)
                    except DamagedExampleError as error:
                        raise InputError(
                            f"Cannot read {row}: {error.reason}. Mend or remove it."
                        ) from None
            if (count := next(rows)) != size:
                raise ValueError(f"it declares {size:,} rows, and holds {count:,}")

    return ImageSource(sum(counts), examples, target.class_names), counts


def _values_per_row(metadata: FileMetaData, column: str) -> int:
    """On average, and at least 1.

    Compression has no bound, so the counts that a file declares can only be checked by each other.
    """
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    if metadata.num_rows != (rows := sum(group.num_rows for group in groups)):
        raise ValueError(f"it declares {metadata.num_rows:,} rows, and holds {rows:,}")
    leaves = [metadata.schema.column(index).path for index in range(metadata.num_columns)]
    own = [index for index, path in enumerate(leaves) if f"{path}.".startswith(f"{column}.")]
    values = sum(group.column(index).num_values for group in groups for index in own)
    if values < rows:
        raise ValueError(f"it declares {rows:,} rows, and holds at most {values:,}")
    return max(values // max(rows, 1), 1)


def _images(column: pyarrow.Array) -> Iterator[Any]:
    """Each row's file or pixels. A row that is null or no array is left as a Python value."""
    holds_files = parquet.holds_files(getattr(column.type, "storage_type", column.type))
    for row in range(len(column)):
        pixels = None if holds_files else array_of(column.slice(row, 1))
        yield column[row].as_py() if pixels is None else pixels


def _checked(image: Any) -> NDArray[Any] | FileOpener:
    if isinstance(image, np.ndarray):
        return image
    if image is None:
        raise DamagedExampleError("it has no image")
    if isinstance(image, list):
        raise DamagedExampleError("its image has gaps, or rows of unequal length")
    return functools.partial(io.BytesIO, file_content("image", image))
