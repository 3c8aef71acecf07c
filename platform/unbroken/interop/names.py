"""Parameter names: removing wrappers' prefixes, and naming tensors that were saved as lists."""

import copy
import re
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from torch import Size, Tensor
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

Weights = Mapping[str, Any]
NameGroups = Sequence[Sequence[str]]  # parameter names, as an optimizer groups them

# What torch.compile, activation checkpointing and FSDP put into names. No layer is called so.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_PARALLEL = "module."
_STATISTICS = ("running_mean", "running_var")


def plain_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


def wrapper_prefix(names: Collection[str]) -> str:
    """What DDP has put before all `names`. If only some have `module.`, it may be a layer."""
    if names and all(name.startswith(_PARALLEL) for name in names):
        return _PARALLEL + wrapper_prefix([name.removeprefix(_PARALLEL) for name in names])
    return ""


def strip_wrappers(weights: Weights) -> Weights:
    plain = OrderedDict((plain_name(name), value) for name, value in weights.items())
    if metadata := getattr(weights, "_metadata", None):
        paths = ((plain_name(f"{path}.").removesuffix("."), v) for path, v in metadata.items())
        plain._metadata = OrderedDict(paths)  # type: ignore[attr-defined]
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


def in_order_of(weights: Weights, groups: NameGroups) -> list[list[str]]:
    """Sort each group into the order of the state dict `weights`."""
    positions = _positions(weights)
    return [sorted(group, key=lambda name: positions.get(name, len(positions))) for group in groups]


def optimizer_orders(groups: NameGroups, model: Weights, source: Weights) -> list[NameGroups]:
    """How a source's optimizer may have listed a recipe's `groups`, the likeliest first.

    If the groups merely follow the recipe's model, they say nothing about the source's order.
    """
    given = [list(group) for group in groups]
    positions = _positions(source)
    plain = in_order_of(source, given)
    by_layer = sorted(
        plain, key=lambda group: [positions.get(name, len(positions)) for name in group]
    )
    is_deliberate = given != in_order_of(model, given)
    return [given, plain, by_layer] if is_deliberate else [plain, given, by_layer]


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
