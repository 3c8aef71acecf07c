"""Where each gradient lies: in one of a few flat tensors, which are exchanged one by one."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# A smaller bucket can leave sooner, but each costs a collective's latency.
BUCKET_BYTES = 25 * 2**20
# The last bucket leaves when the backward pass is over, so a GPU has nothing to do meanwhile.
_LAST_BUCKET_BYTES_ON_GPUS = 2**20
# Kernels pick their code by alignment, so each view is aligned as a fresh tensor would be.
_ALIGNMENT = 16


class Bucket(NamedTuple):
    dtype: torch.dtype
    offsets: dict[int, int]  # of its weights, by their index
    length: int


def plan_buckets(weights: Sequence[Tensor]) -> list[Bucket]:
    """In the order of sending: the last weights first, as a backward pass usually reaches them.

    Each number is added by itself, so the buckets change no bit.
    """
    buckets: list[Bucket] = []
    filling: dict[torch.dtype, int] = {}
    for index, weight in enumerate(weights):
        dtype, length = weight.dtype, _round_up(weight.numel(), _ALIGNMENT)
        place = filling.get(dtype)
        limit = _LAST_BUCKET_BYTES_ON_GPUS if place == 0 and not weight.is_cpu else BUCKET_BYTES
        if place is None or (buckets[place].length + length) * dtype.itemsize > limit:
            place = filling[dtype] = len(buckets)
            buckets.append(Bucket(dtype, {}, 0))
        _, offsets, used = buckets[place]
        offsets[index] = used
        buckets[place] = Bucket(dtype, offsets, used + length)
    return buckets[::-1]


class GradientBuffer:
    """Room for one gradient of every weight: a flat tensor per bucket, and views shaped alike."""

    def __init__(self, weights: Sequence[Tensor], buckets: Sequence[Bucket], workers: int) -> None:
        self.tensors = [
            torch.zeros(_round_up(length or 1, workers), dtype=dtype, device=weights[0].device)
            for dtype, _, length in buckets
        ]
        views = {
            index: flat.as_strided(weights[index].shape, _dense_strides(weights[index]), offset)
            for bucket, flat in zip(buckets, self.tensors, strict=True)
            for index, offset in bucket.offsets.items()
        }
        self.views = [views[index] for index in range(len(weights))]


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _dense_strides(weight: Tensor) -> tuple[int, ...]:
    """Fused optimizers need a gradient laid out like its parameter, channels-last included."""
    return torch.empty_like(weight, device="meta").stride()
