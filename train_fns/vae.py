"""Stage one of two: an autoencoder with discrete codes, for `seq` to model.

The codes come from rounding, after Mentzer et al. 2023, "Finite Scalar Quantization". So there is
no codebook that could collapse, and the loss is the reconstruction's alone. Images lie in [-1, 1].
"""

import copy
import functools
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

import unbroken
from train_fns.coders import halved, halvings_to
from train_fns.image_recipe import Flip, ImageRecipe, Shape, Splits, image_at
from train_fns.network_choice import CoderOptions

MOST_GRID_SIDE = 8  # unless `code_stride` is given
MOST_VOCABULARY = 65_536  # `seq` has a logit for each


class Autoencoder(nn.Module):
    """Each cell of a grid has one digit for each of `levels`. Its code is the number they spell."""

    levels: Tensor
    place_values: Tensor

    def __init__(
        self, encoder: nn.Module, decoder: nn.Module, levels: Sequence[int], grid: tuple[int, int]
    ) -> None:
        super().__init__()
        self.encoder, self.decoder = encoder, decoder
        self.grid, self.length, self.vocabulary = grid, math.prod(grid), math.prod(levels)
        place_values = [math.prod(levels[:place]) for place in range(len(levels))]
        for name, values in (("levels", levels), ("place_values", place_values)):
            self.register_buffer(name, torch.tensor(values).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        exact = self._unrounded(images)
        return self._from_digits(exact + (exact.round() - exact).detach())  # straight through

    def encode(self, images: Tensor) -> Tensor:
        """N×`length` codes, row by row."""
        return (self._unrounded(images).round().long() * self.place_values).sum(1).flatten(1)

    def decode(self, codes: Tensor) -> Tensor:
        return self._from_digits(codes.view(-1, 1, *self.grid) // self.place_values % self.levels)

    def _unrounded(self, images: Tensor) -> Tensor:
        return (self.encoder(images).float().tanh() + 1) / 2 * (self.levels - 1)

    def _from_digits(self, digits: Tensor) -> Tensor:
        return self.decoder(2 * digits / (self.levels - 1) - 1)


class VAE(ImageRecipe):
    class Options(CoderOptions):
        flip: Flip = False
        code_levels: tuple[Annotated[int, Field(ge=2)], ...] = Field(
            (4, 4, 4), min_length=1, description="Values of each of a code's digits."
        )
        code_stride: Literal[1, 2, 4, 8, 16, 32, 64] | None = Field(
            None,
            description="Pixels per code along a side. If null, 2 or more, for up to 8×8 codes.",
        )

    options: Options
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_steps": 1500,
        "batch_size": 128,
        "lr": 2e-3,
        "warmup_steps": 100,
        "lr_schedule": "cosine",
        "ema_halflife_kimg": 10,
        "val_every_updates": 500,
        "sample_every_updates": 500,
        "preview_count": 100,
    }

    def datasets(self) -> Splits:
        train, validation = super().datasets()
        self.shown = train if validation is None else validation
        return train, validation

    def load_data_summary(self, summary: dict[str, Any]) -> None:
        """This leaves `shown` to be read when it is first used."""
        super().load_data_summary(summary)

    @functools.cached_property
    def shown(self) -> Any:
        """The images that `sample` reconstructs, or None if the run's data is out of reach."""
        twin = copy.copy(self)  # reading other data must not change this recipe's shape
        try:
            VAE.datasets(twin)
            if twin.shape == self.shape:
                return twin.shown
            problem = "The images no longer have the size that the run was trained on."
        except unbroken.InputError as error:
            problem = str(error)
        print(
            f"Warning: {problem} These samples are decoded from random codes. "
            "To see reconstructions, add data=PATH.",
            file=sys.stderr,
        )
        return None

    def build_model(self) -> nn.Module:
        return build_autoencoder(self.options, self.shape)

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        clean = self.augment(model, batch[0]) / 127.5 - 1
        return (model(clean) - clean).square().mean()

    def sample(self, model: Any, count: int, labels: Tensor | None) -> Tensor:
        """Reconstructions of held-out images. New ones take the prior that `seq` learns."""
        if self.shown is None:
            codes = torch.randint(model.vocabulary, (count, model.length), device=self.device)
            return (model.decode(codes) + 1) / 2
        order = torch.randperm(len(self.shown)).tolist()
        pixels = torch.stack(
            [image_at(self.shown, order[i % len(order)], self) for i in range(count)]
        )
        return (model(pixels.to(self.device) / 127.5 - 1) + 1) / 2


def build_autoencoder(options: VAE.Options, shape: Shape) -> Autoencoder:
    levels = options.code_levels
    if math.prod(levels) > MOST_VOCABULARY:
        raise unbroken.InputError(
            f"code_levels={list(levels)} makes {math.prod(levels):,} different codes, and the "
            f"most is {MOST_VOCABULARY:,}. For more detail, lower code_stride."
        )
    stride = options.code_stride
    halvings = stride.bit_length() - 1 if stride else max(halvings_to(MOST_GRID_SIDE, shape), 1)
    encoder = options.build_encoder(shape, len(levels), halvings)
    decoder = options.build_decoder(shape, len(levels), halvings)
    return Autoencoder(encoder, decoder, levels, halved(shape, halvings))
