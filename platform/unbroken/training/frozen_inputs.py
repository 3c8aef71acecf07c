"""What a CUDA graph would freeze: all that a loss takes from Python, and not from device memory.

A replay runs no Python. It reads the same addresses as the capture did, with the same numbers as
the kernels' arguments. So both have to stay as they were, which this module watches.
"""

import contextlib
import functools
import operator
import random
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unbroken import torch_private
from unbroken.determinism.digests import digest, is_plain
from unbroken.determinism.randomness import GENERATORS
from unbroken.recipes.recipe import Recipe

_SCALARS = (int, float, str, bytes, type(None))
_NOT_ENTERED = (type, types.ModuleType, types.FunctionType, types.MethodType)
_MODULES_OWN = frozenset(vars(nn.Module())) - {"training"}
# An attribute may hold a whole data set, so the search has limits. Audits guard what lies beyond.
_MOST_ITEMS, _MOST_ELEMENTS, _MOST_DEPTH = 256, 4096, 3


@contextlib.contextmanager
def attributes_read(recipe: Recipe) -> Iterator[set[str]]:
    """Gives the names of the recipe's attributes that are read meanwhile."""
    names: set[str] = set()
    owner: Any = type(recipe)
    get, is_own = owner.__getattribute__, "__getattribute__" in vars(owner)

    def noting(self: Recipe, name: str) -> Any:
        names.add(name)
        return get(self, name)

    owner.__getattribute__ = noting
    try:
        yield names
    finally:
        if is_own:
            owner.__getattribute__ = get
        else:
            del owner.__getattribute__


class _Variables(dict[str, Any]):
    """A closure's cells, read as their values."""

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(name).cell_contents


class FrozenInputs:
    """The present values in the model, in some of the recipe's attributes, and in the loss."""

    def __init__(self, recipe: Recipe, attributes: set[str], model: nn.Module, loss: Any) -> None:
        self._device, self._seen = recipe.device, {id(recipe)}
        # Each value is `holder[key]`. These lists are parallel, so that `change` runs no Python
        # loop until it has found something: it is called before every replay.
        self._names: list[str] = []
        self._holders: list[Any] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._containers: list[tuple[str, Any]] = []  # which must not grow or shrink
        self._tensors: dict[str, Tensor] = {}
        self._arrays: dict[str, np.ndarray] = {}
        self._generators: dict[str, Any] = {}
        self._enter("model", model, 0)
        self._recipes_own = vars(recipe)
        self._inherited = attributes - self._recipes_own.keys()  # an assignment would hide these
        holders = [self._recipes_own, *map(vars, type(recipe).__mro__)]
        for name in sorted(name for name in attributes if not name.startswith("__")):
            for holder in [holder for holder in holders if name in holder][:1]:
                self._note(f"self.{name}", holder, name, 0)
        self._enter_loss(loss)
        self._lengths, self._memories = self._lengths_now(), self._memories_now()
        self._digests = {name: digest(array) for name, array in self._arrays.items()}
        self._streams = self._streams_now()

    def change(self) -> str | None:
        """The name of a value that is no longer as it was."""
        if not self._inherited.isdisjoint(self._recipes_own):
            return f"self.{min(self._inherited & self._recipes_own.keys())}"
        if (lengths := self._lengths_now()) != self._lengths:
            return self._containers[_first_difference(lengths, self._lengths)][0]
        try:
            now = list(map(operator.getitem, self._holders, self._keys))
        except KeyError as error:
            return f"the entry {error}"
        if not all(map(operator.is_, now, self._values)):
            for name, new, old in zip(self._names, now, self._values, strict=True):
                if new is not old and not (isinstance(old, _SCALARS) and repr(new) == repr(old)):
                    return name
        if (memories := self._memories_now()) != self._memories:
            return [*self._tensors][_first_difference(memories, self._memories)]
        arrays = self._arrays.items()
        return next((name for name, array in arrays if digest(array) != self._digests[name]), None)

    def generator_used(self) -> str | None:
        """The name of a generator on the host that has drawn since."""
        now = self._streams_now()
        return next((name for name in now if now[name] != self._streams[name]), None)

    def _lengths_now(self) -> list[int]:
        return list(map(len, map(operator.itemgetter(1), self._containers)))

    def _memories_now(self) -> list[tuple[int, bool, int]]:
        """A kernel takes a tensor on the host by value, so a write to one counts too."""
        device = self._device
        return [
            (
                each.data_ptr(),
                each.requires_grad,
                0 if each.device == device else torch_private.version_of(each),
            )
            for each in self._tensors.values()
        ]

    def _streams_now(self) -> dict[str, Any]:
        _, words, *position = np.random.get_state()
        return {
            "the module random": random.getstate(),
            "np.random": (digest(words), position),
            "torch's generator for the CPU": digest(torch.default_generator),
            **{name: digest(generator) for name, generator in self._generators.items()},
        }

    def _enter_loss(self, loss: Any) -> None:
        """A phase's loss may carry values besides the recipe's."""
        if isinstance(loss, functools.partial):
            self._enter("the loss's arguments", (*loss.args, loss.keywords), 0)
            self._enter_loss(loss.func)
        elif isinstance(loss, types.FunctionType):
            variables = _Variables(
                zip(loss.__code__.co_freevars, loss.__closure__ or (), strict=True)
            )
            for name in variables:
                self._note(name, variables, name, 0)
        else:
            owner = getattr(loss, "__self__", loss)
            self._enter(type(owner).__name__, owner, 0)

    def _note(self, name: str, holder: Any, key: Any, depth: int) -> None:
        self._names.append(name)
        self._holders.append(holder)
        self._keys.append(key)
        self._values.append(holder[key])
        self._enter(name, holder[key], depth)

    def _enter(self, name: str, value: Any, depth: int) -> None:
        if isinstance(value, _SCALARS + _NOT_ENTERED) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            if is_plain(value) and not value.is_inference():
                self._tensors[name] = value
        elif isinstance(value, np.ndarray):
            if value.size <= _MOST_ELEMENTS:
                self._arrays[name] = value
        elif isinstance(value, GENERATORS):
            self._generators[name] = value
        elif isinstance(value, nn.Module):
            self._containers.append((f"an attribute of {name}", own := vars(value)))
            self._containers += [(f"a hook of {name}", own[key]) for key in torch_private.HOOKS]
            for key in own.keys() - _MODULES_OWN:
                self._note(f"{name}.{key}", own, key, 0)
            for members in (
                own[torch_private.PARAMETERS],
                own[torch_private.BUFFERS],
                own[torch_private.CHILDREN],
            ):
                for key in members:
                    self._note(f"{name}.{key}", members, key, 0)
        elif depth < _MOST_DEPTH:
            is_container = isinstance(value, dict | list | tuple)
            items = value if is_container else getattr(value, "__dict__", ())
            if len(items) <= _MOST_ITEMS:
                self._containers.append((name, items))
                for item in items if isinstance(items, Mapping) else range(len(items)):
                    path = f"{name}[{item!r}]" if is_container else f"{name}.{item}"
                    self._note(path, items, item, depth + 1)


def _first_difference(first: list[Any], second: list[Any]) -> int:
    return list(map(operator.eq, first, second)).index(False)
