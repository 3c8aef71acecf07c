"""The usual hiding places of a recipe's state, under the names that a user would look for.

They only give a diagnosis its hints. A timer or a cache may differ without any harm.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from unbroken.debugging import bits
from unbroken.recipes.recipe import Recipe

_IN_EVERY_MODULE = set(vars(nn.Module()))
# An attribute may hold a whole data set.
_MOST_LEAVES = 200
_MOST_ELEMENTS = 100_000


def attributes(recipe: Recipe, model: nn.Module, dataset: Any) -> dict[str, Any]:
    places: list[tuple[str, Mapping[str, Any]]] = [("self.", vars(recipe))]
    for owner in type(recipe).__mro__:
        places.append((f"{owner.__name__}.", vars(owner)))
        if not owner.__module__.startswith("unbroken."):
            places += [("global ", getattr(v, "__globals__", {})) for v in vars(owner).values()]
    places.append((f"{type(dataset).__name__}.", getattr(dataset, "__dict__", {})))
    for path, module in model.named_modules(prefix="model"):
        own = {name: value for name, value in vars(module).items() if name not in _IN_EVERY_MODULE}
        unsaved = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
        places.append((f"{path}.", own | unsaved))
    return {
        prefix + name: value
        for prefix, values in places
        for name, value in values.items()
        if not name.startswith("__")
    }


def glance(value: Any) -> str:
    """A digest of as much as is quick to read."""
    some = itertools.islice(bits.leaves(value), _MOST_LEAVES)
    return bits.joint_digest([leaf for _, leaf in some if _size(leaf) <= _MOST_ELEMENTS])


def _size(leaf: Any) -> int:
    match leaf:
        case torch.Tensor():
            return leaf.numel()
        case np.ndarray():
            return leaf.size
        case str() | bytes():
            return len(leaf)
        case set() | frozenset():
            return len(leaf) * _MOST_ELEMENTS // _MOST_LEAVES
    return 1
