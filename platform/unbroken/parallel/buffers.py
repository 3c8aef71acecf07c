"""The rule for buffers that a forward pass changes, such as BatchNorm's statistics.

Every microbatch starts from the buffers that the step began with, and the step keeps those of
microbatch 0. With one microbatch per worker, that is what DistributedDataParallel does.
With `buffer_rule=mean`, floating-point buffers get their mean over the microbatches instead.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from unbroken import torch_private
from unbroken.parallel.gathered_sum import GatheredSum
from unbroken.parallel.gradients import GradientSum
from unbroken.parallel.group import WorkerGroup


def persistent_buffers(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """Each one's module and attribute, by name. The others can only be constants or caches."""
    return {
        f"{path}.{name}".lstrip("."): (module, name)
        for path, module in model.named_modules()
        for name, _ in module.named_buffers(recurse=False)
        if name not in torch_private.non_persistent_buffers(module)
    }


class Buffers:
    def __init__(
        self, model: nn.Module, group: WorkerGroup, rule: str = "first", in_rounds: bool = False
    ) -> None:
        self._group = group
        # Held by name, since a forward pass may replace a buffer's tensor.
        places = [
            place
            for place in persistent_buffers(model).values()
            if getattr(*place).layout == torch.strided
        ]
        self._places = sorted(places, key=lambda place: str(getattr(*place).dtype))
        self._at_start = [buffer.clone() for buffer in self._current()]
        self._after_first = [buffer.clone() for buffer in self._at_start]
        self._after_whole: list[Tensor] = []
        averages = rule == "mean" and any(buffer.is_floating_point() for buffer in self._at_start)
        self._mean = _MeanChange(self._at_start, group, in_rounds) if averages else None

    def _current(self) -> list[Tensor]:
        return [getattr(module, name).detach() for module, name in self._places]

    def begin(self) -> None:
        """Call it before a phase's microbatches."""
        if self._places:
            copy_all(self._at_start, self._current())
            self._after_whole = []
        if self._mean:
            self._mean.begin()

    def after_microbatch(self, microbatch: int, weight: float) -> None:
        if self._places:
            current = self._current()
            if microbatch == 0:
                copy_all(self._after_first, current)
            if self._mean:
                self._mean.add(microbatch, weight, current)
            copy_all(current, self._at_start)

    def after_whole_batch(self) -> None:
        """What a whole-batch loss has changed is kept under either rule. No microbatch sees it."""
        self._after_whole = [buffer.clone() for buffer in self._current()]
        self.restore()

    def restore(self) -> None:
        """Undo a forward pass that does not count, or that was interrupted."""
        if self._places:
            copy_all(self._current(), self._at_start)

    def exchange(self, shares: Sequence[range]) -> None:
        """Apply the rule, to get the values that `commit` will store."""
        if self._places:
            self._group.broadcast(self._after_first)
            if self._mean:
                self._mean.finish(shares, self._after_first)
            for new, old, kept in zip(
                self._after_whole, self._at_start, self._after_first, strict=False
            ):
                torch.where(new != old, new, kept, out=kept)

    def commit(self) -> None:
        """A skipped step does not call this, so no NaN gets in."""
        if self._places:
            copy_all(self._current(), self._after_first)


class _MeanChange:
    """Sums the microbatches' changes as gradients are summed, so a constant keeps every bit."""

    def __init__(self, at_start: list[Tensor], group: WorkerGroup, in_rounds: bool) -> None:
        self._at_start, self._group = at_start, group
        self._changes = {
            index: nn.Parameter(buffer.to(torch.promote_types(buffer.dtype, torch.float32)))
            for index, buffer in enumerate(at_start)
            if buffer.is_floating_point()
        }  # only their `grad` is used
        changes = list(self._changes.values())
        self._sum = GatheredSum(changes, group) if in_rounds else GradientSum(changes, group)

    def begin(self) -> None:
        self._sum.begin()

    def add(self, microbatch: int, weight: float, current: list[Tensor]) -> None:
        for index, change in self._changes.items():
            new, old = current[index].to(change.dtype), self._at_start[index]
            change.grad = ((new - old) * weight).where(new != old, 0)  # inf - inf would be NaN
        self._sum.collect(microbatch)

    def finish(self, shares: Sequence[range], into: list[Tensor]) -> None:
        self._sum.send(shares)
        for index, change in zip(self._changes, self._sum.finish(()), strict=True):
            old = self._at_start[index]
            into[index].copy_((old + change).where(change != 0, old))


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """One call for each dtype. Given a mixed list, CUDA launches a kernel for each tensor."""
    pairs = zip(targets, sources, strict=True)
    for _, alike in itertools.groupby(pairs, key=lambda pair: pair[0].dtype):
        into, out_of = zip(*alike, strict=True)
        torch_private.foreach_copy_(into, out_of)
