"""State dicts without the names that DistributedDataParallel and torch.compile add."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn


def plain_state_dict(model: nn.Module, keep_vars: bool = False) -> dict[str, Any]:
    """The model's state dict, as if nothing wrapped it or any of its layers."""
    return _renamed(model.state_dict(keep_vars=keep_vars), _plain_paths(model))


def load_plain_state_dict(model: nn.Module, state: Mapping[str, Any]) -> None:
    wrapped_paths = {plain: wrapped for wrapped, plain in _plain_paths(model).items()}
    model.load_state_dict(_renamed(state, wrapped_paths), strict=True)


def names_of(model: nn.Module, weights: Iterable[Tensor]) -> list[str]:
    """Each weight's first name in the plain state dict, or "" if the model keeps it out of that."""
    named = plain_state_dict(model, keep_vars=True)
    names = {id(weight): name for name, weight in reversed(named.items())}
    return [names.get(id(weight), "") for weight in weights]


def _plain_paths(model: nn.Module) -> dict[str, str]:
    """Each module's path without wrappers. Wrappers are known by type, never by a name's look."""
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
    if metadata := getattr(state, "_metadata", None):
        versions = OrderedDict((paths.get(path, path), entry) for path, entry in metadata.items())
        renamed._metadata = versions  # type: ignore[attr-defined]
    return renamed


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
