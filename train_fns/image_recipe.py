"""What the built-in recipes share: where their images come from, and how labels are used."""

import functools
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.utils.data import Dataset

import unbroken
from train_fns import digits

Shape = tuple[int, int, int]
Splits = tuple[Dataset[Any], Dataset[Any] | None]

# These limits lie far above real use. Past them, a typing error would fill the memory.
LayerSize = Annotated[int, Field(gt=0, le=100_000)]
BlockCount = Annotated[int, Field(gt=0, le=1000)]
SamplerSteps = Annotated[int, Field(gt=0, le=1_000_000)]
Flip = Annotated[bool, Field(description="Mirror half of the training images left to right.")]


class ImageOptions(unbroken.Options):
    image_size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = Field(
        None, description="Scale and crop `data` to this side, or to `[height,width]`."
    )
    channels: Literal[1, 3] | None = Field(
        None, description="1 for grey or 3 for colour. As in `data` if null."
    )
    pixel_range: tuple[float, float] | None = Field(
        None, description="The values of black and white in `data`, as in `[0,4095]`."
    )


class ConditionalOptions(ImageOptions):
    labels: bool | str = Field(
        True, description="Condition on the labels, if any. Text names their column or key."
    )
    flip: Flip = False


def image_at(images: Any, index: int, recipe: "ImageRecipe") -> Tensor:
    """For reading outside the steps. An image that `skip_damaged` leaves out of those is black."""
    try:
        return images[index][0]
    except unbroken.DamagedExampleError:
        if not recipe.settings.skip_damaged:
            raise
        return torch.zeros(recipe.shape, dtype=torch.uint8)


class ImageRecipe(unbroken.Recipe):
    """Trains on `data`, else on the bundled digits. Examples are (uint8 image, label)."""

    shape: Shape = digits.SHAPE
    _names_in_data: Sequence[str] = ()
    _earlier_stage: Any = None  # its settings, if its data is used, and so must be split alike

    @functools.cached_property
    def class_names(self) -> Sequence[str]:
        """For `sample --labels cat`. `load` does not assign it, so a subclass can have its own."""
        return self._names_in_data

    def datasets(self) -> Splits:
        return self.load(self.settings.data, self.options)

    def load(self, data: str | None, options: ImageOptions) -> Splits:
        """Sets `shape`, and for a conditional recipe `num_classes`."""
        is_conditional = isinstance(options, ConditionalOptions)
        labels = options.labels if isinstance(options, ConditionalOptions) else False
        if data is None:
            has_options = options.image_size or options.channels or self.settings.splits
            if has_options or options.pixel_range or labels is not is_conditional:
                raise unbroken.InputError(
                    "These settings are for your own images: image_size, channels, pixel_range, "
                    "labels and splits do not apply to the bundled digits. Add data=PATH."
                )
            self.num_classes = digits.CLASSES if is_conditional else 0
            return digits.load_digits()
        size, channels = options.image_size, options.channels
        inherited = self._earlier_stage or self.settings
        splits = self.settings.splits or inherited.splits
        rules = min(self.settings.data_rules, inherited.data_rules)
        train, validation = unbroken.load_images(
            data,
            image_size=size,
            channels=channels,
            labels=labels,
            splits=splits,
            pixel_range=options.pixel_range,
            data_rules=rules,
        )
        self.shape, self.num_classes = train.shape, len(train.classes)
        self._names_in_data = train.classes
        return train, validation

    def data_summary(self) -> dict[str, Any]:
        names = self._names_in_data
        return {"shape": self.shape, "num_classes": self.num_classes, "class_names": names}

    def load_data_summary(self, summary: dict[str, Any]) -> None:
        self.shape, self.num_classes = tuple(summary["shape"]), summary["num_classes"]
        self._names_in_data = tuple(summary["class_names"])

    def augment(self, model: nn.Module, pixels: Tensor) -> Tensor:
        if not (self.options.flip and model.training):
            return pixels
        mirrored = torch.rand(len(pixels), 1, 1, 1, device=self.device) < 0.5
        return torch.where(mirrored, pixels.flip(3), pixels)
