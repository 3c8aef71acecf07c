"""`unbroken.load_images`, and the data sets that it returns."""

import functools
import os
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from unbroken.datasets.images.cache import CachedImages
from unbroken.datasets.images.decoding import DecodeOptions
from unbroken.datasets.images.examples import split_rows
from unbroken.datasets.images.files import FileListing
from unbroken.datasets.images.pixels import MAX_PIXELS
from unbroken.datasets.order import Indices
from unbroken.errors import InputError
from unbroken.storage.location import LocationLike
from unbroken.wording import printable_lines


class ImageSet(Dataset[tuple[Tensor, Any]]):
    """Pairs of a uint8 C×H×W image and an int64 label, or a caption. `load_images` makes these."""

    shape: tuple[int, int, int]
    """Channels, height and width."""

    classes: tuple[str, ...]
    """The name of each label. Empty if the data has none, and then every label is 0."""

    fingerprint: str
    """A hash of the decoded images and their labels or captions, in order."""

    def __init__(self, cache: CachedImages, rows: Indices, fingerprint: str) -> None:
        self._cache, self._rows = cache, rows
        channels, height, width = cache.index.shape
        self.shape = channels, height, width
        self.classes = tuple(cache.index.classes)
        self.fingerprint = fingerprint

    @functools.cached_property
    def captions(self) -> tuple[str, ...]:
        """Each image's caption, in order. Empty if captions were not asked for."""
        if not self._cache.index.captioned:
            return ()
        return tuple(self._cache.read(lambda entry: entry.captions(self._rows)))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Tensor, Any]]:
        rows = self._rows.take(indices)
        images = torch.from_numpy(self._cache.read(lambda entry: entry.images(rows)))
        if self._cache.index.captioned:
            captions = self._cache.read(lambda entry: entry.captions(rows))
            return list(zip(images, captions, strict=True))
        labels = torch.from_numpy(self._cache.read(lambda entry: entry.labels(rows)))
        return list(zip(images, labels, strict=True))

    def __repr__(self) -> str:
        shape = "×".join(map(str, self.shape))
        kind = "with captions" if self._cache.index.captioned else f"{len(self.classes)} classes"
        return f"<ImageSet of {len(self):,} images, {shape}, {kind}>"


def load_images(
    location: LocationLike | None,
    *,
    image_size: int | tuple[int, int] | None = None,
    channels: int | None = None,
    labels: bool | str = True,
    captions: bool | str = False,
) -> tuple[ImageSet, ImageSet | None]:
    """The training and validation images at a path or URI, as `Recipe.datasets` returns them.

    `image_size` is a side, or (height, width); by default it is the commonest in the data.
    `channels` is 1 or 3; by default it is 1 if every image is grey. `labels` may be False, to
    ignore them, or the name of a Parquet column. With `captions`, which is True or the name of a
    column, each image comes with its text in place of a label. Validation is None only for a set
    of one image.
    """
    if location is None or not os.fspath(location):
        raise InputError("There are no images to load. Add data=PATH.")
    if channels not in (None, 1, 3):
        raise InputError(f"channels={channels!r}: it should be 1 for grey or 3 for colour.")
    if captions and isinstance(labels, str):
        raise InputError(f"An image has a label or a caption. Remove labels={labels} or captions.")
    size = _height_and_width(image_size)
    options = DecodeOptions(size, channels, False if captions else labels, captions or False)
    try:
        cache = CachedImages(FileListing.of(location), options)
    except InputError as error:  # file names and labels may hold terminal escape codes
        raise InputError(printable_lines(str(error))) from None
    index = cache.index
    for note in index.notes:
        print(f"Warning: {printable_lines(note)}", file=sys.stderr, flush=True)
    splits = zip(split_rows(index.count, index.own_validation), index.fingerprints, strict=True)
    train, validation = (ImageSet(cache, rows, fingerprint) for rows, fingerprint in splits)
    return train, validation if len(validation) else None


def _height_and_width(size: Any) -> tuple[int, int] | None:
    match (size, size) if isinstance(size, int) else size:
        case None:
            return None
        case (int(height), int(width)) if height > 0 and 0 < height * width <= MAX_PIXELS:
            return height, width
    raise InputError(f"image_size={size!r}: it should be a side such as 32, or [height,width].")
