"""A U-Net with attention, in the manner of DDPM++ (Song et al. 2021).

Every operation here has a deterministic backward pass on CUDA. Keep it that way: adaptive
pooling, for example, does not.
"""

import math
from collections.abc import Collection, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from train_fns.networks import NoiseEmbedding

Layer = TypeVar("Layer", nn.Conv2d, nn.Linear)

_KEEP_VARIANCE = math.sqrt(0.5)  # scales a sum of two branches back to the variance of one


def group_norm(width: int) -> nn.GroupNorm:
    """At most 32 groups, of at least 4 channels."""
    return nn.GroupNorm(math.gcd(width // 4, 32), width)


def _silent(layer: Layer) -> Layer:
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    return layer


def halve(hidden: Tensor) -> Tensor:
    return functional.avg_pool2d(hidden, 2, ceil_mode=True)


def double(hidden: Tensor, size: Sequence[int]) -> Tensor:
    """Repeat each pixel, and crop to `size` where an odd side was rounded up."""
    count, channels, height, width = hidden.shape
    repeated = hidden[:, :, :, None, :, None].expand(-1, -1, -1, 2, -1, 2)
    doubled = repeated.reshape(count, channels, 2 * height, 2 * width)
    return doubled[:, :, : size[0], : size[1]]


class Attention(nn.Module):
    """One head over all positions. For a second derivative, use torch's `sdpa_kernel(MATH)`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = group_norm(width)
        self.project = nn.Linear(width, 3 * width)
        self.leave = _silent(nn.Linear(width, width))

    def forward(self, hidden: Tensor) -> Tensor:
        positions = self.project(self.norm(hidden).flatten(2).mT)
        query, key, value = positions[:, None].chunk(3, dim=3)  # fused kernels need a head axis
        mixed = functional.scaled_dot_product_attention(query, key, value).squeeze(1)
        return (hidden + self.leave(mixed).mT.reshape_as(hidden)) * _KEEP_VARIANCE


class Block(nn.Module):
    def __init__(
        self,
        before: int,
        after: int,
        condition: int = 0,
        dropout: float = 0.0,
        attends: bool = False,
    ) -> None:
        super().__init__()
        self.first = nn.Sequential(
            group_norm(before), nn.SiLU(), nn.Conv2d(before, after, 3, padding=1)
        )
        if condition:
            self.condition = nn.Linear(condition, after)
        last = _silent(nn.Conv2d(after, after, 3, padding=1))
        self.second = nn.Sequential(group_norm(after), nn.SiLU(), nn.Dropout(dropout), last)
        self.shortcut = nn.Identity() if before == after else nn.Conv2d(before, after, 1)
        self.attention = Attention(after) if attends else nn.Identity()

    def forward(self, hidden: Tensor, condition: Tensor | None = None) -> Tensor:
        inner = self.first(hidden)
        if condition is not None:
            inner = inner + self.condition(condition)[:, :, None, None]
        change = self.second(inner)
        return self.attention((self.shortcut(hidden) + change) * _KEEP_VARIANCE)


def level_sides(shape: Sequence[int], levels: int) -> list[int]:
    """The image's shorter side at each level."""
    return [math.ceil(min(shape[1:]) / 2**level) for level in range(levels)]


class UNet(nn.Module):
    """A denoiser for images of any size. The label equal to `classes` means "no class".

    Level i has width·multipliers[i] channels. The middle always attends, and so do the levels whose
    shorter side is in `attention`.
    """

    def __init__(
        self,
        shape: Sequence[int],
        classes: int,
        width: int,
        multipliers: Sequence[int],
        blocks: int,
        attention: Collection[int],
        dropout: float,
    ) -> None:
        super().__init__()
        condition = 4 * width
        self.noise = NoiseEmbedding(condition)
        self.label = nn.Embedding(classes + 1, condition)
        self.mix = nn.Sequential(nn.SiLU(), nn.Linear(condition, condition), nn.SiLU())
        self.enter = nn.Conv2d(shape[0], width, 3, padding=1)
        current = width

        def block(after: int, attends: bool = False, skip: int = 0) -> Block:
            nonlocal current
            before, current = current + skip, after
            return Block(before, after, condition, dropout, attends)

        sides = level_sides(shape, len(multipliers))
        levels = [
            (width * m, side in attention) for m, side in zip(multipliers, sides, strict=True)
        ]
        self.down, self.after_halving, skips = nn.ModuleList(), nn.ModuleList(), []
        for level, (channels, attends) in enumerate(levels):
            if level:
                self.after_halving.append(block(current))
            skips += [current, *[channels] * blocks]
            self.down.extend(block(channels, attends) for _ in range(blocks))
        self.middle = nn.ModuleList([block(current, attends=True), block(current)])
        self.up, self.after_doubling = nn.ModuleList(), nn.ModuleList()
        for level, (channels, attends) in enumerate(reversed(levels)):
            if level:
                self.after_doubling.append(block(current))
            for index in range(blocks + 1):
                self.up.append(block(channels, attends and index == blocks, skips.pop()))
        last = _silent(nn.Conv2d(current, shape[0], 3, padding=1))
        self.leave = nn.Sequential(group_norm(current), nn.SiLU(), last)
        self.blocks = blocks

    def forward(self, images: Tensor, level: Tensor, labels: Tensor) -> Tensor:
        condition = self.mix(self.noise(level) + self.label(labels))
        skips = [self.enter(images)]
        for index, block in enumerate(self.down):
            depth, place = divmod(index, self.blocks)
            if depth and not place:
                skips.append(self.after_halving[depth - 1](halve(skips[-1]), condition))
            skips.append(block(skips[-1], condition))
        hidden = skips[-1]
        for block in self.middle:
            hidden = block(hidden, condition)
        for index, block in enumerate(self.up):
            rise, place = divmod(index, self.blocks + 1)
            if rise and not place:
                hidden = double(hidden, skips[-1].shape[2:])
                hidden = self.after_doubling[rise - 1](hidden, condition)
            hidden = block(torch.cat([hidden, skips.pop()], dim=1), condition)
        return self.leave(hidden)
