"""Files of one array each: NumPy's .npy (an .npz is a zip of them), and MNIST's IDX."""

import contextlib
import gzip
import io
import itertools
import math
import re
import shutil
import struct
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from unbroken.datasets.sources import former_splits
from unbroken.datasets.sources.examples import Example, ImageOptions, ImageSource
from unbroken.datasets.sources.fields import npy_header
from unbroken.datasets.sources.files import DataFiles, is_gzip, reading
from unbroken.datasets.sources.labels import LABEL_WORDS
from unbroken.datasets.sources.pixels import MAX_PIXELS, TooLargeError, check_values
from unbroken.datasets.sources.split_names import split_in_name, without_split, words_in
from unbroken.errors import InputError
from unbroken.settings import limits
from unbroken.wording import listed, shortened

IDX_NAME = re.compile(r".*([-._]idx\d?([-._]\w*byte)?|-ubyte)(\.gz)?", re.IGNORECASE)
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NPY_HEADER_BYTES = 2**14  # NumPy refuses a header of more than 10,000


class StoredArray(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    room: int  # the most bytes that the file can hold after its header
    rows: Callable[[], Iterator[NDArray[Any]]]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


def _check_header(array: StoredArray, where: str) -> None:
    """Refuse a header that declares more than the file can hold, before anything is allocated."""
    if array.dtype.hasobject:
        raise InputError(
            f"{where} holds pickled objects, which could run code. "
            "Save it as numbers, or as text with .astype(str)."
        )
    with reading(where):
        if min(array.shape) < 0 or (array.shape[0] and not array.row_bytes):
            raise ValueError(f"its header declares the shape {shortened(array.shape)}")
        if array.shape[0] * array.row_bytes > array.room:
            held, declared = array.room // array.row_bytes, shortened(f"{array.shape[0]:,}")
            raise EOFError(f"it ends after {held:,} of {declared} declared rows, or sooner")


def _read_rows(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Iterator[Any]:
    length = math.prod(shape[1:]) * dtype.itemsize
    for row in range(shape[0]):
        if len(data := file.read(length)) < length:
            raise EOFError(f"it ends after {row:,} of {shape[0]:,} rows")
        yield np.frombuffer(data, dtype).reshape(shape[1:])
    if file.read(1):  # reading to the end also makes gzip and zip compare their checksums
        raise ValueError("it is longer than its header says")


def _pair_with_labels(
    files: DataFiles, arrays: Mapping[str, StoredArray], labelled: bool | str
) -> list[ImageSource]:
    stacks = [name for name, array in arrays.items() if len(array.shape) >= 3]
    if not stacks:
        raise InputError(
            f"{files.root} has no array of images, only "
            f"{listed([f'{name} {shortened(array.shape)}' for name, array in arrays.items()])}. "
            "Store them as N×H×W, N×H×W×C or N×C×H×W."
        )
    sources, unused = [], set(arrays)
    for group in files.by_split(stacks):
        if len(group) > 1:
            raise InputError(f"{files.root} has several image arrays: {listed(group)}. Keep one.")
        labels = _labels_of(files, group[0], arrays, labelled) if labelled else None
        sources.append(_source(files, group[0], labels, arrays))
        unused -= {group[0], labels}
    if labelled and unused:
        files.notes.append(f"These arrays in {files.root} are left out: {listed(sorted(unused))}.")
    return sources


def _labels_of(
    files: DataFiles, images: str, arrays: Mapping[str, StoredArray], wanted: bool | str
) -> str | None:
    split_of = split_in_name if files.rules.refuses_doubt else former_splits.split_in_name
    count = arrays[images].shape[0]
    beside = [
        n for n in arrays if len(arrays[n].shape) in (1, 2) and split_of(n) == split_of(images)
    ]
    if isinstance(wanted, str):
        found = [name for name in beside if wanted in name.rpartition("/")[2]]
        if not found and split_of(images) in (None, "train"):
            raise InputError(f"{files.root} has no labels in {wanted!r}. It has {listed(arrays)}.")
    else:  # np.savez(file, x, y) calls them arr_1
        found = [n for n in beside if LABEL_WORDS.intersection(words_in(n)) or n == "arr_1.npy"]
    if not found and (others := [name for name in beside if arrays[name].shape == (count,)]):
        stem = without_split(others[0].rpartition("/")[2].removesuffix(".npy")).strip("_-")
        files.doubt(
            f"{files.show(others[0])} has a value for each image, but is not named like labels.",
            f"Say labels={stem}, or labels=false.",
        )
    # Prefer an array with one row for each image, since class_names.npy also matches by name.
    found = [name for name in found if arrays[name].shape[0] == count] or found
    if len(found) > 1:
        raise InputError(f"{files.root} has several label arrays: {listed(found)}. Keep one.")
    if found and (shape := arrays[found[0]].shape)[0] != count:
        raise InputError(
            f"{files.show(found[0])} has the shape {shortened(shape)}, but there are "
            f"{shortened(f'{count:,}')} images. "
            "Store one label for each, or do without them: labels=false."
        )
    return found[0] if found else None


def _source(
    files: DataFiles, images: str, labels: str | None, arrays: Mapping[str, StoredArray]
) -> ImageSource:
    count, *shape = arrays[images].shape
    where = files.show(images)
    if math.prod(sorted(shape)[-2:]) > MAX_PIXELS:
        raise TooLargeError(f"Each image in {where}")
    check_values(math.prod(shape), where)
    _check_header(arrays[images], where)
    if (dtype := arrays[images].dtype).kind not in "biuf":
        raise InputError(f"{where} holds no pixels, but {shortened(dtype)}. Store numbers.")
    if labels:
        _check_header(arrays[labels], files.show(labels))
        limits.LABEL_BYTES.check(arrays[labels].row_bytes, files.show(labels))
    if len(shape) == 2 and shape[1] == 3 and shape[0] > 3:
        raise InputError(f"{where} looks like one colour image. Store a stack, as N×H×W×3.")

    def examples() -> Iterator[Example]:
        unlabelled = itertools.repeat(None, count)
        values = (row.tolist() for row in arrays[labels].rows()) if labels else unlabelled
        for row, (image, label) in enumerate(zip(arrays[images].rows(), values, strict=True)):
            yield Example(f"{where} row {row}", image, label)

    return ImageSource(count, examples)


def read_npy(files: DataFiles, names: list[str], options: ImageOptions) -> list[ImageSource]:
    arrays = {name: _npy_array(files, name) for name in names}
    return _pair_with_labels(files, arrays, options.labels)


def _npy_array(files: DataFiles, name: str) -> StoredArray:
    where = files.show(name)
    with reading(where), files.open(name) as file:
        head = io.BytesIO(file.read(_NPY_HEADER_BYTES))  # the header declares its own length
        shape, is_fortran, dtype = npy_header(head)
        start = head.tell()

    def rows() -> Iterator[Any]:
        with reading(where), files.open(name) as file:
            file.seek(start)
            if not is_fortran:
                yield from _read_rows(file, shape, dtype)
                return
            with tempfile.TemporaryFile(dir=files.scratch) as copy:  # rows are not contiguous
                shutil.copyfileobj(file, copy)
                copy.flush()
                yield from map(np.array, np.memmap(copy, dtype, "r", shape=shape, order="F"))

    return StoredArray(shape, dtype, files.size(name) - start, rows)


def read_idx(files: DataFiles, names: list[str], options: ImageOptions) -> list[ImageSource]:
    duplicates = {f"{name}.gz" for name in names}  # downloaders keep the .gz beside its content
    arrays = {name: _idx_array(files, name) for name in names if name not in duplicates}
    return _pair_with_labels(files, arrays, options.labels)


@contextlib.contextmanager
def _open_idx(
    files: DataFiles, name: str
) -> Iterator[tuple[IO[bytes], tuple[int, ...], np.dtype[Any]]]:
    with reading(files.show(name)), files.open(name) as stored:
        file = cast(IO[bytes], gzip.GzipFile(fileobj=stored)) if is_gzip(stored) else stored
        magic = file.read(4)
        if len(magic) < 4 or any(magic[:2]) or magic[2] not in _IDX_TYPES:
            raise ValueError("it does not start as an IDX file does")
        shape = struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]))
        yield file, shape, np.dtype(_IDX_TYPES[magic[2]])


def _idx_array(files: DataFiles, name: str) -> StoredArray:
    def rows() -> Iterator[Any]:
        with _open_idx(files, name) as opened:
            yield from _read_rows(*opened)

    with _open_idx(files, name) as (file, shape, dtype):
        ratio = limits.DEFLATE_RATIO if isinstance(file, gzip.GzipFile) else 1
        return StoredArray(shape, dtype, ratio * files.size(name) - file.tell(), rows)
