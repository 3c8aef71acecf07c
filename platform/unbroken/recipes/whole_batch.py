"""A loss in two halves: `encode_microbatch` gives rows, and `whole_batch_loss` takes them all."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unbroken.errors import InputError

ENCODER = "encode_microbatch"
HOOKS = (ENCODER, "whole_batch_loss")


class Column(NamedTuple):
    """One of the tensors that `encode_microbatch` returns, apart from its rows."""

    row_shape: tuple[int, ...]
    dtype: torch.dtype


class Encoded(NamedTuple):
    tensors: list[Tensor]
    is_tuple: bool

    @classmethod
    def checked(cls, returned: Any, device: torch.device, examples: int | None = None) -> "Encoded":
        is_tuple = isinstance(returned, tuple | list)
        tensors = list(returned) if is_tuple else [returned]
        if not tensors or not all(isinstance(each, Tensor) for each in tensors):
            other = next((each for each in tensors if not isinstance(each, Tensor)), returned)
            raise InputError(
                "encode_microbatch() must return a tensor or a tuple of tensors, "
                f"not a {type(other).__name__}."
            )
        for each in tensors:
            if not each.ndim or len(each) != (examples or len(tensors[0])):
                raise InputError(
                    f"encode_microbatch() returned the shape {tuple(each.shape)}, but each tensor "
                    f"needs a row for each example{f', here {examples}' if examples else ''}. "
                    "Return two views as two tensors, and use a temperature in whole_batch_loss()."
                )
        return cls([each.to(device) for each in tensors], is_tuple)

    @property
    def columns(self) -> list[Column]:
        return [Column(tuple(each.shape[1:]), each.dtype) for each in self.tensors]

    def as_returned(self) -> Any:
        return tuple(self.tensors) if self.is_tuple else self.tensors[0]


def require_alike(microbatches: Sequence[list[Column]]) -> None:
    def shown(columns: list[Column]) -> str:
        return ", ".join(f"{shape} in {dtype}" for shape, dtype in columns)

    for other in (columns for columns in microbatches if columns != microbatches[0]):
        raise InputError(
            f"encode_microbatch() gave rows of {shown(microbatches[0])} for one microbatch and of "
            f"{shown(other)} for another, which cannot be joined. Pool them, or pad to one length."
        )


def concatenated(parts: Sequence[Encoded]) -> Encoded:
    require_alike([part.columns for part in parts])
    columns = zip(*(part.tensors for part in parts), strict=True)
    return Encoded([torch.cat(column) for column in columns], parts[0].is_tuple)


def encode(recipe: Any, model: Any, batch: Any, examples: int | None = None) -> Encoded:
    return Encoded.checked(recipe.encode_microbatch(model, batch), recipe.device, examples)


def loss_in_one_pass(self: Any, model: Any, batch: Any) -> Any:
    """The `loss` of a recipe that has the two hooks."""
    return self.whole_batch_loss(model, encode(self, model, batch).as_returned())


def is_whole_batch(loss: Any) -> bool:
    """Of a recipe's `loss`, bound or not."""
    return getattr(loss, "__func__", loss) is loss_in_one_pass


def mean_of_rows(recipe: Any, model: Any, batch: Any) -> Tensor:
    """A mean over the examples if each row depends on its own example alone."""
    return _mean_size(encode(recipe, model, batch))


def loss_of_sample(recipe: Any, model: Any, batch: Any) -> Any:
    """What a check computes from one microbatch: a value that depends on both hooks.

    The rows are repeated, since the loss may need more than a microbatch has. Equal rows can make
    it a constant, so their size is added.
    """
    rows, size = encode(recipe, model, batch), recipe.settings.batch_size
    whole = concatenated([rows] * -(-size // len(rows.tensors[0])))
    whole = whole._replace(tensors=[each[:size] for each in whole.tensors])
    returned = recipe.whole_batch_loss(model, whole.as_returned())
    return (returned if isinstance(returned, Tensor) else returned["loss"]) + _mean_size(rows)


def _mean_size(rows: Encoded) -> Tensor:
    """Not of squares, whose mean is the same for anything that comes out of a norm layer."""
    floats = (each for each in rows.tensors if each.is_floating_point() and each.numel())
    sizes = (
        each.abs().mean(dtype=torch.promote_types(each.dtype, torch.float32)) for each in floats
    )
    return functools.reduce(torch.add, sizes, rows.tensors[0].new_zeros((), dtype=torch.float32))
