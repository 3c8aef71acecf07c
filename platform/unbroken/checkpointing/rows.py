"""A tensor that is split among workers along its first axis, as it stands in a state dict."""

from collections.abc import Callable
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
