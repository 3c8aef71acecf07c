"""The L2 norm of tensors that are spread over the workers, with bits that ignore the spread.

The squares are cut to integers on one scale, and integers add up alike in any order. Each square
loses less than 2⁻⁴⁰ of the largest.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from unbroken.parallel.group import WorkerGroup

_CHUNK, _CHUNK_IN_CACHE = 2**20, 2**16  # for a GPU and for a CPU. They change no bit.
_BITS = 21  # of a scaled value, so that the squares of a chunk add up to less than 2⁶³
_LARGEST_EXPONENT = 126  # of a scale that fp32 can hold


def spread_norm(tensors: Sequence[Tensor], group: WorkerGroup) -> float:
    """Each element must be among the `tensors` of exactly one worker."""
    flat = [tensor.reshape(-1) for tensor in tensors if tensor.numel()]
    ends = [end.double() for tensor in flat for end in tensor.aminmax()]
    peaks = group.gather(torch.stack(ends).abs().max().item() if ends else 0.0)
    if not all(map(math.isfinite, peaks)):
        return math.nan if any(map(math.isnan, peaks)) else math.inf
    scale = 2.0 ** min(_BITS - math.frexp(max(peaks))[1], _LARGEST_EXPONENT)
    sums = [
        (_widened(chunk) * scale).square_().sum(dtype=torch.int64)
        for tensor in flat
        for chunk in tensor.split(_CHUNK_IN_CACHE if tensor.is_cpu else _CHUNK)
    ]
    return math.sqrt(sum(group.gather(sum(torch.stack(sums).tolist()) if sums else 0))) / scale


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
