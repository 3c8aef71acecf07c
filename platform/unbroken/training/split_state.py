"""Finding the entries of a state's parts that belong to a split weight."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from unbroken.checkpointing.rows import Rows
from unbroken.checkpointing.state_dicts import plain_state_dict
from unbroken.parallel.sharding.layout import Layout
from unbroken.torch_private import tree_map
from unbroken.training.optimizers import weights_of

_THE_MODELS_OWN = ("model", "iterate")


class SplitState:
    """Each method takes a part's name, and the state dict that the part itself gives or takes."""

    def __init__(
        self,
        model: nn.Module,
        layout: Layout,
        optimizers: Mapping[str, Optimizer],
        emas: list[str],
        has_teacher: bool,
    ) -> None:
        # The parts that a worker holds wherever it holds the weight.
        self._with_the_model = (*_THE_MODELS_OWN, *emas[:has_teacher])
        self._layout, self._optimizers = layout, optimizers
        named = plain_state_dict(model, keep_vars=True) if layout.rows else {}
        split = {n: w for n, w in named.items() if isinstance(w, Tensor) and w in layout.rows}
        # For each part, the split weight that each key of its entries stands for.
        self._weights: dict[str, Mapping[Any, Tensor]] = dict.fromkeys(
            (*_THE_MODELS_OWN, "master", *emas), split
        )
        for part, optimizer in optimizers.items():
            held = enumerate(weights_of([optimizer]))
            self._weights[part] = {index: w for index, w in held if w in layout.rows}

    def with_rows(self, part: str, state: Any) -> Any:
        """With this worker's `Rows` in the place of each split tensor."""
        return self._edited(part, state, lambda w, entry: self._as_rows(part, w, entry))

    def only_rows(self, part: str, state: Any) -> Any:
        """Like `with_rows`, but without what rank 0 holds too."""
        if not (weights := self._weights.get(part)):
            return {}
        entries = self._entries(part, self.with_rows(part, state)).items()
        own = {k: entry for k, entry in entries if k in weights and self._layout.rows[weights[k]]}
        return {"state": own} if part in self._optimizers else own

    def replicated(self, part: str, state: Any) -> Any:
        """What every worker holds alike."""
        return state if self._is_whole(part) else self._edited(part, state, lambda w, entry: None)

    def loadable(self, part: str, state: Any) -> Any:
        """Of what was read with `rows_needed`. An optimizer gets no entry that is another's."""
        if part not in self._optimizers or self._layout.splits_weights:
            return state
        return self._edited(part, state, lambda w, entry: entry if self._layout.rows[w] else None)

    def rows_needed(self, part: str, path: tuple[Any, ...], shape: tuple[int, ...]) -> range | None:
        keys = path[1:] if part in self._optimizers and path[:1] == ("state",) else path
        weight = self._weights.get(part, {}).get(keys[0]) if keys else None
        if weight is None or not shape or self._is_whole(part):
            return None
        rows = self._layout.rows[weight]
        if part in self._optimizers and not self._layout.splits_weights:
            return None if rows else rows  # its state may have any shape, and has one owner
        # A tensor of another shape is read whole, so that loading it fails.
        return rows if shape == self._layout.shapes[weight] else None

    def _is_whole(self, part: str) -> bool:
        return part in self._with_the_model and not self._layout.splits_weights

    def _as_rows(self, part: str, weight: Tensor, entry: Any) -> Any:
        def as_rows(leaf: Any) -> Any:
            if not (isinstance(leaf, Tensor) and leaf.ndim):
                return leaf
            if part in self._optimizers and not self._layout.splits_weights:
                return Rows(leaf, 0, len(leaf))
            return self._layout.as_rows(weight, leaf)

        return tree_map(as_rows, entry)

    def _entries(self, part: str, state: Any) -> Any:
        return state["state"] if part in self._optimizers else state

    def _edited(self, part: str, state: Any, edit: Callable[[Tensor, Any], Any]) -> Any:
        """A copy with the entry of each split weight edited, or left out where that gives None."""
        if not (weights := self._weights.get(part)):
            return state
        entries = copy.copy(self._entries(part, state))  # this keeps a model's `_metadata`
        for key in entries.keys() & weights.keys():
            entries[key] = edit(weights[key], entries[key])
            if entries[key] is None:
                del entries[key]
        return {**state, "state": entries} if part in self._optimizers else entries
