"""Running a recipe's code on the live state, and then undoing all that it has changed."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from unbroken.checkpointing.staging import Staging
from unbroken.determinism.digests import element_bytes, is_plain, joint_digest, tensors_in
from unbroken.determinism.randomness import GENERATORS, generators_preserved, state_keeper
from unbroken.parallel.buffers import persistent_buffers
from unbroken.training.attributes import (
    Attributes,
    Namespace,
    Variable,
    contents_of,
    is_copied,
    plain_type,
    sample_of,
)
from unbroken.training.state import State

_SMALL_MODEL_BYTES = 2**28


class Snapshot:
    """The contents of some containers, tensors and generators. It puts them back in place."""

    def __init__(self, values: Iterable[Any], whole: Iterable[Tensor] = ()) -> None:
        """Of a large tensor among the `values`, only a sample is kept."""
        self.values = list(values)
        keepers = (*map(_keeper, self.values), *(_tensor_keeper(w) for w in whole if is_plain(w)))
        self._keepers = [keeper for keeper in keepers if keeper]

    def restore(self) -> None:
        for keeper in self._keepers:
            keeper()


@contextlib.contextmanager
def undone(state: State, is_thorough: bool) -> Iterator[None]:
    """Wrap forward and backward passes. If it `is_thorough`, it may also wrap `before_step`."""
    setup, weights = state.setup, list(state.model.parameters())
    attributes = Attributes(state, with_globals=is_thorough)
    places = persistent_buffers(state.model).values()
    values, whole = attributes.everything(), [getattr(*place) for place in places]
    # A forward pass should leave the weights alone, so a large model is spared the copy.
    is_small = sum(weight.numel() * weight.itemsize for weight in weights) < _SMALL_MODEL_BYTES
    if is_thorough or is_small or state.is_mutated_by_forward:
        whole += weights
    for held in attributes.optimizers if is_thorough else ():
        values.append(Namespace(vars(held)))
        if isinstance(held, Optimizer):
            values += [*held.param_groups, held.state, *held.state.values()]
            whole += tensors_in(list(held.state.values()))
    settable: list[tuple[Any, str]] = [
        *places,
        *((layer, "training") for layer in state.model.modules()),
    ]
    settable += [(weight, "requires_grad") for weight in weights]
    before = [getattr(*place) for place in settable]
    snapshot, recipe_state = Snapshot(values, whole), copy_of_recipe_state(state)
    try:
        with generators_preserved():
            yield
    finally:
        has_changed = joint_digest(setup.recipe.state_dict()) != joint_digest(recipe_state)
        for place, value in zip(settable, before, strict=True):
            if getattr(*place) is not value:
                setattr(*place, value)
        snapshot.restore()
        if has_changed:  # perhaps where no snapshot reaches
            setup.load_recipe_state(recipe_state)


def copy_of_recipe_state(state: State) -> dict[str, Any]:
    """As a checkpoint would give it back."""
    (copy,) = Staging().copy({"state_dict()": state.setup.recipe.state_dict()}).values()
    return dict(copy)


def _keeper(value: Any) -> Callable[[], None] | None:
    """A function that gives the value the contents that it has now."""
    if isinstance(value, Namespace | Variable):
        return functools.partial(_write_if_changed, value, value.read())
    if isinstance(value, GENERATORS):
        return state_keeper(value)
    if is_copied(value):
        return functools.partial(_refill_if_changed, value, contents_of(value))
    if isinstance(value, Tensor | np.ndarray) and (sample := sample_of(value)) is not None:
        if isinstance(sample, Tensor):
            return _tensor_keeper(sample)
        return functools.partial(np.copyto, sample, sample.copy())
    return None


def _tensor_keeper(tensor: Tensor) -> Callable[[], None]:
    copy = tensor.detach().to("cpu", copy=True)  # a GPU may have no room

    def restore() -> None:
        if tensor.shape != copy.shape or tensor.dtype != copy.dtype:
            tensor.data = copy.to(tensor.device)
        elif not torch.equal(element_bytes(tensor), element_bytes(copy)):
            tensor.data.copy_(copy)

    return restore


def _are_same(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and not _are_same(first.values(), second.values()):
        return False
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _write_if_changed(namespace: Namespace | Variable, entries: dict[str, Any]) -> None:
    if not _are_same(namespace.read(), entries):
        namespace.write(entries)


def _refill_if_changed(container: Any, items: Any) -> None:
    if _are_same(contents_of(container), items):
        return
    plain = plain_type(container)
    plain.clear(container)
    if isinstance(items, dict):
        for key, value in items.items():
            plain.__setitem__(container, key, value)
    else:
        (plain.update if plain is set else plain.extend)(container, items)
