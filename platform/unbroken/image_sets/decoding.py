"""From files in any format to the contents of a cache entry."""

import math
import shutil
import warnings
from dataclasses import dataclass

import numpy as np
import xxhash
from PIL import Image

from unbroken.errors import InputError
from unbroken.image_sets.files import Files
from unbroken.image_sets.formats.choice import read_source
from unbroken.image_sets.labels import Labels
from unbroken.image_sets.passes import each_example
from unbroken.image_sets.pixels import Shape, clean
from unbroken.image_sets.source import Example, joined
from unbroken.image_sets.splits import split_rows
from unbroken.image_sets.survey import choose_target
from unbroken.storage.folder import Sink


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
    whole, train_count = joined(source.parts), source.parts[0].size
    if not train_count:
        raise InputError(f"{files.root} holds no training images. Give another path.")
    labels, digests = Labels(source.class_names), np.empty(whole.size, "<u8")

    def work(example: Example) -> tuple[Example, bytes]:
        return example, clean(example, target)

    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        target = choose_target(files, whole, wanted.size, wanted.channels)
        needed = whole.size * math.prod(target.shape)
        if needed > shutil.disk_usage(files.scratch).free:
            raise OSError(f"it has no room for {needed / 1e9:,.1f} GB of pixels")
        for row, (example, pixels) in enumerate(each_example(whole, work, "Decoding images")):
            labels.add(example.name, example.label if wanted.labels else None)
            digests[row] = xxhash.xxh3_64_intdigest(pixels)
            sink.write(pixels)
    numbers, classes = labels.finish(files, train_count)
    numbers = numbers.astype("<i8")
    sink.write(numbers.tobytes())

    own_validation = whole.size - train_count
    layout = np.array([*target.shape, len(classes)], "<i8").tobytes()
    fingerprints = [
        xxhash.xxh3_128_hexdigest(layout + digests[rows].tobytes() + numbers[rows].tobytes())
        for rows in split_rows(whole.size, own_validation)
    ]
    return Index(whole.size, own_validation, target.shape, classes, fingerprints, files.notes)
