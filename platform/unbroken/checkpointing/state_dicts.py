"""Getting and loading state dicts so that a round trip keeps every bit.

A model's keys are stored without the prefixes that DistributedDataParallel and torch.compile add.
"""

import copy
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from unbroken import torch_private
from unbroken.errors import UnbrokenError


def state_of(part: Any) -> Any:
    """`part` is a model, an optimizer or anything else with `state_dict`."""
    return plain_state_dict(part) if isinstance(part, nn.Module) else part.state_dict()


def load_into(part: Any, state: Any) -> None:
    if isinstance(part, nn.Module):
        load_plain_state_dict(part, state)
    elif isinstance(part, torch.optim.Optimizer):
        _load_optimizer(part, state)
    else:
        part.load_state_dict(state)


def load_part(part: Any, name: str, saved: Mapping[str, Any]) -> None:
    """Load `saved[name]`. A part that does not fit is an error, never a quiet fresh start."""
    try:
        load_into(part, saved[name])
    except (KeyError, ValueError, RuntimeError) as error:
        cause = error if name in saved else "the checkpoint does not have it"
        raise UnbrokenError(
            f"Cannot load {name}.th. Has the recipe or its data changed since?\n{cause}"
        ) from error


def plain_state_dict(model: nn.Module, keep_vars: bool = False) -> dict[str, Any]:
    """The model's state dict, as if nothing wrapped it or any of its layers."""
    return _renamed(model.state_dict(keep_vars=keep_vars), plain_paths(model))


def load_plain_state_dict(model: nn.Module, state: Mapping[str, Any]) -> None:
    wrapped_paths = {plain: wrapped for wrapped, plain in plain_paths(model).items()}
    model.load_state_dict(_renamed(state, wrapped_paths), strict=True)


def with_values(state: dict[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """`state | values`, which would lose the layers' versions that a state dict carries."""
    changed = copy.copy(state)
    changed.update(values)
    return changed


def names_of(model: nn.Module, weights: Iterable[Tensor]) -> list[str]:
    """Each weight's first name in the plain state dict, or "" if the model keeps it out of that."""
    named = plain_state_dict(model, keep_vars=True)
    names = {id(weight): name for name, weight in reversed(named.items())}
    return [names.get(id(weight), "") for weight in weights]


def trainable_names(model: nn.Module) -> list[str]:
    return names_of(model, (weight for weight in model.parameters() if weight.requires_grad))


def plain_paths(model: nn.Module) -> dict[str, str]:
    """Each module's path without wrappers. Wrappers are recognised by type, not name."""
    modules = dict(model.named_modules(remove_duplicate=False))
    paths = {"": ""}
    for path in list(modules)[1:]:
        parent, _, name = path.rpartition(".")
        paths[path] = paths[parent] if _wraps(modules[parent], name) else _join(paths[parent], name)
    return paths


def _wraps(module: nn.Module, child: str) -> bool:
    if child == "_orig_mod":
        return type(module).__name__ == "OptimizedModule"
    parallel = (nn.parallel.DistributedDataParallel, nn.DataParallel)
    return child == "module" and isinstance(module, parallel)


def _renamed(state: Mapping[str, Any], paths: Mapping[str, str]) -> dict[str, Any]:
    renamed = OrderedDict()
    for key, value in state.items():
        owner, _, name = key.rpartition(".")
        renamed[_join(paths.get(owner, owner), name)] = value
    if metadata := torch_private.layer_versions(state):
        versions = OrderedDict((paths.get(path, path), entry) for path, entry in metadata.items())
        torch_private.set_layer_versions(renamed, versions)
    return renamed


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _load_optimizer(optimizer: torch.optim.Optimizer, state: Mapping[str, Any]) -> None:
    """torch casts all state to its parameter's dtype, which would round fp32 master weights."""
    optimizer.load_state_dict(dict(state))
    for group, saved_group in zip(optimizer.param_groups, state["param_groups"], strict=True):
        for weight, index in zip(group["params"], saved_group["params"], strict=True):
            if index in state["state"]:
                optimizer.state[weight] = _uncast(optimizer.state[weight], state["state"][index])


def _uncast(loaded: Any, saved: Any) -> Any:
    if isinstance(loaded, Tensor) and isinstance(saved, Tensor) and loaded.dtype != saved.dtype:
        return saved.to(loaded.device)
    if isinstance(loaded, dict) and isinstance(saved, dict):
        return {key: _uncast(value, saved.get(key)) for key, value in loaded.items()}
    if isinstance(loaded, list) and isinstance(saved, list):
        return list(map(_uncast, loaded, saved))
    return loaded
