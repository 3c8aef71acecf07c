"""The values that a layer's constructor would have given it on a real device."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import nn

_IS_SET = "_is_hf_initialized"  # transformers' own mark


def resetter(layer: nn.Module) -> Callable[[], Any] | None:
    names = ("reset_parameters", "_reset_parameters")  # torch's attention has the second
    return next(filter(callable, (getattr(layer, name, None) for name in names)), None)


def reset_layer(layer: nn.Module) -> None:
    """Unless its library has given it values, which are other than torch's."""
    if not vars(layer).get(_IS_SET) and (reset := resetter(layer)):
        reset()


class LibraryInitializers:
    """The layers of transformers' models and of peft's adapters, which an outer layer sets."""

    def __init__(self, model: nn.Module, on_meta: Collection[nn.Module]) -> None:
        self._on_meta = on_meta
        self._initializers: dict[nn.Module, Callable[[], Any]] = {}
        self._seen: set[nn.Module] = set()
        self._drawn: set[nn.Parameter] = set()
        self.inner: set[nn.Module] = set()  # those that a layer around them may yet change
        self._find(model, None, {})

    def __contains__(self, layer: nn.Module) -> bool:
        return layer in self._initializers

    def initialize(self, layer: nn.Module) -> None:
        """Inner layers come first."""
        own = dict(layer.named_parameters(recurse=False))
        # An output layer is tied after it has been set, so it takes the embedding's values.
        tied = {name: weight for name, weight in own.items() if weight in self._drawn}
        self._drawn.update(own.values())
        for name, weight in tied.items():
            setattr(layer, name, nn.Parameter(torch.empty_like(weight, device="meta"), False))
        self._initializers[layer]()
        for name, weight in tied.items():
            setattr(layer, name, weight)
        vars(layer)[_IS_SET] = True

    def _find(self, layer: Any, owner: Any, adapters: dict[str, Any]) -> None:
        """`owner` is the innermost model of transformers around the layer."""
        if layer in self._seen:
            return
        self._seen.add(layer)
        if owner is not None:
            self.inner.add(layer)
        if any(cls.__module__ == "transformers.modeling_utils" for cls in type(layer).__mro__):
            owner = layer
        adapters = vars(layer).get("peft_config", adapters)
        children = dict(layer.named_children())
        if "base_layer" in children and hasattr(layer, "adapter_layer_names"):
            base = children.pop("base_layer")
            added = [inner for child in children.values() for inner in child.modules()]
            self._initializers |= dict.fromkeys(added, lambda: None)
            self.inner.update(added)
            on_meta = [inner for inner in added if inner in self._on_meta]
            self._initializers[layer] = partial(_as_in_peft, layer, on_meta, adapters)
            children = {"base_layer": base}
        elif owner is not None:
            self._initializers[layer] = partial(_as_in_transformers, layer, owner)
        for child in children.values():
            self._find(child, owner, adapters)


def _as_in_transformers(layer: nn.Module, model: Any) -> None:
    if reset := resetter(layer):
        reset()
    model._init_weights(layer)


def _as_in_peft(layer: Any, added: list[nn.Module], adapters: dict[str, Any]) -> None:
    """Only plain LoRA. Other adapters stay without values, and are refused for that."""
    if not (added and hasattr(layer, "reset_lora_parameters")):
        return
    ways = {name: getattr(adapters.get(name), "init_lora_weights", None) for name in layer.r}
    if all(way in (True, False, "gaussian") for way in ways.values()):
        for reset in filter(None, map(resetter, added)):
            reset()
        for name, way in ways.items():
            layer.reset_lora_parameters(name, way)
