"""The L2 norm of tensors that are spread over the workers, with bits that ignore the spread.

The squares are cut to integers on one scale, and integers add up alike in any order. Each square
loses less than 2⁻⁴⁰ of the largest.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from unbroken import torch_private
from unbroken.parallel.group import WorkerGroup

# Elements that are squared at a time: many for few launches on a GPU, or few for a CPU's cache.
_CHUNK_ON_GPUS, _CHUNK_ON_CPUS = 2**24, 2**16
_BITS = 21  # of a scaled value
_ROW = 2**20  # so many squares of those add up to less than 2⁶³
_LARGEST_EXPONENT = 126  # of a scale that fp32 can hold


def spread_norm(tensors: Sequence[Tensor], group: WorkerGroup) -> Callable[[], float]:
    """Start on the norm. The result reads it, which is when the host waits for a GPU.

    Each element must be among the `tensors` of exactly one worker.
    """
    flat = [tensor.reshape(-1) for tensor in tensors if tensor.numel()]
    flat = flat or [torch.zeros(1, device=group.device)]
    peak = group.gather_on_device(_peak(flat)).max()
    exponent = (_BITS - peak.frexp().exponent.long()).clamp(max=_LARGEST_EXPONENT)
    scale = ((exponent + 1023) << 52).view(torch.float64)  # 2**exponent, which pow might round
    size = _CHUNK_ON_GPUS if group.has_gpus else _CHUNK_ON_CPUS
    sums = torch.cat([_sums_of_squares(chunk, scale) for chunk in _chunks(flat, size)])
    # Their total may not fit in 64 bits, so the high and the low words are added apart.
    words = group.gather_on_device(torch.stack([sums >> 32, sums & 2**32 - 1]).sum(1)).sum(0)

    def read() -> float:
        if not math.isfinite(largest := peak.item()):
            return largest
        high, low = words.tolist()
        return math.sqrt((high << 32) + low) / scale.item()

    return read


def _peak(tensors: list[Tensor]) -> Tensor:
    if tensors[0].is_cpu:
        ends = [end for tensor in tensors for end in tensor.aminmax()]
    else:  # in one launch
        ends = list(torch_private.foreach_norm(tensors, math.inf))
    return torch.stack(ends).abs().max().double()


def _chunks(tensors: list[Tensor], size: int) -> Iterator[Tensor]:
    """Their elements, at most `size` at a time. Small tensors of one dtype are joined."""
    pieces: list[Tensor] = []
    length = 0
    for piece in (piece for tensor in tensors for piece in tensor.split(size)):
        if pieces and (length + len(piece) > size or piece.dtype != pieces[0].dtype):
            yield torch.cat(pieces) if len(pieces) > 1 else pieces[0]
            pieces, length = [], 0
        pieces.append(piece)
        length += len(piece)
    yield torch.cat(pieces)


def _sums_of_squares(chunk: Tensor, scale: Tensor) -> Tensor:
    squares = (chunk.to(torch.promote_types(chunk.dtype, torch.float32)) * scale).square_()
    if len(squares) <= _ROW:
        return squares.sum(0, keepdim=True, dtype=torch.int64)
    rows = torch.nn.functional.pad(squares, (0, -len(squares) % _ROW)).view(-1, _ROW)
    return rows.sum(1, dtype=torch.int64)
