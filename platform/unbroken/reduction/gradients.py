"""Summing the gradients of a step's pieces, in flat buffers that are reused from step to step."""

import math
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from unbroken.reduction import messages
from unbroken.reduction.team import Team, talking
from unbroken.reduction.tree import TreeSum, subtrees_of

T = TypeVar("T")

# Stands for "no gradient". x + -0.0 is x to the bit for every x, which is not true of +0.0.
_NOTHING = -0.0
# Kernels choose their code by alignment, so views start where a fresh tensor would.
_ALIGNMENT = 16
_SLOT = 512  # bytes of each worker's message that travel with the gradients

_Loose = list[Tensor | None]  # one piece's gradients, as autograd left them


class _Flat:
    """Room for one gradient of every parameter: a flat tensor per dtype, and views shaped alike."""

    def __init__(self, weights: Sequence[nn.Parameter], team_size: int) -> None:
        lengths = {weights[0].dtype: team_size * _SLOT}
        offsets = []
        for weight in weights:
            offsets.append(lengths.get(weight.dtype, 0))
            lengths[weight.dtype] = offsets[-1] + _round_up(weight.numel(), _ALIGNMENT)
        self.tensors = {
            dtype: torch.zeros(_round_up(length, team_size), dtype=dtype, device=weights[0].device)
            for dtype, length in lengths.items()
        }
        self.slots = self.tensors[weights[0].dtype][: team_size * _SLOT].view(team_size, _SLOT)
        self.views = [
            self.tensors[weight.dtype].as_strided(weight.shape, _dense_strides(weight), offset)
            for weight, offset in zip(weights, offsets, strict=True)
        ]

    def paired_with(self, gradients: _Loose) -> tuple[list[Tensor], list[Tensor]]:
        pairs = zip(self.views, gradients, strict=True)
        views = [view for view, gradient in pairs if gradient is not None]
        return views, [gradient for gradient in gradients if gradient is not None]


class GradientSum:
    """In each step: `begin`, then `collect` after each backward pass, `exchange` and `assign`."""

    def __init__(self, weights: Sequence[nn.Parameter], team: Team) -> None:
        self._weights = weights
        self._team = team
        self._total = _Flat(weights, team.size)
        self._spare: list[_Flat] = []
        self.begin()

    def begin(self) -> None:
        self._tree = TreeSum[_Flat | _Loose](self._add)
        self._spare = [flat for flat in self._spare if flat is not self._total] + [self._total]
        self._unused = set(range(len(self._weights)))  # those that no piece gave a gradient
        for weight in self._weights:
            weight.grad = None

    def collect(self, piece: int) -> None:
        """Take the gradients that one backward pass left on the parameters."""
        gradients: _Loose = []
        for weight in self._weights:
            gradient, weight.grad = weight.grad, None
            sparse = gradient is not None and gradient.is_sparse
            gradients.append(gradient.to_dense() if gradient is not None and sparse else gradient)
        self._unused = {index for index in self._unused if gradients[index] is None}
        # A right-hand leaf is added straight into its sibling, and needs no buffer of its own.
        has_sibling = piece % 2 == 1 and bool(self._tree.subtrees)
        self._tree.push(
            range(piece, piece + 1), gradients if has_sibling else self._store(gradients)
        )

    def exchange(self, shares: Sequence[range], message: T) -> list[T]:
        """Finish the tree with the other workers, and return everyone's `message`.

        `shares` are the pieces that each computed.
        """
        if self._team.size == 1:
            self._tree.total()
            return [message]
        mine = [flat for _, flat in self._tree.subtrees if isinstance(flat, _Flat)]
        # A byte plus zeros is that byte in any float type, so the sum also gathers the messages.
        for flat in mine:
            flat.slots.zero_()
        if mine:
            mine[0].slots[self._team.rank] = messages.pack((message, self._unused), _SLOT)
        owned = [subtrees_of(pieces) for pieces in shares]
        for dtype, total in self._total.tensors.items():
            self._team.finish_tree(owned, [flat.tensors[dtype] for flat in mine], total)
        self._spare += mine
        with talking():  # on a GPU, this is where a failed collective shows
            slots = self._total.slots.real.to("cpu", torch.uint8)
        # A message may be too long, and a worker with no piece has nothing to carry it.
        everyone = messages.unpack(slots) or self._team.gather((message, self._unused))
        self._unused = set.intersection(*(unused for _, unused in everyone))
        return [message for message, _ in everyone]

    def assign(self) -> list[Tensor]:
        """Hand the sum to the parameters. Unused ones get None, so optimizers skip them."""
        for index, (weight, view) in enumerate(zip(self._weights, self._total.views, strict=True)):
            weight.grad = None if index in self._unused else view
        return [view for index, view in enumerate(self._total.views) if index not in self._unused]

    def _store(self, gradients: _Loose) -> _Flat:
        # `_total` is taken first and sums flow leftwards, so the root ends up in it.
        flat = self._spare.pop() if self._spare else _Flat(self._weights, self._team.size)
        views, present = flat.paired_with(gradients)
        if present:
            torch._foreach_copy_(views, present)
        if len(present) < len(gradients):
            for view, gradient in zip(flat.views, gradients, strict=True):
                if gradient is None:
                    view.fill_(_NOTHING)
        return flat

    def _add(self, left: _Flat | _Loose, right: _Flat | _Loose) -> _Flat:
        assert isinstance(left, _Flat)
        if isinstance(right, _Flat):
            for dtype, flat in left.tensors.items():
                flat.add_(right.tensors[dtype])
            self._spare.append(right)
        elif any(gradient is not None for gradient in right):
            torch._foreach_add_(*left.paired_with(right))
        return left


class LoneGradient:
    """In place of a GradientSum where there is one piece and one worker, and so nothing to add."""

    def __init__(self, weights: Sequence[nn.Parameter]) -> None:
        self._weights = weights

    def begin(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def collect(self, piece: int) -> None:
        """The gradients stay where autograd put them."""

    def exchange(self, shares: Sequence[range], message: T) -> list[T]:
        return [message]

    def assign(self) -> list[Tensor]:
        gradients, memories = [], set()
        for weight in self._weights:
            if (gradient := weight.grad) is None:
                continue
            # Like a GradientSum's, it must be aligned, and laid out as its weight is. Autograd
            # may also give two weights views of one tensor, which would be scaled twice.
            if (
                gradient.is_sparse
                or gradient.storage_offset()
                or gradient.data_ptr() in memories
                or gradient.stride() != weight.stride()
            ):
                weight.grad = gradient = torch.empty_like(weight).copy_(gradient.to_dense())
            memories.add(gradient.data_ptr())
            gradients.append(gradient)
        return gradients


def joint_norm(gradients: Sequence[Tensor]) -> float:
    """Tensor by tensor, so that it does not matter whether they lie in a flat buffer."""
    by_dtype: dict[torch.dtype, list[Tensor]] = {}
    for gradient in gradients:
        by_dtype.setdefault(gradient.dtype, []).append(gradient)
    norms: list[float] = []
    for dtype, alike in by_dtype.items():
        wider = torch.float32 if dtype.itemsize < 4 else None
        found = torch._foreach_norm(alike, 2, dtype=wider)
        norms += map(Tensor.item, found) if alike[0].is_cpu else torch.stack(found).tolist()
    return math.hypot(*norms)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _dense_strides(weight: Tensor) -> tuple[int, ...]:
    """Fused optimizers need a gradient laid out like its parameter, channels-last included."""
    return torch.empty_like(weight, device="meta").stride()
