"""Files that each hold one array: which are the images, and which their labels."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unbroken.errors import InputError
from unbroken.image_sets.files import Files
from unbroken.image_sets.pixels import MOST_PIXELS, TooLargeError
from unbroken.image_sets.source import Example, Part, Source, some
from unbroken.image_sets.splits import by_split, split_in_name, words

LABEL_WORDS = frozenset(("label", "labels", "class", "category", "target", "targets", "y"))


class StoredArray(NamedTuple):
    shape: tuple[int, ...]
    rows: Callable[[], Iterator[NDArray[Any]]]


def read_rows(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Iterator[Any]:
    length = math.prod(shape[1:]) * dtype.itemsize
    for row in range(shape[0]):
        if len(data := file.read(length)) < length:
            raise EOFError(f"it ends after {row:,} of {shape[0]:,} rows")
        yield np.frombuffer(data, dtype).reshape(shape[1:])
    if file.read(1):  # reading to the end also makes gzip and zip compare their checksums
        raise ValueError("it is longer than its header says")


def pair_up(files: Files, arrays: Mapping[str, StoredArray], labelled: bool) -> Source:
    stacks = [name for name, array in arrays.items() if len(array.shape) >= 3]
    if not stacks:
        raise InputError(
            f"{files.root} has no array of images, only "
            f"{some([f'{name} {array.shape}' for name, array in arrays.items()])}. "
            "Store them as N×H×W, N×H×W×C or N×C×H×W."
        )
    parts, unused = [], set(arrays)
    for group in by_split(files, stacks):
        if len(group) > 1:
            raise InputError(f"{files.root} has several image arrays: {some(group)}. Keep one.")
        labels = _labels_of(files, group[0], arrays) if labelled else None
        parts.append(_part(files, group[0], labels, arrays))
        unused -= {group[0], labels}
    if labelled and unused:
        files.notes.append(f"These arrays in {files.root} are left out: {some(sorted(unused))}.")
    return Source(parts)


def _labels_of(files: Files, images: str, arrays: Mapping[str, StoredArray]) -> str | None:
    found = [
        name
        for name, array in arrays.items()
        if len(array.shape) in (1, 2)
        and split_in_name(name) == split_in_name(images)
        and (LABEL_WORDS.intersection(words(name)) or name == "arr_1.npy")  # np.savez(f, x, y)
    ]
    count = arrays[images].shape[0]
    found = [name for name in found if arrays[name].shape[0] == count] or found  # not class_names
    if len(found) > 1:
        raise InputError(f"{files.root} has several label arrays: {some(found)}. Keep one.")
    if found and (shape := arrays[found[0]].shape)[0] != count:
        raise InputError(
            f"{files.show(found[0])} has the shape {shape}, but there are {count:,} images. "
            "Store one label for each, or do without them: labels=false."
        )
    return found[0] if found else None


def _part(files: Files, images: str, labels: str | None, arrays: Mapping[str, StoredArray]) -> Part:
    count, *shape = arrays[images].shape
    where = files.show(images)
    if math.prod(sorted(shape)[-2:]) > MOST_PIXELS:
        raise TooLargeError(f"Each image in {where}")
    if len(shape) == 2 and shape[1] == 3 < shape[0]:
        raise InputError(f"{where} looks like one colour image. Store a stack, as N×H×W×3.")

    def examples() -> Iterator[Example]:
        values = (row.tolist() for row in arrays[labels].rows()) if labels else [None] * count
        for row, (image, label) in enumerate(zip(arrays[images].rows(), values, strict=True)):
            yield Example(f"{where} row {row}", image, label)

    return Part(count, examples)
