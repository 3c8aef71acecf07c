"""Running a recipe's code on the live state, and then undoing all that it has changed."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from unbroken.checkpointing.staging import Staging
from unbroken.determinism.digests import (
    checksums,
    digest,
    element_bytes,
    is_plain,
    leaves,
    tensors_in,
)
from unbroken.determinism.randomness import GENERATORS, generators_preserved, state_keeper
from unbroken.errors import InputError
from unbroken.parallel.buffers import persistent_buffers
from unbroken.parallel.group import WorkerGroup
from unbroken.recipes.recipe import overrides
from unbroken.recipes.setup import Setup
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

SMALL_BYTES = 2**28  # more is copied only if it is known to be written


class NotUndone(Exception):
    """Raised on all workers at once. They must start again, with `State.copies_everything`."""


class IteratorUsed(Exception):
    """Its argument names an iterator, which a check must not advance, as none can be put back."""


class Snapshot:
    """The contents of some containers, tensors and generators. It puts them back in place."""

    def __init__(self, values: Iterable[Any], whole: Iterable[Tensor] = ()) -> None:
        """Of a large tensor among the `values`, only a sample is kept."""
        self._values, self._whole = list(values), [*filter(is_plain, dict.fromkeys(whole))]
        keepers = (*map(_keeper, self._values), *map(_tensor_keeper, self._whole))
        self._keepers = [keeper for keeper in keepers if keeper]

    def restore(self) -> None:
        for keeper in self._keepers:
            keeper()

    @classmethod
    def of(cls, attributes: Attributes) -> "Snapshot":
        return cls(attributes.everything(), _smallest(attributes.tensors()))

    @contextlib.contextmanager
    def visited(self) -> Iterator[None]:
        """Restore it, but only for a while."""
        now = Snapshot(self._values, self._whole)
        try:
            self.restore()
            yield
        finally:
            now.restore()


def _smallest(tensors: list[Tensor]) -> list[Tensor]:
    """As many as are cheap to copy."""
    tensors = sorted(tensors, key=Tensor.numel)
    totals = itertools.accumulate(bytes_of([each]) for each in tensors)
    return tensors[: sum(total < SMALL_BYTES for total in totals)]


def bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors)


def _copies_weights(state: State) -> bool:
    """A forward pass should leave them alone, so where memory is short they are only watched."""
    is_short = bytes_of(state.model.parameters()) >= SMALL_BYTES or state.layout.rows
    return not is_short or state.is_mutated_by_forward or state.copies_everything


def copied_weight_bytes(state: State, is_thorough: bool) -> int:
    """The most that `undone` copies of the weights."""
    size = bytes_of(state.model.parameters())
    return size if _copies_weights(state) else min(size, SMALL_BYTES) * is_thorough


@contextlib.contextmanager
def undone(state: State, is_thorough: bool, written: Iterable[Tensor] = ()) -> Iterator[None]:
    """Wrap forward and backward passes, `lr_factor` and changes to the `written` weights.

    If it `is_thorough`, it may also wrap `before_step`. Call `require_undone` before training on.
    """
    setup, weights = state.setup, list(state.model.parameters())
    attributes = Attributes(state, with_globals=is_thorough or overrides(setup.recipe, "lr_factor"))
    places = persistent_buffers(state.model).values()
    values, whole = attributes.everything(), [*(getattr(*place) for place in places), *written]
    at_risk = attributes.tensors() if is_thorough else []
    if _copies_weights(state):
        whole += weights
    elif is_thorough:
        at_risk += weights
    for held in attributes.optimizers if is_thorough else ():
        values.append(Namespace(vars(held)))
        if isinstance(held, Optimizer):
            values += [*held.param_groups, held.state, *held.state.values()]
            at_risk += tensors_in(list(held.state.values()))
    whole += at_risk if state.copies_everything else _smallest(at_risk)
    spared = {str(number): each for number, each in enumerate({*at_risk, *weights} - {*whole})}
    settable: list[tuple[Any, str]] = [
        *places,
        *((layer, "training") for layer in state.model.modules()),
    ]
    settable += [(weight, "requires_grad") for weight in weights]
    before = [getattr(*place) for place in settable]
    sums, was_midway, was_altered = checksums(spared), state.is_midway, state.is_altered
    snapshot, recipe_state = Snapshot(values, whole), copy_of_recipe_state(setup)
    try:
        with generators_preserved(), contextlib.ExitStack() as undo:
            undo.callback(setattr, state, "undo", state.undo)
            state.undo = undo
            yield
    finally:
        state.is_midway = state.is_altered = True  # what cannot be put back is never saved
        for place, value in zip(settable, before, strict=True):
            if getattr(*place) is not value:
                setattr(*place, value)
        snapshot.restore()
        restore_recipe_state(setup, recipe_state)
        state.is_altered = was_altered or checksums(spared) != sums
        state.is_midway = was_midway or state.is_altered


def require_undone(state: State, group: WorkerGroup) -> None:
    if any(group.gather(state.is_altered)):
        raise NotUndone


def copy_of_recipe_state(setup: Setup) -> dict[str, Any]:
    """As a checkpoint would give it back."""
    (copy,) = Staging().copy({"state_dict()": setup.recipe.state_dict()}).values()
    return dict(copy)


def restore_recipe_state(setup: Setup, saved: dict[str, Any]) -> None:
    """Load only what no snapshot has reached, since `load_state_dict` may expect a new recipe."""
    wanted = _digests(saved)

    def differs() -> bool:
        if _digests(setup.recipe.state_dict()) == wanted:
            return False
        # A value that differs each time, such as a time, cannot be compared.
        first, second = (_digests(copy_of_recipe_state(setup)) for _ in range(2))
        return any(first.get(key) == second.get(key) != wanted.get(key) for key in first | wanted)

    if differs():
        with generators_preserved():
            setup.load_recipe_state(saved)
        if differs():
            raise InputError(
                "After load_state_dict(state), the recipe's state_dict() is not that state. Let "
                "it replace all that the recipe holds, and not add to it."
            )


@contextlib.contextmanager
def data_watched(state: State) -> Iterator[None]:
    """The enclosing `undone` will take back the attributes of data sets that are set meanwhile.

    It leaves the others alone, since reading an example may fill a cache.
    """
    found = Attributes(state, with_model=False, with_data=True).everything()
    before = [(each, each.read()) for each in found if isinstance(each, Namespace)]
    try:
        yield
    finally:
        for namespace, old in before:
            new = namespace.read()
            if keys := {key for key in old | new if old.get(key, old) is not new.get(key, new)}:
                changed = Namespace(namespace.owner, keys.__contains__)
                state.undo.callback(changed.write, {key: old[key] for key in keys & old.keys()})


@contextlib.contextmanager
def iterators_held(state: State) -> Iterator[None]:
    """Meanwhile, the iterators among the attributes raise `IteratorUsed` in place of a value."""
    attributes = Attributes(state)
    guards = {id(each): _Guard(name, each) for name, each in attributes.iterators().items()}

    def replace(substitutes: dict[int, Any]) -> None:
        for holder in attributes.everything() if substitutes else ():
            if isinstance(holder, Namespace | Variable):
                if not substitutes.keys().isdisjoint(map(id, (entries := holder.read()).values())):
                    holder.write({k: substitutes.get(id(v), v) for k, v in entries.items()})
            elif type(holder) in (dict, list):
                for key, item in [*(holder.items() if type(holder) is dict else enumerate(holder))]:
                    holder[key] = substitutes.get(id(item), item)

    replace(guards)
    try:
        yield
    finally:
        replace({id(guard): guard.held for guard in guards.values()})


class _Guard(Iterator[Any]):
    def __init__(self, name: str, held: Any) -> None:
        self._name, self.held = name, held

    def __next__(self, *_: Any) -> Any:
        raise IteratorUsed(self._name)

    send = __next__

    def __getattr__(self, key: str) -> Any:
        return getattr(self.held, key)


def _digests(state: dict[str, Any]) -> dict[Any, str]:
    return {path: digest(leaf) for path, leaf in leaves(state)}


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
