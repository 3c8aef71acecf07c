"""A copy of the model to evaluate, so that a validation or a preview cannot affect training."""

import contextlib
import copy
import functools
import gc
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from unbroken import torch_private
from unbroken.checkpointing.state_dicts import load_plain_state_dict, plain_state_dict
from unbroken.errors import InputError
from unbroken.parallel.sharding.layout import Layout
from unbroken.recipes.setup import Setup

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# In-place methods and operators, and the usual ways to get at a parameter's memory.
_WAYS_TO_WRITE = re.compile(r"data|detach|[a-z]\w*_|__(i(add|sub|mul|truediv|pow)|setitem)__")

_copies: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class FrozenWeightChanged(InputError):
    """An evaluation wrote to a weight that it shares with training, so the state is spoilt."""


@contextlib.contextmanager
def model_with(setup: Setup, weights: Mapping[str, Any], layout: Layout) -> Iterator[nn.Module]:
    """The model in eval mode, with `weights`. Its frozen weights are the training model's memory.

    A fresh copy has the model's current attributes, and takes no memory between uses.
    Under a layout that splits any weight, all workers must enter alike.
    """
    named = plain_state_dict(setup.model, keep_vars=True)
    split = {name: w for name, w in named.items() if isinstance(w, Tensor) and w in layout.rows}
    weights = copy.copy(weights) if split else weights
    rows = {weight: layout.own(weight) for weight in layout.rows}
    for name, weight in split.items():
        rows[weight] = cast(Any, weights)[name] = layout.own(weight, weights[name])
    shards = {w: _alias(w, values.to(w.dtype), w.requires_grad) for w, values in rows.items()}
    frozen = {n: w for n, w in named.items() if n not in split and _can_share(w, weights.get(n))}
    aliases = {id(weight): _alias(weight, weight, False) for weight in frozen.values()}
    shared = {id(weight): shard for weight, shard in shards.items()} | aliases
    # A hook of the model may be a method of the recipe.
    model = _copy(setup.model, {**shared, id(setup.recipe): setup.recipe})
    _copies.add(model)
    load_plain_state_dict(model, weights)
    for alias in aliases.values():
        alias.__class__ = _copy_on_write(alias.__class__)
    checksums, modes = _checksums(frozen), {each: each.training for each in setup.model.modules()}
    try:
        with layout.whole(model, shards), setup.reads.evaluating():
            yield model.eval()
    finally:
        for layer, mode in modes.items():  # the recipe may have kept the model that trains
            layer.training = mode
        for name, checksum in _checksums(frozen).items():
            if checksum != checksums[name]:
                raise FrozenWeightChanged(
                    f"A validation or a preview changed the frozen weight {name}, which it shares "
                    "with training. Change it on copy.deepcopy(model)."
                )


@contextlib.contextmanager
def copies_freed() -> Iterator[None]:
    """Decorates a function that uses `model_with`.

    A copy that refers to itself, as through a hook, would hold a model's memory until Python
    happened to collect it.
    """
    yield
    if _copies:
        _copies.clear()
        gc.collect()


def _can_share(weight: Any, wanted: Any) -> bool:
    # Not isinstance, which is also true of tensors that only wrap others, as torchao's do.
    if not issubclass(type(weight), nn.Parameter) or not isinstance(wanted, Tensor):
        return False
    if weight.requires_grad or weight.layout != torch.strided or weight.is_quantized:
        return False
    # An EMA differs from a weight that before_step has frozen since the run began.
    return wanted.data_ptr() == weight.data_ptr() or weight.equal(wanted.to(weight.device))


def _alias(weight: Tensor, values: Tensor, requires_grad: bool) -> Any:
    """Another parameter on the same memory, so that `model.half()` would change only the copy."""
    alias = torch_private.make_subclass(type(weight), values.data, requires_grad)
    vars(alias).update(vars(weight))
    return alias


@functools.cache
def _copy_on_write(base: Any) -> Any:
    """A subclass that takes its own memory when one of `_WAYS_TO_WRITE` is looked up.

    torch's own `_lazy_clone` refuses the memory-mapped weights that from_pretrained gives.
    """

    def unshared(weight: Any) -> Any:
        weight.__class__ = base
        weight.data = weight.data.clone()
        return weight

    def guard(name: str) -> property:
        return property(
            lambda weight: getattr(unshared(weight), name),
            lambda weight, value: getattr(base, name).__set__(weight, value),
        )

    guards = {name: guard(name) for name in dir(base) if _WAYS_TO_WRITE.fullmatch(name)}
    guards["requires_grad"] = property(
        base.requires_grad.__get__, lambda weight, value: weight.requires_grad_(value)
    )
    return type(base.__name__, (base,), guards)


def _checksums(weights: Mapping[str, Tensor]) -> dict[str, int]:
    """Sums of the bits, to catch the writes that copy-on-write cannot see, as through a view."""
    sums = {}
    for name, weight in weights.items():
        if integer := _INTEGERS.get(weight.itemsize):
            sums[name] = weight.detach().view(integer).sum(dtype=integer)
    return {name: int(total) for name, total in sums.items()}


def _copy(model: nn.Module, shared: dict[int, Any]) -> nn.Module:
    """Like deepcopy, but what a layer keeps and cannot be copied, such as a lock, is shared too."""
    with _DetachingCopies():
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

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **(kwargs or {}))
