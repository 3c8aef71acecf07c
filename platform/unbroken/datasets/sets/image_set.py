"""The data sets that `unbroken.load_images` returns."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from unbroken.datasets.order import Indices
from unbroken.datasets.sets.decoded_images import CachedImages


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
    def captions(self) -> Sequence[str]:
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
        kind = "with captions" if self._is_captioned() else f"{len(self.classes)} classes"
        return f"<ImageSet of {len(self):,} images, {shape}, {kind}>"

    def _is_captioned(self) -> bool:
        return self._cache.index.captioned
