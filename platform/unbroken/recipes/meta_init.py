"""Giving values to a model that was built on the meta device, one layer at a time.

Each layer has random streams of its own, so the values do not depend on what else is in memory.
"""

from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn

from unbroken import torch_private
from unbroken.determinism.randomness import seed_generators
from unbroken.errors import InputError
from unbroken.recipes.recipe import Recipe, overrides
from unbroken.wording import listed


def initialized(
    recipe: Recipe, model: nn.Module, blocks: Collection[nn.Module]
) -> Iterator[nn.Module]:
    """Each of the `blocks` as soon as it has all its values, and then the model itself.

    The caller may shard a block before it asks for the next, so only one need be whole at a time.
    """
    owner = type(recipe) if overrides(recipe, "initialize_layer") else Recipe
    unset = {id(tensor) for _, tensor in _tensors(model) if tensor.is_meta}
    to_visit = {layer for layer in model.modules() if any(t.is_meta for _, t in _tensors(layer))}
    blank: dict[Tensor, int] = {}  # with the version that each had before it was initialized
    for path, layer in _inner_first(model, "", set()):
        for _, tensor in _tensors(layer, recurse=False):
            if id(tensor) in unset and tensor.is_meta:
                blank[tensor] = _allocate(tensor)
        if layer in to_visit:
            seed_generators(recipe.settings.seed, "model", path)
            with torch.no_grad():
                owner.initialize_layer(recipe, path, layer)
        if layer in blocks or layer is model:
            _require_values(layer, path, blank)
            yield layer


def _inner_first(
    layer: nn.Module, path: str, seen: set[nn.Module]
) -> Iterator[tuple[str, nn.Module]]:
    """In the order that constructors finish, so that an outer layer can override its children."""
    seen.add(layer)
    for name, child in layer.named_children():
        if child not in seen:
            yield from _inner_first(child, f"{path}.{name}".lstrip("."), seen)
    yield path, layer


def _tensors(layer: nn.Module, path: str = "", recurse: bool = True) -> list[tuple[str, Tensor]]:
    return [*layer.named_parameters(path, recurse), *layer.named_buffers(path, recurse)]


def _allocate(tensor: Tensor) -> int:
    """In place, since an optimizer or another layer may hold the same object."""
    fill = torch.nan if tensor.is_floating_point() else 0
    values = torch.full_like(tensor, fill, device="cpu")
    if isinstance(tensor, nn.Parameter):
        values = nn.Parameter(values, tensor.requires_grad)
    vars(values).update(vars(tensor))
    torch.utils.swap_tensors(tensor, values)
    return torch_private.version_of(tensor)


def _require_values(layer: nn.Module, path: str, blank: dict[Tensor, int]) -> None:
    missing = []
    for name, tensor in _tensors(layer, path):
        if (version := blank.pop(tensor, None)) is not None and (
            tensor.isnan().any()
            if tensor.is_floating_point()
            else torch_private.version_of(tensor) == version
        ):
            missing.append(name)
    if missing:
        raise InputError(
            f"The model was built on the meta device, and nothing sets {listed(missing)}. Give "
            "values in the layer's reset_parameters(), or in the recipe's initialize_layer()."
        )
