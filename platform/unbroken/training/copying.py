"""Copying a model's layers and attributes, without the memory of its weights."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from unbroken import torch_private


def can_share(weight: Any, wanted: Any) -> bool:
    """Whether the weight is frozen, and has the `wanted` values."""
    # Not isinstance, which is also true of tensors that only wrap others, as torchao's do.
    if not issubclass(type(weight), nn.Parameter) or not isinstance(wanted, Tensor):
        return False
    if weight.requires_grad or weight.layout != torch.strided or weight.is_quantized:
        return False
    # An EMA differs from a weight that before_step has frozen since the run began.
    return wanted.data_ptr() == weight.data_ptr() or weight.equal(wanted.to(weight.device))


def alias_of(weight: Tensor, values: Tensor, requires_grad: bool) -> Any:
    """Another parameter on the same memory, so that `model.half()` would change only the copy."""
    alias = torch_private.make_subclass(type(weight), values.data, requires_grad)
    vars(alias).update(vars(weight))
    return alias


def copy_of_model(
    model: nn.Module, shared: dict[int, Any], shares_tensors: bool = False
) -> nn.Module:
    """Like deepcopy, but what a layer keeps and cannot be copied, such as a lock, is shared too."""
    with _DetachingCopies(shares_tensors):
        with contextlib.suppress(Exception):  # pickling's hooks raise all kinds
            return copy.deepcopy(model, dict(shared))
        modules = list(model.modules())
        known = {id(each): each for each in (*modules, *model.parameters(), *model.buffers())}
        kept = (value for module in modules for value in vars(module).values())
        uncopyable = {id(value): value for value in _uncopyable(kept, known | shared)}
        return copy.deepcopy(model, shared | uncopyable)


def _uncopyable(values: Iterable[Any], known: dict[int, Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, dict | list | tuple) and id(value) not in known:
            known[id(value)] = value
            yield from _uncopyable(value.values() if isinstance(value, dict) else value, known)
            continue
        size = len(known)
        try:
            copy.deepcopy(value, known)
        except Exception:  # noqa: BLE001
            while len(known) > size:  # forget the half-made copies
                known.popitem()
            yield value


class _DetachingCopies(TorchFunctionMode):
    """deepcopy refuses a computed tensor, such as an auxiliary loss that a layer has kept."""

    def __init__(self, shares_tensors: bool) -> None:
        super().__init__()
        self._shares_tensors = shares_tensors

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__deepcopy__ and self._shares_tensors:
            return args[0].detach()
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **(kwargs or {}))
