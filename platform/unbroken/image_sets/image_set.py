"""The data set that recipes get."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.data import Dataset

from unbroken.batches.order import Indices
from unbroken.image_sets.cache import Decoded


class ImageSet(Dataset[tuple[Tensor, Tensor]]):
    """Pairs of a uint8 C×H×W image and an int64 label. `load_images` makes these."""

    shape: tuple[int, int, int]
    """Channels, height and width."""

    classes: tuple[str, ...]
    """The name of each label. Empty if the data has none, and then every label is 0."""

    fingerprint: str
    """A hash of the decoded images and labels, in order."""

    def __init__(self, decoded: Decoded, rows: Indices, fingerprint: str) -> None:
        self._decoded, self._rows = decoded, rows
        channels, height, width = decoded.index.shape
        self.shape = channels, height, width
        self.classes = tuple(decoded.index.classes)
        self.fingerprint = fingerprint

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Tensor, Tensor]]:
        rows = self._rows.take(indices)
        images, labels = self._decoded.images[rows], self._decoded.labels[rows]  # copies
        return list(zip(torch.from_numpy(images), torch.from_numpy(labels), strict=True))

    def __repr__(self) -> str:
        shape = "×".join(map(str, self.shape))
        return f"<ImageSet of {len(self):,} images, {shape}, {len(self.classes)} classes>"
