"""The options that pick and size a network: an MLP for tiny images, convolutions for the rest."""

import math
from typing import Annotated, Literal

from pydantic import Field, PositiveInt
from torch import nn

import unbroken
from train_fns import coders
from train_fns.image_recipe import BlockCount, ConditionalOptions, ImageOptions, LayerSize, Shape
from train_fns.networks import ResidualMlp
from train_fns.unet import UNet, level_sides

MOST_VALUES_FOR_MLP = 192  # the MLP's default width: a larger image's noise cannot fit through

Width = Annotated[LayerSize, Field(description="Width of the MLP.")]
Blocks = Annotated[BlockCount, Field(description="Residual blocks of the MLP.")]
Dropout = Annotated[float, Field(ge=0, lt=1, description="Dropout inside each block.")]


def _uses_mlp(
    options: "DenoiserOptions | CoderOptions", shape: Shape, other: str, keys: tuple[str, ...]
) -> bool:
    """Choose between the MLP and the `other` network, whose size options are `keys`."""
    kind: str = options.network
    if kind == "auto":
        kind = "mlp" if math.prod(shape) <= MOST_VALUES_FOR_MLP else other
    sized_by = {"mlp": ("width", "blocks"), other: keys}
    unused = other if kind == "mlp" else "mlp"
    for key in sized_by[unused]:  # refuse these, or a sweep over one would silently do nothing
        if getattr(options, key) != type(options).model_fields[key].default:
            raise unbroken.InputError(
                f"{key} is for network={unused}, and this run uses {kind}. "
                f"Set network={unused}, or use {', '.join(sized_by[kind])}."
            )
    return kind == "mlp"


class DenoiserOptions(ConditionalOptions):
    """Options of a network whose inputs are a noisy image, its noise level and its label."""

    network: Literal["auto", "mlp", "unet"] = Field(
        "auto", description="`mlp`, `unet`, or `auto`: the MLP up to 192 values an image."
    )
    width: Width = 192
    blocks: Blocks = 3
    unet_width: LayerSize = Field(32, multiple_of=8, description="Base channels of the U-Net.")
    unet_multipliers: tuple[Annotated[int, Field(gt=0, le=1000)], ...] = Field(
        (1, 2, 2), min_length=1, description="Each level's channels, in `unet_width`s."
    )
    unet_blocks: BlockCount = Field(1, description="Residual blocks at each level.")
    unet_attention: tuple[PositiveInt, ...] | None = Field(
        None, description="Also attend at the levels with these sides. The middle always does."
    )
    dropout: Dropout = 0.1

    def build_network(self, shape: Shape, classes: int) -> nn.Module:
        keys = ("unet_width", "unet_multipliers", "unet_blocks", "unet_attention")
        if _uses_mlp(self, shape, "unet", keys):
            return ResidualMlp(shape, classes, self.width, self.blocks, self.dropout)
        attention = self.unet_attention or ()
        sides = level_sides(shape, len(self.unet_multipliers))
        if not set(attention) <= set(sides):
            raise unbroken.InputError(
                f"unet_attention={list(attention)}: choose from the levels' sides, {sides}."
            )
        size = (self.unet_width, self.unet_multipliers, self.unet_blocks)
        return UNet(shape, classes, *size, attention, self.dropout)


class CoderOptions(ImageOptions):
    """Options of an encoder, decoder or generator. coders.py explains `depth` and `halvings`."""

    network: Literal["auto", "mlp", "conv"] = Field(
        "auto", description="`mlp`, `conv`, or `auto`: the MLP up to 192 values an image."
    )
    width: Width = 192
    blocks: Blocks = 2
    conv_width: LayerSize = Field(
        16, multiple_of=8, description="Channels at full size. Smaller levels have up to 4×."
    )
    conv_blocks: BlockCount = Field(1, description="Residual blocks at each level.")

    def build_encoder(self, shape: Shape, depth: int, halvings: int) -> nn.Module:
        if self._is_mlp(shape):
            grid = (depth, *coders.halved(shape, halvings))
            return coders.mlp(shape, grid, self.width, self.blocks)
        return coders.encoder(shape, depth, halvings, self.conv_width, self.conv_blocks)

    def build_decoder(self, shape: Shape, depth: int, halvings: int) -> nn.Module:
        if self._is_mlp(shape):
            grid = (depth, *coders.halved(shape, halvings))
            return coders.mlp(grid, shape, self.width, self.blocks)
        return coders.decoder(shape, depth, halvings, self.conv_width, self.conv_blocks)

    def build_generator(self, shape: Shape, latent_size: int) -> nn.Module:
        if self._is_mlp(shape):
            return coders.mlp((latent_size,), shape, self.width, self.blocks)
        return coders.generator(shape, latent_size, self.conv_width, self.conv_blocks)

    def _is_mlp(self, shape: Shape) -> bool:
        return _uses_mlp(self, shape, "conv", ("conv_width", "conv_blocks"))
