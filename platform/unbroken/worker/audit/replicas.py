"""Comparing the workers' copies of the state."""

import math

import torch
from torch import Tensor

from unbroken.determinism.digests import checksums, is_plain, leaves, name_of
from unbroken.parallel.group import WorkerGroup
from unbroken.training.state import State
from unbroken.worker.audit.comparison import Difference, compare


class Replicas:
    """This worker's weights, buffers, EMAs and optimizer state, as far as they are not split."""

    def __init__(self, state: State, group: WorkerGroup) -> None:
        self._group = group
        found: dict[tuple[object, ...], tuple[str, Tensor]] = {}
        parts = state.replicated_parts()
        if not state.recipe_is_replicated:
            del parts["recipe"]
        for part, values in parts.items():
            for path, leaf in leaves(values):
                if isinstance(leaf, Tensor) and is_plain(leaf) and leaf.numel():
                    # Each EMA repeats the model's buffers and frozen weights.
                    place = leaf.device, leaf.data_ptr(), leaf.shape
                    found.setdefault(place, (name_of(part, path), leaf))
        self._tensors = dict(found.values())

    def compare(self) -> Difference | None:
        difference = compare(self._group, [checksums(self._tensors)])
        if difference is None or len(difference.suspects) < self._group.size:
            return difference
        # With no majority, note the element that differs most. A second try shows its true value.
        mine = self._values(difference.name)
        first, gap = self._group.from_rank_0(mine), (0.0, 0)
        if len(mine) == len(first) > 0:
            gaps = (mine - first).abs().nan_to_num(math.inf).where(mine != first, 0)
            gap = float(gaps.max()), int(gaps.argmax())
        element = max(self._group.gather(gap))[1]
        value = float(mine[element]) if element < len(mine) else math.nan
        return difference.with_values(element, self._group.gather(value))

    def truth(self, difference: Difference) -> object:
        """What the clues of an earlier difference at this step should have been."""
        if difference.element is None or difference.element >= len(self._values(difference.name)):
            return None
        return float(self._values(difference.name)[difference.element])

    def _values(self, name: str) -> Tensor:
        return self._tensors.get(name, torch.empty(0)).detach().cpu().flatten().real.double()
