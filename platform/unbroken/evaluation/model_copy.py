"""A copy of the model to evaluate, so that a validation or a preview cannot affect training."""

import contextlib
import copy
import functools
import gc
import re
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from unbroken.checkpointing.state_dicts import load_plain_state_dict, plain_state_dict
from unbroken.errors import InputError
from unbroken.parallel.sharding.layout import Layout
from unbroken.recipes.setup import Setup
from unbroken.training.copying import alias_of, can_share, copy_of_model
from unbroken.training.teacher import Teacher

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
    shards = {w: alias_of(w, values.to(w.dtype), w.requires_grad) for w, values in rows.items()}
    frozen = {n: w for n, w in named.items() if n not in split and can_share(w, weights.get(n))}
    aliases = {id(weight): alias_of(weight, weight, False) for weight in frozen.values()}
    shared = {id(weight): shard for weight, shard in shards.items()} | aliases
    # A hook of the model may be a method of the recipe.
    model = copy_of_model(setup.model, {**shared, id(setup.recipe): setup.recipe})
    _copies.add(model)
    load_plain_state_dict(model, weights)
    for alias in aliases.values():
        alias.__class__ = _copy_on_write(alias.__class__)
    checksums, modes = _checksums(frozen), {each: each.training for each in setup.model.modules()}
    teaching: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if setup.has_teacher:  # not the one of the steps, which an evaluation must not affect
        _copies.add((teacher := Teacher(setup, layout)).module)
        teaching = teacher.lent()
    try:
        with layout.whole(model, shards), teaching, setup.reads.evaluating():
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
