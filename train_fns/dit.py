"""A diffusion transformer, after Peebles and Xie 2023, "Scalable Diffusion Models with
Transformers". The time and the class modulate each block, and text enters by cross-attention.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from train_fns.networks import NoiseEmbedding


class Text(NamedTuple):
    states: Tensor  # N×tokens×width
    mask: Tensor  # N×tokens, and true for the tokens to attend to

    def without(self, dropped: Tensor) -> "Text":
        return Text(self.states, self.mask & ~dropped[:, None])


def sine_positions(rows: int, columns: int, width: int) -> Tensor:
    """A vector for each patch: the sines and cosines of its row, then those of its column."""
    frequencies = 10_000 ** -(torch.arange(width // 4) / (width // 4))
    places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
    angles = places[:, :, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=2).flatten(1)


def _zero_linear(before: int, after: int) -> nn.Linear:
    layer = nn.Linear(before, after)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _modulate(hidden: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return shift.addcmul(functional.layer_norm(hidden, hidden.shape[2:]), 1 + scale)


class Attention(nn.Module):
    """From `hidden` to `source`. For a second derivative, use torch's `sdpa_kernel(MATH)`."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.key_and_value = nn.Linear(width, 2 * width)
        self.leave = nn.Linear(width, width)

    def forward(self, hidden: Tensor, source: Tensor, mask: Tensor | None = None) -> Tensor:
        query, key, value = (
            part.unflatten(2, (self.heads, -1)).transpose(1, 2)  # N×heads×tokens×channels
            for part in (self.query(hidden), *self.key_and_value(source).chunk(2, dim=2))
        )
        visible = None if mask is None else mask[:, None, None]
        mixed = functional.scaled_dot_product_attention(query, key, value, visible)
        return self.leave(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    """Each branch has a shift, a scale and a gate. They start at zero, so the block is skipped."""

    def __init__(self, width: int, heads: int, reads_text: bool) -> None:
        super().__init__()
        self.modulation = _zero_linear(width, 3 * (2 + reads_text) * width)
        self.attention = Attention(width, heads)
        if reads_text:
            self.cross_attention = Attention(width, heads)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor, condition: Tensor, text: Text | None) -> Tensor:
        branches: list[Callable[[Tensor], Tensor]]
        branches = [lambda x: self.attention(x, x), self.feed_forward]
        if text is not None:
            branches.insert(1, lambda x: self.cross_attention(x, *text))
        parts = iter(self.modulation(condition).split(hidden.shape[2], dim=2))
        for branch, shift, scale, gate in zip(branches, parts, parts, parts, strict=True):
            hidden = hidden.addcmul(gate, branch(_modulate(hidden, shift, scale)))
        return hidden


class DiT(nn.Module):
    """For images of any size. The label equal to `classes` means "no class".

    `text_width` is that of the text encoder's states, or 0 for a network that reads no text.
    """

    positions: Tensor

    def __init__(
        self,
        shape: Sequence[int],
        classes: int,
        text_width: int,
        patch_size: int,
        width: int,
        blocks: int,
        heads: int,
    ) -> None:
        super().__init__()
        self.patch_size = patch_size
        rows, columns = (math.ceil(side / patch_size) for side in shape[1:])
        self.register_buffer("positions", sine_positions(rows, columns, width), persistent=False)
        self.time = NoiseEmbedding(width)
        self.label = nn.Embedding(classes + 1, width)
        self.mix = nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        if text_width:
            self.text = nn.Sequential(nn.Linear(text_width, width), nn.LayerNorm(width))
            self.null_token = nn.Parameter(torch.randn(1, 1, width))
        self.enter = nn.Linear(shape[0] * patch_size**2, width)
        self.blocks = nn.ModuleList(Block(width, heads, text_width > 0) for _ in range(blocks))
        self.modulation = _zero_linear(width, 2 * width)
        self.leave = _zero_linear(width, shape[0] * patch_size**2)

    def forward(self, images: Tensor, time: Tensor, labels: Tensor, text: Text | None) -> Tensor:
        height, width, size = *images.shape[2:], self.patch_size
        padded = functional.pad(images, (0, -width % size, 0, -height % size))
        patches = functional.pixel_unshuffle(padded, size)
        hidden = self.enter(patches.flatten(2).mT) + self.positions
        condition = self.mix(self.time(time) + self.label(labels))[:, None]
        context = None if text is None else self._context(text)
        for block in self.blocks:
            hidden = block(hidden, condition, context)
        hidden = self.leave(_modulate(hidden, *self.modulation(condition).chunk(2, dim=2)))
        return functional.pixel_shuffle(hidden.mT.reshape_as(patches), size)[:, :, :height, :width]

    def _context(self, text: Text) -> Text:
        """Adds a learned token that is never masked. It is all that is left of dropped text."""
        null = self.null_token.expand(len(text.mask), -1, -1)
        states = torch.cat([null, self.text(text.states)], dim=1)
        return Text(states, functional.pad(text.mask, (1, 0), value=True))
