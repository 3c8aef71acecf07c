"""Summing the gradients of a step's microbatches, in flat buffers that every step reuses."""

import contextlib
import functools
import math
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor, nn

from unbroken.distributed.group import WorkerGroup
from unbroken.distributed.tree import TreeSum, subtrees_of

# x + -0.0 is x to the bit for every x, which is not true of +0.0.
_NO_GRADIENT = -0.0
# Kernels pick their code by alignment, so each view is aligned as a fresh tensor would be.
_ALIGNMENT = 16
HEADER_BYTES = 512  # that each worker can send to all the others along with its gradients

_Gradients = list[Tensor | None]  # one microbatch's gradients, as autograd left them


class _FlatBuffer:
    """Room for one gradient of every parameter: a flat tensor per dtype, and views shaped alike."""

    def __init__(self, weights: Sequence[nn.Parameter], group_size: int) -> None:
        lengths = {weights[0].dtype: group_size * HEADER_BYTES}
        offsets = []
        for weight in weights:
            offsets.append(lengths.get(weight.dtype, 0))
            lengths[weight.dtype] = offsets[-1] + _round_up(weight.numel(), _ALIGNMENT)
        self.tensors = {
            dtype: torch.zeros(_round_up(length, group_size), dtype=dtype, device=weights[0].device)
            for dtype, length in lengths.items()
        }
        first = self.tensors[weights[0].dtype]
        self.headers = first[: group_size * HEADER_BYTES].view(group_size, HEADER_BYTES)
        self.views = [
            self.tensors[weight.dtype].as_strided(weight.shape, _dense_strides(weight), offset)
            for weight, offset in zip(weights, offsets, strict=True)
        ]

    def paired_with(self, gradients: _Gradients) -> tuple[list[Tensor], list[Tensor]]:
        pairs = zip(self.views, gradients, strict=True)
        views = [view for view, gradient in pairs if gradient is not None]
        return views, [gradient for gradient in gradients if gradient is not None]


class GradientSum:
    """In each step: `begin`, then `collect` after each backward pass, `all_reduce` and `assign`."""

    def __init__(self, weights: Sequence[nn.Parameter], group: WorkerGroup) -> None:
        self._weights = weights
        self._group = group
        self._new_buffer = functools.partial(_FlatBuffer, weights, group.size)
        self._total = self._new_buffer()
        self._spare: list[_FlatBuffer] = []
        self.begin()

    def begin(self) -> None:
        self._tree = TreeSum[_FlatBuffer | _Gradients](self._add)
        self._spare = [flat for flat in self._spare if flat is not self._total] + [self._total]
        self.unused = set(range(len(self._weights)))  # parameters without a gradient so far
        for weight in self._weights:
            weight.grad = None

    def overlap(self, shares: Sequence[range]) -> None:
        """Let the exchange start in the last backward pass. `shares` are as for `all_reduce`."""

    def collect(self, microbatch: int) -> None:
        """Take the gradients that one backward pass left on the parameters."""
        gradients: _Gradients = []
        for weight in self._weights:
            gradient, weight.grad = weight.grad, None
            sparse = gradient is not None and gradient.is_sparse
            gradients.append(gradient.to_dense() if gradient is not None and sparse else gradient)
        self.unused = {index for index in self.unused if gradients[index] is None}
        # A right-hand leaf is added straight into its sibling, and needs no buffer of its own.
        has_sibling = microbatch % 2 == 1 and bool(self._tree.subtrees)
        self._tree.push(
            range(microbatch, microbatch + 1), gradients if has_sibling else self._store(gradients)
        )

    @contextlib.contextmanager
    def repeating(self) -> Iterator[None]:
        """Wrap a backward pass that repeats a microbatch, and must not add to the sum."""
        yield
        for weight in self._weights:
            weight.grad = None

    def all_reduce(self, shares: Sequence[range], header: Tensor) -> Tensor:
        """Finish the sum with the other workers. `shares` are the microbatches that each computed.

        Returns every worker's `header` as a row of bytes. A worker with no microbatch has no
        gradients to carry its header, so its row is zero.
        """
        mine = [flat for _, flat in self._tree.subtrees if isinstance(flat, _FlatBuffer)]
        # A byte plus zeros is that byte in any float type, so the sum also gathers the headers.
        for flat in mine:
            flat.headers.zero_()
        if mine:
            mine[0].headers[self._group.rank] = header
        owned = [subtrees_of(microbatches) for microbatches in shares]
        for dtype, total in self._total.tensors.items():
            self._group.finish_tree(owned, [flat.tensors[dtype] for flat in mine], total)
        self._spare += mine
        with self._group.exchanging():  # on a GPU, this is where a failed collective shows
            return self._total.headers.real.to("cpu", torch.uint8)

    def assign(self, unused: Collection[int]) -> list[Tensor]:
        """Set each parameter's `grad`. The `unused` get None, so that optimizers skip them."""
        if self._group.size == 1:
            self._tree.total()
        for index, (weight, view) in enumerate(zip(self._weights, self._total.views, strict=True)):
            weight.grad = None if index in unused else view
        return [view for index, view in enumerate(self._total.views) if index not in unused]

    def _store(self, gradients: _Gradients) -> _FlatBuffer:
        # `_total` is popped first, and sums go into the left operand, so it ends up with the root.
        flat = self._spare.pop() if self._spare else self._new_buffer()
        views, present = flat.paired_with(gradients)
        if present:
            torch._foreach_copy_(views, present)
        if len(present) < len(gradients):
            for view, gradient in zip(flat.views, gradients, strict=True):
                if gradient is None:
                    view.fill_(_NO_GRADIENT)
        return flat

    def _add(self, left: _FlatBuffer | _Gradients, right: _FlatBuffer | _Gradients) -> _FlatBuffer:
        assert isinstance(left, _FlatBuffer)
        if isinstance(right, _FlatBuffer):
            for dtype, flat in left.tensors.items():
                flat.add_(right.tensors[dtype])
            self._spare.append(right)
        elif any(gradient is not None for gradient in right):
            torch._foreach_add_(*left.paired_with(right))
        return left


class InPlaceGradients:
    """Replaces GradientSum for one microbatch on one worker, where no gradient need be copied."""

    def __init__(self, weights: Sequence[nn.Parameter]) -> None:
        self._weights = weights
        self.unused: set[int] = set()

    def begin(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def overlap(self, shares: Sequence[range]) -> None:
        """There is nobody to exchange with."""

    def collect(self, microbatch: int) -> None:
        """The gradients stay where autograd put them."""

    @contextlib.contextmanager
    def repeating(self) -> Iterator[None]:
        """The repeat's gradients replace their equals, as there may be no room for both."""
        self.begin()
        yield

    def assign(self, unused: Collection[int]) -> list[Tensor]:
        gradients, memories = [], set()
        for weight in self._weights:
            if (gradient := weight.grad) is None:
                continue
            # For GradientSum's bits, a gradient must be aligned and laid out as its weight is.
            # Two gradients may also share memory, which clipping would then scale twice.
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
    """The L2 norm, taken tensor by tensor so that a flat buffer does not change its bits."""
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
