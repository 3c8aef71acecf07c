"""Parameter names: without their wrappers, and for lists that were saved without any."""

import copy
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from torch import Size, Tensor
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

Weights = Mapping[str, Any]
Grouped = Sequence[Sequence[str]]  # parameter names, as an optimizer groups them

_WRAPPERS = ("module.", "_orig_mod.")
_STATISTICS = ("running_mean", "running_var")


def wrapper_prefix(names: Collection[str]) -> str:
    """The wrappers that all of `names` start with. On only some, `module.` is a layer's name."""
    for wrapper in _WRAPPERS:
        if names and all(name.startswith(wrapper) for name in names):
            return wrapper + wrapper_prefix([name.removeprefix(wrapper) for name in names])
    return ""


def unwrapped(weights: Weights) -> Weights:
    plain = OrderedDict(weights)
    if metadata := getattr(weights, "_metadata", None):
        plain._metadata = OrderedDict(metadata)  # type: ignore[attr-defined]
    if prefix := wrapper_prefix(plain):
        consume_prefix_in_state_dict_if_present(plain, prefix)
    return plain


def overlaid(weights: Weights, others: Weights) -> Weights:
    """`weights | others`, with the layers' versions that a state dict carries."""
    result: Any = copy.copy(weights)
    result.update(others)
    return result


def ties(weights: Weights) -> dict[str, list[str]]:
    """For each name, all the names of the same tensor."""
    groups: dict[object, list[str]] = {}
    for name, value in weights.items():
        has_place = isinstance(value, Tensor) and not value.is_sparse and value.numel()
        key = (value.data_ptr(), value.shape, value.stride()) if has_place else name
        groups.setdefault(key, []).append(name)
    return {name: names for names in groups.values() for name in names}


def in_order_of(weights: Weights, groups: Grouped) -> list[list[str]]:
    """Each group in the order in which the model of `weights` gives its parameters."""
    places = _places(weights)
    return [sorted(group, key=lambda name: places.get(name, len(places))) for group in groups]


def optimizer_orders(groups: Grouped, own: Weights, theirs: Weights) -> list[Grouped]:
    """How a source's optimizer may have listed a recipe's `groups`, the likeliest first.

    A recipe whose groups merely follow its `own` model says nothing of the source's order.
    """
    given, places = list(map(list, groups)), _places(theirs)
    plain = in_order_of(theirs, given)
    by_layer = sorted(plain, key=lambda group: [places.get(name, len(places)) for name in group])
    is_deliberate = given != in_order_of(own, given)
    return [given, plain, by_layer] if is_deliberate else [plain, given, by_layer]


def pairings(
    shapes: Sequence[Sequence[Size | None]], weights: Weights, guesses: Iterable[Grouped]
) -> list[list[list[str | None]]]:
    """The ways to name the grouped `shapes` after `weights`: each of the `guesses` that fits.

    If none does, each group is held to follow the order of `weights`, provided that this leaves
    just one way. A shape of None fits anything, and gets no name.
    """

    def fits(shape: Size | None, name: str) -> bool:
        return shape is None or getattr(weights.get(name), "shape", None) == shape

    def named(names: Grouped) -> list[list[str | None]]:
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
    # Every pairing in order lies between the earliest and the latest.
    order = _possible_parameters(weights)
    first = named([earliest(group, order) for group in shapes])
    last = named([earliest(group[::-1], order[::-1])[::-1] for group in shapes])
    taken = [name for group in first for name in group if name is not None]
    return [first] if first == last and all(taken) and len(set(taken)) == len(taken) else []


def _places(weights: Weights) -> dict[str, int]:
    """A tied weight comes where its first name does."""
    places = {name: place for place, name in enumerate(weights)}
    return {name: places[names[0]] for name, names in ties(weights).items()}


def _possible_parameters(weights: Weights) -> list[str]:
    tied = ties(weights)
    return [
        name
        for name, value in weights.items()
        if isinstance(value, Tensor)
        and (value.is_floating_point() or value.is_complex())
        and name.rpartition(".")[2] not in _STATISTICS
        and tied[name][0] == name
    ]
