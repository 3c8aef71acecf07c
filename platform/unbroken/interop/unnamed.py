"""Naming the tensors that a trainer saved as lists: some EMAs, and an optimizer's moments."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Size, Tensor

from unbroken.errors import InputError
from unbroken.interop.names import NameGroups, Weights, merge_weights, tied_names
from unbroken.interop.source import Source, parameter_shape
from unbroken.wording import listed

_STATISTICS = ("running_mean", "running_var")


def named_weights(source: Source, name: str, trainable: list[str] | None) -> Weights:
    """`trainable` names a recipe's parameters, for an EMA that was saved without names."""
    if name in source.weights:
        return source.weights[name]
    if not source.is_in_order:
        raise InputError(
            f"The EMA of {source} is a list of unnamed tensors, and safetensors has not kept the "
            "order of the weights. Give --recipe, whose model has it, or --weights raw."
        )
    assert source.unnamed_ema
    raw, shapes = source.weights["raw"], [average.shape for average in source.unnamed_ema]
    found = pairings([shapes], raw, [in_order_of(raw, [trainable])] if trainable else [])
    if not found:
        advice = (
            "The recipe must train the same parameters. Otherwise take the raw weights."
            if trainable
            else "Give --recipe, whose model says which are trained, or --weights raw."
        )
        raise InputError(
            f"The EMA of {source} is a list of {len(shapes)} unnamed tensors, and their order "
            f"and shapes do not settle which weights they average. {advice}"
        )
    tied, pairs = tied_names(raw), zip(found[0][0], source.unnamed_ema, strict=True)
    return merge_weights(raw, {alias: mean for key, mean in pairs for alias in tied[str(key)]})


def named_moments(
    source: Source, optimizer: Mapping[str, Any], guesses: Iterable[NameGroups]
) -> dict[str, dict[str, Any]] | None:
    """The optimizer's state by parameter name. None if the names cannot be inferred.

    Raises ValueError if they can in several ways.
    """
    groups, state, guesses = optimizer["param_groups"], optimizer["state"], list(guesses)
    names = [group.get("param_names") for group in groups]
    if not all(name is not None for name in names):
        shapes = [[parameter_shape(state.get(i, {})) for i in group["params"]] for group in groups]
        if not (found := pairings(shapes, source.first_weights, guesses)):
            # It may also list a frozen part that the recipe's model lacks, such as a teacher.
            used = [g | {"params": [i for i in g["params"] if state.get(i)]} for g in groups]
            fewer = {"state": state, "param_groups": used}
            has_idle = any(not state.get(i) for group in groups for i in group["params"])
            return named_moments(source, fewer, guesses) if has_idle else None
        _require_one_order(found)
        names = found[0]
    owners = {
        index: name
        for group, its_names in zip(groups, names, strict=True)
        for index, name in zip(group["params"], its_names, strict=True)
    }
    return {owners[i]: dict(moments) for i, moments in state.items() if moments and owners.get(i)}


def in_order_of(weights: Weights, groups: NameGroups) -> list[list[str]]:
    """Sort each group into the order of the state dict `weights`."""
    positions = _positions(weights)
    return [sorted(group, key=lambda name: positions.get(name, len(positions))) for group in groups]


def optimizer_orders(groups: NameGroups, source: Weights) -> list[NameGroups]:
    """How a source's optimizer may have listed a recipe's `groups`."""
    given = [list(group) for group in groups]
    positions = _positions(source)
    plain = in_order_of(source, given)
    by_layer = sorted(
        plain, key=lambda group: [positions.get(name, len(positions)) for name in group]
    )
    return [given, plain, by_layer]


def pairings(
    shapes: Sequence[Sequence[Size | None]], weights: Weights, guesses: Iterable[NameGroups]
) -> list[list[list[str | None]]]:
    """The possible names for a grouped list of tensors: each of `guesses` that fits `shapes`.

    If no guess fits, assume that each group follows the order of `weights`, provided that this
    leaves exactly one pairing. A shape of None fits anything, and gets no name.
    """

    def fits(shape: Size | None, name: str) -> bool:
        return shape is None or getattr(weights.get(name), "shape", None) == shape

    def named(names: NameGroups) -> list[list[str | None]]:
        return [
            [None if shape is None else name for shape, name in zip(*group, strict=True)]
            for group in zip(shapes, names, strict=True)
        ]

    def earliest(group: Sequence[Size | None], order: Iterable[str]) -> list[str]:
        remaining = iter(order)
        return [next((name for name in remaining if fits(shape, name)), "") for shape in group]

    if fitting := [
        named(guess)
        for guess in guesses
        if list(map(len, guess)) == list(map(len, shapes))
        and all(all(map(fits, *group)) for group in zip(shapes, guess, strict=True))
    ]:
        return fitting
    # Match greedily from the front and from the back. If both agree, the pairing is unique.
    order = _possible_parameters(weights)
    first = named([earliest(group, order) for group in shapes])
    last = named([earliest(group[::-1], order[::-1])[::-1] for group in shapes])
    taken = [name for group in first for name in group if name is not None]
    return [first] if first == last and all(taken) and len(set(taken)) == len(taken) else []


def _positions(weights: Weights) -> dict[str, int]:
    """The position of each name in `weights`. Tied weights take that of their first name."""
    positions = {name: index for index, name in enumerate(weights)}
    return {name: positions[names[0]] for name, names in tied_names(weights).items()}


def _possible_parameters(weights: Weights) -> list[str]:
    tied = tied_names(weights)
    return [
        name
        for name, value in weights.items()
        if isinstance(value, Tensor)
        and (value.is_floating_point() or value.is_complex())
        and name.rpartition(".")[2] not in _STATISTICS
        and tied[name][0] == name
    ]


def _require_one_order(found: list[list[list[str | None]]]) -> None:
    places = zip(*(itertools.chain(*groups) for groups in found), strict=True)
    if ambiguous := [names[0] for names in places if len(set(names)) > 1]:
        raise ValueError(
            f"it names no parameters, and the moments of {listed(ambiguous)} fit in more than one "
            "order. Give build_model and build_optimizer the order of the source's weights, or "
            "save each of the source's param_groups with its param_names"
        )
