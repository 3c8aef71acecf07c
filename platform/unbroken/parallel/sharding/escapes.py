"""Finding the tensors that outlive a block's call, since its weights' memory is freed after it."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from unbroken.determinism.digests import leaves, tensors_in

_DEPTH = 3  # of objects within objects, as in a mixture of transformed distributions
_MODULES_OWN = frozenset(vars(nn.Module()))


def returned(result: Any, depth: int = _DEPTH) -> Iterator[Tensor]:
    """Also those in objects of any class, such as a distribution."""
    for _, leaf in leaves(result):
        if isinstance(leaf, Tensor):
            yield leaf
        elif depth and not (callable(leaf) or isinstance(leaf, ModuleType)):
            yield from returned(getattr(leaf, "__dict__", ()), depth - 1)


def kept(block: nn.Module) -> Iterator[Tensor]:
    """Those in its layers' attributes."""
    for attributes in map(vars, block.modules()):
        yield from tensors_in([attributes[name] for name in attributes.keys() - _MODULES_OWN])
