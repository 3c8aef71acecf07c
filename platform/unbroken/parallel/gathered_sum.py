"""Summing small gradients in the tree's order, however the microbatches are dealt to workers."""

from collections.abc import Collection, Sequence

from torch import Tensor, nn

from unbroken.determinism.tree import TreeSum
from unbroken.parallel.group import WorkerGroup

_Gradients = list[Tensor | None]


class GatheredSum:
    """Used like GradientSum. Every worker gets every microbatch's gradients, and adds them up."""

    def __init__(self, weights: Sequence[nn.Parameter], group: WorkerGroup) -> None:
        self._weights, self._group = weights, group
        self._of_microbatch: dict[int, _Gradients] = {}

    def begin(self) -> None:
        self._of_microbatch = {}

    def collect(self, microbatch: int) -> None:
        self._of_microbatch[microbatch] = [weight.grad for weight in self._weights]
        for weight in self._weights:
            weight.grad = None

    def all_reduce(self, shares: Sequence[range], header: Tensor) -> None:
        if self._weights:
            everyone = self._group.gather(self._on_host())
            self._of_microbatch = {n: each for theirs in everyone for n, each in theirs.items()}

    def assign(self, unused: Collection[int]) -> list[Tensor]:
        """A weight that no microbatch gave a gradient keeps None."""
        if not self._weights:
            return []
        tree = TreeSum[_Gradients](lambda left, right: list(map(_add, left, right)))
        for number, gradients in sorted(self._on_host().items()):
            tree.push(range(number, number + 1), gradients)
        for weight, total in zip(self._weights, tree.total(), strict=True):
            weight.grad = None if total is None else total.to(weight.device, copy=True)
        return [weight.grad for weight in self._weights if weight.grad is not None]

    def _on_host(self) -> dict[int, _Gradients]:
        return {
            number: [None if each is None else each.detach().cpu() for each in gradients]
            for number, gradients in self._of_microbatch.items()
        }


def _add(left: Tensor | None, right: Tensor | None) -> Tensor | None:
    return right if left is None else left if right is None else left + right
