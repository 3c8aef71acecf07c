"""Choosing the blocks of `sharding=model`: the layers whose weights are gathered together.

Where a weight gets several gradients in one pass, as under reentrant checkpoints, the blocks decide
the order in which those are added. So this rule is part of a run's bits, and must stay as it is.
"""

import collections
from collections.abc import Iterator
from typing import Any

from torch import nn

from unbroken import torch_private
from unbroken.errors import InputError
from unbroken.recipes.recipe import Recipe, overrides

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
# A block with more than the first share of the model gives way to the blocks inside it, if those
# have more than the second share of its weights. The rest of it would be whole throughout a pass.
_LARGEST_SHARE, _INNER_SHARE = 0.25, 0.75


def blocks_of(recipe: Recipe, model: nn.Module) -> dict[str, nn.Module]:
    """By their path in the model. None holds another, or shares a weight with the rest."""
    finder, paths = _Finder(model), {layer: path for path, layer in model.named_modules()}
    if overrides(recipe, "sharding_blocks"):
        blocks = _checked(list(recipe.sharding_blocks(model)), paths, finder)
    else:
        blocks = set(finder.within(model))
    for layer, path in paths.items():
        is_compiled = (
            torch_private.compiled_call(layer) or type(layer).__name__ == "OptimizedModule"
        )
        if is_compiled and _holds_any(layer, blocks):
            raise InputError(
                f"build_model() compiles {path or 'the whole model'}, but sharding=model must "
                "gather the blocks inside it one by one. Set compile=true, which compiles those."
            )
    return {path: layer for layer, path in paths.items() if layer in blocks}


def _checked(named: list[Any], paths: dict[nn.Module, str], finder: "_Finder") -> set[nn.Module]:
    blocks = {block for block in named if isinstance(block, nn.Module)}
    for block in named:
        if not (isinstance(block, nn.Module) and paths.get(block)):
            raise InputError(
                f"sharding_blocks() must return layers of the model, not {block!r:.60}."
            )
        if _holds_any(block, blocks):
            raise InputError(f"sharding_blocks() names {paths[block]}, and a layer inside it too.")
        if fault := finder.fault(block):
            raise InputError(f"sharding_blocks() names {paths[block]}, which {fault}.")
    return blocks


def _holds_any(layer: nn.Module, blocks: set[nn.Module]) -> bool:
    return any(inner is not layer and inner in blocks for inner in layer.modules())


class _Finder:
    def __init__(self, model: nn.Module) -> None:
        self._largest = _LARGEST_SHARE * _size(model)
        self._uses = _uses(model)

    def within(self, parent: nn.Module) -> Iterator[nn.Module]:
        """The outermost members of lists, since those are what a deep model repeats."""
        for child in parent.children():
            inner = list(self.within(child))
            could_be = isinstance(parent, _CONTAINERS) and not self.fault(child)
            size = _size(child)
            gives_way = size > self._largest and sum(map(_size, inner)) > _INNER_SHARE * size
            yield from [child] if could_be and not gives_way else inner

    def fault(self, block: nn.Module) -> str | None:
        if getattr(getattr(block, "forward", None), "__func__", None) is nn.Module.forward:
            return "has no forward()"
        if not _size(block):
            return "has no weights"
        if any(count < self._uses[weight] for weight, count in _uses(block).items()):
            return "shares a weight with a layer outside it"
        return None


def _size(layer: nn.Module) -> int:
    return sum(weight.numel() for weight in layer.parameters())


def _uses(layer: nn.Module) -> collections.Counter[nn.Parameter]:
    return collections.Counter(w for _, w in layer.named_parameters(remove_duplicate=False))
