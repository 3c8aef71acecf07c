"""Copies of a model without its values, for other people's loading code to work on."""

import copy
from typing import Any

import torch
from torch import nn

from unbroken import torch_private
from unbroken.checkpointing.state_dicts import plain_paths
from unbroken.interop.names import Weights


def skeleton(model: nn.Module, whole: Weights) -> dict[str, Any]:
    """Each layer's copy, by the prefix of its plain names. Loading cannot change `model` by them.

    `whole` is the model's state dict, with the whole shapes of weights that workers share out.
    """
    layers = dict(model.named_modules(remove_duplicate=False))
    innermost = {path: layers[wrapped] for wrapped, path in plain_paths(model).items()}
    copies: dict[str, Any] = {}
    for path, layer in innermost.items():
        prefix = path and f"{path}."
        copies[prefix] = blank = object.__new__(type(layer))
        vars(blank).update(
            (key, copy.copy(value) if isinstance(value, dict) else value)
            for key, value in vars(layer).items()
        )
        for kind in (torch_private.PARAMETERS, torch_private.BUFFERS):
            for name, tensor in (tensors := vars(blank)[kind]).items():
                if tensor is not None:
                    shape = whole.get(prefix + name, tensor).shape
                    empty = torch.empty(shape, dtype=tensor.dtype, device="meta")
                    is_parameter = isinstance(tensor, nn.Parameter)
                    tensors[name] = nn.Parameter(empty, False) if is_parameter else empty
        if path:
            parent, dot, name = path.rpartition(".")
            copies[parent + dot].add_module(name, blank)
    return copies
