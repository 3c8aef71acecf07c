"""What `unbroken.load_images` returns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import Dataset


class ImageSet(Dataset[tuple[Tensor, Any]]):
    """Pairs of a uint8 C×H×W image and an int64 label, or a caption. `load_images` makes these."""

    shape: tuple[int, int, int]
    """Channels, height and width."""

    classes: tuple[str, ...]
    """The name of each label. Empty if the data has none, and then every label is 0."""

    fingerprint: str
    """A hash of the images and their labels or captions, in order."""

    _is_captioned: bool

    @property
    def captions(self) -> Sequence[str]:
        """Each image's caption, in order. Empty if captions were not asked for."""
        return self._captions() if self._is_captioned else ()

    def _captions(self) -> Sequence[str]:
        raise NotImplementedError

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Tensor, Any]]:
        raise NotImplementedError

    def __repr__(self) -> str:
        shape = "×".join(map(str, self.shape))
        kind = "with captions" if self._is_captioned else f"{len(self.classes)} classes"
        return f"<ImageSet of {len(self):,} images, {shape}, {kind}>"


class FoundImages(NamedTuple):
    sets: Sequence[ImageSet]  # for training, and then for validation unless there is one image
    origins: list[str]  # where each was found, as in "from train/" or "held out"
    notes: list[str]  # warnings
