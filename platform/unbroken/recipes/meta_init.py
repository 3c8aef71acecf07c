"""Giving values to a model that was built on the meta device, one layer at a time.

Each layer has random streams of its own, so the values do not depend on what else is in memory.
"""

import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from unbroken import torch_private
from unbroken.checkpointing.state_dicts import plain_state_dict
from unbroken.determinism.randomness import seed_generators
from unbroken.errors import InputError
from unbroken.recipes.layer_defaults import LibraryInitializers, resetter
from unbroken.recipes.recipe import Recipe, overrides
from unbroken.wording import listed


class MetaInit:
    """It notes the tensors that get no proper values, which a checkpoint may still give."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.was_on_meta = False
        self._blank: dict[Tensor, int] = {}  # with the version of each before it was initialized
        self._writes: dict[Tensor, int] = {}  # how often build_model() wrote to each
        self._unset: dict[Tensor, str] = {}
        self._overwritten: dict[Tensor, str] = {}  # by build_model(), after their layer's reset
        self._saved_as: dict[str, Tensor] = {}

    def initialized(self, model: nn.Module, blocks: Collection[nn.Module]) -> Iterator[nn.Module]:
        """Each of the `blocks` as soon as it has all its values, and then the model itself.

        The caller may shard a block before it asks for the next, so only one need be whole.
        """
        recipe = self._recipe
        has_hook = overrides(recipe, "initialize_layer")
        hook = (type(recipe) if has_hook else Recipe).initialize_layer
        on_meta = {m for m in model.modules() if any(t.is_meta for _, t in _tensors(m))}
        self.was_on_meta = bool(on_meta)
        self._writes = {t: torch_private.version_of(t) for _, t in _tensors(model) if t.is_meta}
        library = LibraryInitializers(model, on_meta)
        waiting: list[tuple[str, nn.Module]] = []
        for path, layer, has_outer_reset in _inner_first(model, "", set()):
            for _, tensor in _tensors(layer, recurse=False):
                if tensor in self._writes and tensor.is_meta:
                    self._blank[tensor] = _allocate(tensor)
            first = len(waiting)
            if layer in on_meta:
                waiting.append((path, layer))
                if layer in library:
                    self._seeded(path, library.initialize, layer)
            if layer in library.inner and layer not in blocks:
                continue  # the recipe has the last word, so it comes after the outer layers
            while first and waiting[first - 1][0].startswith(path and f"{path}."):
                first -= 1
            for place in waiting[first:]:
                self._seeded(place[0], hook, recipe, *place)
            del waiting[first:]
            if not (has_hook or has_outer_reset or layer in library):
                self._note_overwritten(layer, path)
            if layer in blocks or layer is model:
                self._note_unset(layer, path)
            if layer is model and (self._unset or self._overwritten):
                self._saved_as = plain_state_dict(model, keep_vars=True)
                _refuse_unset(_without(self._unset, self._saved_as.values()))
            if layer in blocks or layer is model:
                yield layer

    def require_values(self, loaded: Collection[str] = ()) -> None:
        """Before a run's first step. `loaded` names the tensors that its source gives."""
        given = [self._saved_as.get(name) for name in loaded]
        _refuse_unset(_without(self._unset, given))
        if names := _without(self._overwritten, given):
            raise InputError(
                f"build_model() sets {listed(names)} on the meta device, which keeps no values. "
                "Set them in the recipe's initialize_layer(), or in a reset_parameters() of the "
                "layer around them."
            )

    def _seeded(self, path: str, initialize: Callable[..., None], *arguments: object) -> None:
        seed_generators(self._recipe.settings.seed, "model", path)
        with torch.no_grad():
            initialize(*arguments)

    def _note_overwritten(self, layer: nn.Module, path: str) -> None:
        """torch's layers reset themselves once, so any further write was the model's own choice."""
        if not type(layer).__module__.startswith("torch.nn."):
            return
        for name, tensor in _tensors(layer, path, recurse=False):
            if tensor in self._blank:
                repeated = torch_private.version_of(tensor) - self._blank[tensor]
                if self._writes[tensor] > repeated:
                    self._overwritten[tensor] = name

    def _note_unset(self, layer: nn.Module, path: str) -> None:
        for name, tensor in _tensors(layer, path):
            if (version := self._blank.pop(tensor, None)) is not None and (
                tensor.isnan().any()
                if tensor.is_floating_point()
                else torch_private.version_of(tensor) == version
            ):
                self._unset[tensor] = name


class _Watched(nn.Parameter):
    """A weight on the meta device whose version also counts the writes that torch leaves out."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if not _caller().startswith("torch."):  # torch only converts a weight in this way
            increment_version(self)
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]

    @property
    def is_meta(self) -> bool:  # type: ignore[override]
        if _caller() == "torch.nn.init":  # it asks in order to skip the write
            increment_version(self)
        return super().is_meta


def _caller() -> str:
    return str(sys._getframe(2).f_globals.get("__name__"))


def built_with_counted_writes(build: Callable[[], Any]) -> Any:
    def watch(_layer: nn.Module, _name: str, weight: nn.Parameter | None) -> None:
        if type(weight) is nn.Parameter and weight.is_meta:
            weight.__class__ = _Watched
            watched.append(weight)

    watched: list[nn.Parameter] = []
    try:
        with nn.modules.module.register_module_parameter_registration_hook(watch):
            model = build()
        watched += model.parameters() if isinstance(model, nn.Module) else ()  # with the copies
    finally:
        for weight in watched:
            if type(weight) is _Watched:
                weight.__class__ = nn.Parameter  # type: ignore[assignment]
    return model


def _inner_first(
    layer: nn.Module, path: str, seen: set[nn.Module], has_outer_reset: bool = False
) -> Iterator[tuple[str, nn.Module, bool]]:
    """In the order that constructors finish, so that an outer layer can override its children."""
    seen.add(layer)
    resets = has_outer_reset or bool(resetter(layer))
    for name, child in layer.named_children():
        if child not in seen:
            yield from _inner_first(child, f"{path}.{name}".lstrip("."), seen, resets)
    yield path, layer, has_outer_reset


def _tensors(layer: nn.Module, path: str = "", recurse: bool = True) -> list[tuple[str, Tensor]]:
    return [*layer.named_parameters(path, recurse), *layer.named_buffers(path, recurse)]


def _allocate(tensor: Tensor) -> int:
    """In place, since an optimizer or another layer may hold the same object."""
    fill = torch.nan if tensor.is_floating_point() else 0
    values = torch.full_like(tensor, fill, device="cpu")
    torch_private.swap_contents(tensor, values.detach().requires_grad_(tensor.requires_grad))
    return torch_private.version_of(tensor)


def _without(names: dict[Tensor, str], given: Collection[object]) -> list[str]:
    known = set(map(id, given))
    return [name for tensor, name in names.items() if id(tensor) not in known]


def _refuse_unset(names: list[str]) -> None:
    if names:
        raise InputError(
            f"The model was built on the meta device, and nothing sets {listed(names)}. Give "
            "values in the layer's reset_parameters(), or in the recipe's initialize_layer()."
        )
