"""Fitting a source's weights and optimizer state to a model that may not be quite the same."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from unbroken.exchange.names import Grouped, Weights, ties
from unbroken.wording import listed, printable

_ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass
class Misfit:
    missing: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    reshaped: dict[str, str] = field(default_factory=dict)

    def lines(self, most: int) -> list[str]:
        kinds = {
            "not in the source": self.missing,
            "not in the model": self.unused,
            "of another shape": [f"{name} ({how})" for name, how in self.reshaped.items()],
        }
        return [f"{kind}: {listed(names, most)}" for kind, names in kinds.items() if names]


def fit_weights(
    own: Weights, given: Weights, needed: Collection[str] | None = None
) -> tuple[dict[str, Any], Misfit]:
    """Those of `given` that fit the state dict `own`, by its names. No value is read."""
    fitted, tied = {}, ties(own)
    misfit = Misfit(unused=[name for name in given if name not in own] if needed is None else [])
    for name, value in own.items():
        if needed is not None and tied[name][0] not in needed:
            continue
        # safetensors files often hold a tied weight under one of its names only.
        found = next((alias for alias in (name, *tied[name]) if alias in given), None)
        if found is None:
            misfit.missing.append(name)
        elif (theirs := _shape(given[found])) != _shape(value):
            misfit.reshaped[name] = f"{theirs} in the source, {_shape(value)} in the model"
        else:
            fitted[name] = given[found]
    return fitted, misfit


def torn_ties(own: Weights, fitted: Weights) -> list[str] | None:
    """Names that are one tensor in the model, and have different values in `fitted`."""
    for name, names in ties(own).items():
        values = [fitted[alias] for alias in (names[0], name) if alias in fitted]
        if name != names[0] and len(values) == 2 and not torch.equal(*values):
            return names
    return None


def fit_optimizer(
    optimizer: torch.optim.Optimizer,
    names: Grouped,
    moments: Mapping[str, Mapping[str, Any]],
    theirs: Mapping[str, Any],
) -> dict[str, Any]:
    """A state dict for `optimizer`, with its own groups and settings and the given `moments`.

    `theirs` is a parameter group of the optimizer that these come from. Raises ValueError if that
    was of another kind.
    """
    fresh = optimizer.state_dict()
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    if not is_adam and (unknown := optimizer.defaults.keys() - theirs.keys()):
        raise ValueError(
            f"it is no {type(optimizer).__name__}: it has no {listed(sorted(unknown))}"
        )
    places = {
        name: (index, weight, group)
        for group, saved, own in zip(
            optimizer.param_groups, fresh["param_groups"], names, strict=True
        )
        for name, index, weight in zip(own, saved["params"], group["params"], strict=True)
    }
    state = dict(fresh["state"])
    for name in filter(places.__contains__, moments):  # in their order, so a fork's files are equal
        (index, weight, group), given = places[name], moments[name]
        if is_adam:  # some count steps by group
            given = _for_adam({"step": theirs.get("step"), **given}, weight, group["amsgrad"])
        state[index] = {key: _laid_out_like(weight, value) for key, value in given.items()}
    return {"state": state, "param_groups": fresh["param_groups"]}


def _for_adam(given: Mapping[str, Any], weight: Tensor, amsgrad: bool) -> dict[str, Any]:
    keys = (*_ADAM_MOMENTS, "max_exp_avg_sq") if amsgrad else _ADAM_MOMENTS
    lacking = [key for key in keys if _shape(given.get(key)) != _shape(weight)]
    if lacking or given["step"] is None:
        raise ValueError(f"Adam needs {printable((*lacking, 'step')[0])} for each weight")
    step = torch.tensor(float(given["step"]), dtype=torch.float32)
    return {"step": step, **{key: given[key].to(weight.dtype) for key in keys}}


def _laid_out_like(weight: Tensor, value: Any) -> Any:
    """Fused optimizers walk a weight and its moments in memory order, without a check."""
    if _shape(value) != _shape(weight) or value.is_sparse or value.stride() == weight.stride():
        return value
    return torch.empty_like(weight, dtype=value.dtype, device="cpu").copy_(value)


def _shape(value: Any) -> list[int] | None:
    return list(value.shape) if isinstance(value, Tensor) else None
