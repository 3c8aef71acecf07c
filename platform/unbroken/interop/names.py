"""Parameter names: without wrappers' prefixes, and which of them are one tensor."""

import copy
import re
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

from unbroken import torch_private

Weights = Mapping[str, Any]
NameGroups = Sequence[Sequence[str]]  # parameter names, as an optimizer groups them

# What torch.compile, activation checkpointing and FSDP put into names. No layer is called so.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_PARALLEL = "module."


def plain_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


def wrapper_prefix(names: Collection[str]) -> str:
    """What DDP has put before all `names`. If only some have `module.`, it may be a layer."""
    if names and all(name.startswith(_PARALLEL) for name in names):
        return _PARALLEL + wrapper_prefix([name.removeprefix(_PARALLEL) for name in names])
    return ""


def strip_wrappers(weights: Weights) -> Weights:
    plain = OrderedDict((plain_name(name), value) for name, value in weights.items())
    if metadata := torch_private.layer_versions(weights):
        paths = ((plain_name(f"{path}.").removesuffix("."), v) for path, v in metadata.items())
        torch_private.set_layer_versions(plain, OrderedDict(paths))
    if prefix := wrapper_prefix(plain):
        consume_prefix_in_state_dict_if_present(plain, prefix)
    return plain


def merge_weights(weights: Weights, others: Weights) -> Weights:
    """Like `weights | others`, but keeps the layers' versions in the state dict's `_metadata`."""
    result: Any = copy.copy(weights)
    result.update(others)
    return result


def tied_names(weights: Weights) -> dict[str, list[str]]:
    """For each name, all the names of the same tensor."""
    groups: dict[object, list[str]] = {}
    for name, value in weights.items():
        has_address = isinstance(value, Tensor) and not value.is_sparse and value.numel()
        key = (value.data_ptr(), value.shape, value.stride()) if has_address else name
        groups.setdefault(key, []).append(name)
    return {name: names for names in groups.values() for name in names}
