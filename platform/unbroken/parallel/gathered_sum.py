"""Summing small gradients in the tree's order, however the microbatches are dealt to workers."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from unbroken.determinism.microbatches import in_order
from unbroken.determinism.tree import TreeSum
from unbroken.parallel.gradients import NO_GRADIENT
from unbroken.parallel.group import WorkerGroup


class GatheredSum:
    """Used like GradientSum. Every worker gets every microbatch's gradients, and adds them up."""

    def __init__(self, weights: Sequence[nn.Parameter], group: WorkerGroup) -> None:
        self._weights, self._group = weights, group
        self._by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for weight in weights:
            self._by_dtype.setdefault(weight.dtype, []).append(weight)
        self.begin()

    def begin(self) -> None:
        self._rows: dict[torch.dtype, list[Tensor]] = {dtype: [] for dtype in self._by_dtype}
        self._totals: dict[Tensor, Tensor] = {}

    def collect(self, microbatch: int) -> None:
        for dtype, alike in self._by_dtype.items():
            self._rows[dtype].append(_take_gradients(alike))

    def send(self, shares: Sequence[range]) -> None:
        for dtype, alike in self._by_dtype.items():
            mine, sizes = self._rows[dtype], [weight.numel() for weight in alike]
            padding = [alike[0].new_zeros(sum(sizes))] * (max(map(len, shares)) - len(mine))
            everyone = self._group.gather_on_device(torch.stack(mine + padding))
            rows = (row for rank, own in enumerate(shares) for row in everyone[rank, : len(own)])
            tree = TreeSum[Tensor](torch.add)
            for number, row in enumerate(in_order(rows, shares)):
                tree.push(range(number, number + 1), row)
            self._totals.update(zip(alike, tree.total().split(sizes), strict=True))

    def finish(self, unused: Collection[int]) -> list[Tensor]:
        for index, weight in enumerate(self._weights):
            weight.grad = None if index in unused else self._totals[weight].view_as(weight).clone()
        return [weight.grad for weight in self._weights if weight.grad is not None]


def _take_gradients(weights: Sequence[Tensor]) -> Tensor:
    """Move their gradients into one flat tensor."""
    gradients = []
    for weight in weights:
        gradient = torch.full_like(weight, NO_GRADIENT) if weight.grad is None else weight.grad
        gradients.append(gradient.detach().flatten())
        weight.grad = None
    return torch.cat(gradients)
