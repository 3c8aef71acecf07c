"""Loading an optimizer's state as it was saved."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def load_optimizer(optimizer: torch.optim.Optimizer, state: Mapping[str, Any]) -> None:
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
