"""From files in any format to the contents of a cache entry."""

import math
import shutil
import warnings
from dataclasses import dataclass

import numpy as np
import xxhash

from unbroken.errors import InputError
from unbroken.image_sets.files import Files
from unbroken.image_sets.formats.choice import read_source
from unbroken.image_sets.labels import Labels
from unbroken.image_sets.passes import each_example
from unbroken.image_sets.pixels import Shape, clean
from unbroken.image_sets.source import Example, Part, joined
from unbroken.image_sets.splits import split_rows
from unbroken.image_sets.survey import choose_target
from unbroken.storage.folder import Sink

_DARK = bytes(range(17))  # masks of 0 and 1, and 12 bits stored in 16


@dataclass(frozen=True)
class Wanted:
    size: tuple[int, int] | None
    channels: int | None
    labels: bool | str


@dataclass(frozen=True)
class Index:
    """All but the pixels and the labels."""

    count: int
    own_validation: int  # how many of the last examples are the data's own validation split
    shape: Shape
    classes: list[str]
    fingerprints: list[str]  # of the training and the validation data
    notes: list[str]


def decode(files: Files, wanted: Wanted, sink: Sink) -> Index:
    """Write every label as an int64, after every image as bytes."""
    source = read_source(files, wanted.labels)
    train, *validation = source.parts
    if not train.size:
        raise InputError(f"{files.root} holds no training images. Give another path.")
    if wanted.labels and validation and not _has_labels(validation[0]) and _has_labels(train):
        files.notes.append(
            f"The validation or test split of {files.root} has no labels, so training images are "
            "held out instead. labels=false would use it."
        )
        validation = []
    whole = joined([train, *validation])
    labels, digests, is_dark = Labels(source.class_names), np.empty(whole.size, "<u8"), True

    def work(example: Example) -> tuple[Example, bytes]:
        return example, clean(example, target)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")  # of sizes and EXIF, naming no file
        target = choose_target(files, whole, wanted.size, wanted.channels)
        needed = whole.size * math.prod(target.shape)
        if needed > shutil.disk_usage(files.scratch).free:
            raise OSError(f"it has no room for {needed / 1e9:,.1f} GB of pixels")
        for row, (example, pixels) in enumerate(each_example(whole, work, "Decoding images")):
            labels.add(example.name, example.label if wanted.labels else None)
            digests[row] = xxhash.xxh3_64_intdigest(pixels)
            is_dark = is_dark and not pixels.strip(_DARK)
            sink.write(pixels)
    if is_dark:
        files.notes.append(
            f"All images in {files.root} are nearly black: no pixel is above {max(_DARK)} of 255. "
            "If that is not meant, scale them."
        )
    own_validation = whole.size - train.size
    splits = split_rows(whole.size, own_validation)
    numbers, classes = labels.finish(files, splits[0])
    numbers = numbers.astype("<i8")
    sink.write(numbers.tobytes())

    layout = np.array([*target.shape, len(classes)], "<i8").tobytes()
    fingerprints = [
        xxhash.xxh3_128_hexdigest(layout + digests[rows].tobytes() + numbers[rows].tobytes())
        for rows in splits
    ]
    return Index(whole.size, own_validation, target.shape, classes, fingerprints, files.notes)


def _has_labels(part: Part) -> bool:
    """Hugging Face writes -1 for the secret labels of a test split."""
    return any(example.label not in (None, -1) for example in part.examples())
