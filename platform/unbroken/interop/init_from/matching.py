"""Matching a source's weights and optimizer state to a model that may differ from its own."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from unbroken.interop.names import NameGroups, Weights, tied_names
from unbroken.wording import listed, printable

_ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass
class Mismatch:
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


def match_weights(
    model: Weights, given: Weights, needed: Collection[str] | None = None
) -> tuple[dict[str, Any], Mismatch]:
    """The weights of `given` that match the state dict `model` in name and shape, and the rest."""
    matched = {}
    tied = tied_names(model)
    mismatch = Mismatch()
    if needed is None:
        mismatch.unused = [name for name in given if name not in model]
    for name, value in model.items():
        if needed is not None and tied[name][0] not in needed:
            continue
        # safetensors files often hold a tied weight under one of its names only.
        found = next((alias for alias in (name, *tied[name]) if alias in given), None)
        if found is None:
            mismatch.missing.append(name)
        elif (shape := _shape(given[found])) != _shape(value):
            mismatch.reshaped[name] = f"{shape} in the source, {_shape(value)} in the model"
        else:
            matched[name] = given[found]
    return matched, mismatch


def conflicting_ties(model: Weights, matched: Weights) -> list[str] | None:
    """Names that are one tensor in the model, and have different values in `matched`."""
    for name, names in tied_names(model).items():
        values = [matched[alias] for alias in (names[0], name) if alias in matched]
        if len(values) == 2 and values[0] is not values[1] and not torch.equal(*values):
            return names
    return None


def match_optimizer(
    optimizer: torch.optim.Optimizer,
    names: NameGroups,
    moments: Mapping[str, Mapping[str, Any]],
    source_groups: Sequence[Mapping[str, Any]],
    running_values: Collection[str],
    whole_shapes: Mapping[Tensor, tuple[int, ...]],
) -> dict[str, Any]:
    """A state dict for `optimizer`, with its own groups and settings and the given `moments`.

    `running_values` are the keys of the source's groups that hold state and no setting. Raises
    ValueError if the source's optimizer is of another kind. `whole_shapes` has the weights that
    are split among workers.
    """
    fresh, source_group = optimizer.state_dict(), source_groups[0]
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    settings = getattr(optimizer, "defaults", optimizer.param_groups[0])  # a wrapper may have none
    if not is_adam and (unknown := settings.keys() - source_group.keys()):
        raise ValueError(
            f"it is no {type(optimizer).__name__}: it has no {listed(sorted(unknown))}"
        )
    groups = zip(optimizer.param_groups, fresh["param_groups"], names, strict=True)
    parameters = {
        name: (index, weight, group)
        for group, saved, group_names in groups
        for name, index, weight in zip(group_names, saved["params"], group["params"], strict=True)
    }
    state = dict(fresh["state"])
    for name, given in moments.items():  # keep the source's order, so that a fork's files equal it
        if name not in parameters:
            continue
        index, weight, group = parameters[name]
        if is_adam:  # some implementations count steps in the group
            whole = weight.new_empty(whole_shapes.get(weight, weight.shape), device="meta")
            given = _for_adam({"step": source_group.get("step"), **given}, whole, group["amsgrad"])
        state[index] = {key: _with_strides_of(weight, value) for key, value in given.items()}
    for ours, theirs in zip(fresh["param_groups"], itertools.cycle(source_groups)):
        for key in filter(running_values.__contains__, theirs):
            if key in ours or not is_adam:
                ours[key] = theirs[key]
        ours["params"] = ours.pop("params")  # last, as in any saved group
    return {"state": state, "param_groups": fresh["param_groups"]}


def _for_adam(given: Mapping[str, Any], weight: Tensor, amsgrad: bool) -> dict[str, Any]:
    keys = (*_ADAM_MOMENTS, "max_exp_avg_sq") if amsgrad else _ADAM_MOMENTS
    lacking = [key for key in keys if _shape(given.get(key)) != _shape(weight)]
    if lacking or given["step"] is None:
        raise ValueError(f"Adam needs {printable((*lacking, 'step')[0])} for each weight")
    step = torch.tensor(float(given["step"]), dtype=torch.float32)
    dtype = torch.promote_types(weight.dtype, torch.float32)  # that of its master weight
    return {"step": step, **{key: given[key].to(dtype) for key in keys}}


def _with_strides_of(weight: Tensor, value: Any) -> Any:
    """Fused optimizers silently assume that a weight and its moments have equal strides."""
    if _shape(value) != _shape(weight) or value.is_sparse or value.stride() == weight.stride():
        return value
    return torch.empty_like(weight, dtype=value.dtype, device="cpu").copy_(value)


def _shape(value: Any) -> list[int] | None:
    return list(value.shape) if isinstance(value, Tensor) else None


def changed_settings(
    old: list[dict[str, Any]], new: list[dict[str, Any]], keys: Iterable[str]
) -> list[str]:
    """`key old -> new` for each of `keys` that two lists of parameter groups disagree on."""
    changes = []
    for key in keys:
        before, after = (
            listed(dict.fromkeys(_show(group[key]) for group in groups if key in group))
            for groups in (old, new)
        )
        if before and after and before != after:
            changes.append(f"{key} {before} -> {after}")
    return changes


def _show(value: Any) -> str:
    """One spelling for 0 and 0.0, and for a tuple and a list."""
    if isinstance(value, tuple | list):
        return f"[{','.join(map(_show, value))}]"
    return f"{value:.12g}" if isinstance(value, int | float) else str(value)
