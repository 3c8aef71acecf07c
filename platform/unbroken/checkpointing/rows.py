"""A tensor that is split among workers along its first axis, as it stands in a state dict."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # `status` reads manifests without waiting for torch
    from torch import Tensor


@dataclass(frozen=True)
class Rows:
    """One worker's share, `whole[start : start + len(values)]`. It may be all of it, or nothing."""

    values: "Tensor"
    start: int
    length: int  # of the whole tensor's first axis

    @property
    def shape(self) -> tuple[int, ...]:
        return self.length, *self.values.shape[1:]


# Takes a part's name, the keys that lead to a tensor in it, and the tensor's whole shape.
# Gives the rows that a worker needs of it, or None for all.
Selection = Callable[[str, tuple[Any, ...], tuple[int, ...]], range | None]


def map_leaves(
    state: Any, change: Callable[[tuple[Any, ...], Any], Any], path: tuple[Any, ...] = ()
) -> Any:
    """A copy of nested dicts, lists and tuples, with `change(path, leaf)` for each leaf."""
    if isinstance(state, dict):
        changed = copy(state)  # keeps the type, and a state dict's `_metadata`
        for key, value in state.items():
            changed[key] = map_leaves(value, change, (*path, key))
        return changed
    if type(state) in (list, tuple):
        return type(state)(map_leaves(item, change, (*path, i)) for i, item in enumerate(state))
    return change(path, state)


def select_rows(part: str, state: Any, select: Selection) -> Any:
    """`state` with each dense tensor cut to the selected rows. Tied tensors stay tied."""
    import torch

    cut: dict[tuple[int, range], Tensor] = {}

    def selected(path: tuple[Any, ...], leaf: Any) -> Any:
        if not (isinstance(leaf, torch.Tensor) and leaf.ndim and leaf.layout == torch.strided):
            return leaf
        rows = select(part, path, tuple(leaf.shape))
        if rows is None or rows == range(len(leaf)):
            return leaf
        if (id(leaf), rows) not in cut:  # a copy, since a view would keep all rows in memory
            cut[id(leaf), rows] = leaf[rows.start : rows.stop].clone()
        return cut[id(leaf), rows]

    return map_leaves(state, selected)
