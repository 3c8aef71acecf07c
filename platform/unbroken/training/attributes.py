"""The Python values that a recipe and its model hold, outside the model's state dict."""

import collections
import contextlib
import io
import logging
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from unbroken import torch_private
from unbroken.determinism.digests import digest, is_plain
from unbroken.determinism.randomness import GENERATORS, is_global
from unbroken.recipes.recipe import Recipe
from unbroken.training.state import State

# An attribute may hold a whole data set, so the search has limits.
_MOST_ENTERED, _MOST_COPIED, _MOST_ELEMENTS, _MOST_DEPTH = 1000, 100_000, 2**16, 6
_SCALARS = (int, float, str, bytes, type(None))
_NOT_ENTERED = (type, types.ModuleType, types.FunctionType, logging.Logger)
# An object that holds one of these is shared with another thread, or with the outside world.
_SIGNS_OF_SHARING = (
    *(type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Thread),
    io.IOBase,
)
_SET_BY_THE_PLATFORM = {*Recipe.__annotations__} - {"num_classes"}
_SAVED_BY_A_LAYER = {"training", torch_private.PARAMETERS, torch_private.BUFFERS}
_CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque)


class Namespace(NamedTuple):
    """Some of the entries of a dict, or of the attributes of a class."""

    owner: Any
    includes: Callable[[str], bool] = lambda _: True

    def read(self) -> dict[str, Any]:
        entries = self.owner if isinstance(self.owner, dict) else vars(self.owner)
        return {key: value for key, value in list(entries.items()) if self.includes(key)}

    def write(self, entries: dict[str, Any]) -> None:
        is_dict = isinstance(self.owner, dict)
        for key in self.read().keys() - entries.keys():
            self.owner.pop(key) if is_dict else delattr(self.owner, key)
        for key, value in entries.items():
            self.owner.update({key: value}) if is_dict else setattr(self.owner, key, value)


class Variable(NamedTuple):
    """A closure's, as a namespace with one entry."""

    name: str
    cell: types.CellType

    def read(self) -> dict[str, Any]:
        try:
            return {self.name: self.cell.cell_contents}
        except ValueError:  # it has no value yet
            return {}

    def write(self, entries: dict[str, Any]) -> None:
        if entries:
            self.cell.cell_contents = entries[self.name]


class Attributes:
    """All that can be reached from the recipe and the model, by name, as it is now.

    `with_globals` adds the recipe's classes, and the variables that its functions name.
    """

    def __init__(
        self,
        state: State,
        with_globals: bool = True,
        with_model: bool = True,
        with_data: bool = False,
    ) -> None:
        self._with_data = with_data
        self.values: dict[str, Any] = {}
        self.places: dict[str, tuple[Namespace | Variable, str]] = {}  # of the attributes
        self._namespaces: list[Namespace | Variable] = []
        self.optimizers: list[Any] = []  # the run's own that the recipe holds, and their schedulers
        recipe, self._runs_optimizers = state.setup.recipe, [*map(id, state.optimizers.values())]
        self._layers = dict(state.model.named_modules(prefix="model"))
        self._seen = {id(recipe), *map(id, self._layers.values())}
        saved = [*state.model.parameters()]
        for layer in self._layers.values():
            unsaved = torch_private.non_persistent_buffers(layer)
            saved += [b for name, b in layer.named_buffers(recurse=False) if name not in unsaved]
        self._saved_memory = {each.untyped_storage().data_ptr() for each in saved if is_plain(each)}

        classes = [each for each in type(recipe).__mro__ if each not in Recipe.__mro__]
        classes = classes if with_globals else []
        methods = (method for each in classes for method in vars(each).values())
        self._globals = {id(m.__globals__) for m in methods if isinstance(m, types.FunctionType)}

        self._enter("self", Namespace(vars(recipe), lambda key: key not in _SET_BY_THE_PLATFORM))
        for path, layer in self._layers.items() if with_model else ():
            unsaved = torch_private.non_persistent_buffers(layer)
            self._enter(path, Namespace(vars(layer), lambda key: key not in _SAVED_BY_A_LAYER))
            self._enter(path, Namespace(vars(layer)[torch_private.BUFFERS], unsaved.__contains__))
        for owner in classes:
            self._enter(owner.__name__, Namespace(owner, _is_own_name))
        for name, phase in state.setup.phases.items() if with_globals else ():
            self._enter(name, phase.loss)

    def everything(self) -> list[Any]:
        return [*self._namespaces, *self.values.values()]

    def digests(self) -> dict[str, str]:
        """Equal values give equal digests, as far as they are looked at."""
        return {
            name: str(len(value)) if isinstance(value, _CONTAINERS) else digest(sample_of(value))
            for name, value in self.values.items()
        }

    def generators(self) -> list[str]:
        return [name for name, value in self.values.items() if isinstance(value, GENERATORS)]

    def iterators(self) -> dict[str, Any]:
        """Those that keep their place where no snapshot reaches."""
        return {
            name: value
            for name, value in self.values.items()
            if isinstance(value, Iterator) and not isinstance(value, io.IOBase)
            if not any(each.read() for _, each in _members(value))
        }

    def tensors(self) -> list[Tensor]:
        """Also the arrays, as tensors on the same memory."""
        found = [value for value in self.values.values() if isinstance(value, Tensor)]
        for value in self.values.values():
            if type(value) is np.ndarray and value.flags.writeable:
                with contextlib.suppress(TypeError, ValueError):  # as for an array of text
                    found.append(torch.from_numpy(value))
        return found

    def _enter_function(self, function: types.FunctionType) -> None:
        """One from the recipe's own files. A library's variables are none of its state."""
        if id(function.__globals__) in self._globals:
            code = function.__code__
            self._enter("", Namespace(function.__globals__, code.co_names.__contains__))
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                self._enter(function.__name__, Variable(name, cell))

    def _enter(self, name: str, value: Any, depth: int = 0) -> None:
        if isinstance(value, Namespace | Variable):
            self._namespaces.append(value)
            for key, item in value.read().items():
                self.places[path := f"{name}.{key}".lstrip(".")] = value, key
                self._enter(path, item, depth)
        elif isinstance(value, _SCALARS):
            self.values[name] = value
        elif id(value) not in self._seen and not self._is_saved(value):
            self._seen.add(id(value))
            self.values[name] = value
            if isinstance(value, types.FunctionType):
                self._enter_function(value)
            depth_of_members = 0 if isinstance(value, nn.Module) else depth + 1
            is_entered = depth < _MOST_DEPTH and (self._with_data or not isinstance(value, Dataset))
            for suffix, item in _members(value) if is_entered else ():
                self._enter(name + suffix, item, depth_of_members)

    def _is_saved(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            return is_plain(value) and value.untyped_storage().data_ptr() in self._saved_memory
        if isinstance(value, GENERATORS):
            return is_global(value)  # which is as good as saved
        held = getattr(value, "__dict__", {}).get("optimizer")
        is_scheduler = hasattr(type(value), "get_last_lr") and id(held) in self._runs_optimizers
        if is_scheduler or (isinstance(value, Optimizer) and id(value) in self._runs_optimizers):
            self.optimizers.append(value)
            return True
        return False


def _is_own_name(key: str) -> bool:
    return not key.startswith(("__", "_abc"))


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    """Each with what it adds to the name."""
    if isinstance(value, dict | list | tuple | collections.deque):
        if len(value) <= _MOST_ENTERED:
            items = dict.items(value) if isinstance(value, dict) else enumerate(value)
            yield from ((f"[{key!r}]", item) for key, item in list(items))
    elif not isinstance(value, (*_NOT_ENTERED, *GENERATORS, Tensor)):
        own = getattr(value, "__dict__", None)
        if isinstance(own, dict) and not any(
            isinstance(v, _SIGNS_OF_SHARING) for v in own.values()
        ):
            yield "", Namespace(own)


def sample_of(value: Any) -> Any:
    """Of a large tensor or array, a view of evenly spaced elements. None if there is no view."""
    flat: Any
    if isinstance(value, Tensor):
        is_flat = is_plain(value) and value.is_contiguous() and not value.is_inference()
        flat = value.data.view(-1) if is_flat else None
    elif isinstance(value, np.ndarray):
        is_flat = type(value) is np.ndarray and value.flags.carray and not value.dtype.hasobject
        flat = value.reshape(-1) if is_flat else None
    else:
        return value
    return None if flat is None else flat[:: len(flat) // _MOST_ELEMENTS + 1]


def is_copied(container: Any) -> bool:
    return isinstance(container, _CONTAINERS) and len(container) <= _MOST_COPIED


def plain_type(container: Any) -> Any:
    """A subclass's own methods may refuse a change, or load its values."""
    return next(each for each in _CONTAINERS if isinstance(container, each))


def contents_of(container: Any) -> dict[Any, Any] | list[Any]:
    plain = plain_type(container)
    if isinstance(container, dict):
        return dict(plain.items(container))
    return list(plain.__iter__(container))
