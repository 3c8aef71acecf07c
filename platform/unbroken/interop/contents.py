"""Finding the model, its EMAs, its optimizer and the step in whatever a trainer has saved.

A part is known by its form, and its role by the words in its key. A checkpoint of several files is
read as a dict with a key for each file.
"""

import contextlib
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from unbroken.errors import InputError
from unbroken.interop.names import (
    Weights,
    merge_weights,
    plain_name,
    strip_wrappers,
    wrapper_prefix,
)
from unbroken.interop.prefixes import as_average_of, inner_averages, names_an_average, words_in
from unbroken.interop.source import Source
from unbroken.wording import did_you_mean, listed

MODEL_KEYS = ("model_state_dict", "module", "model", "state_dict")  # the first that is there wins
STEP_KEYS = ("global_step", "step", "steps", "global_steps", "iteration", "iter", "iter_num")

_DEPTH = 6
_LONGEST_LIST = 64  # of optimizers, say. A longer list is data.
_OPTIMIZER_WORDS = {"opt", "optim", "optimizer", "optimizers", "optimiser"}
_FILLER = {"model", "net", "module", "state", "states", "dict", "ema", "scaler", *_OPTIMIZER_WORDS}


class AmbiguousKeyError(InputError):
    """The caller puts the checkpoint's name before its message."""


@dataclass
class Parts:
    """Each by its key, with dots between the levels."""

    weights: dict[str, Weights] = field(default_factory=dict)
    unnamed_emas: dict[str, Any] = field(default_factory=dict)
    optimizers: dict[str, Any] = field(default_factory=dict)
    scalers: dict[str, Any] = field(default_factory=dict)
    others: list[str] = field(default_factory=list)  # an optimizer's state in some other form
    _seen: set[int] = field(default_factory=set)  # a container may hold itself

    def collect(self, value: Any, path: tuple[str, ...] = ()) -> None:
        is_list, key = isinstance(value, list | tuple), ".".join(path)
        if is_list and value and isinstance(value[0], Tensor) and names_an_average(key):
            self.unnamed_emas[key] = value
            return
        if is_list and len(value) <= _LONGEST_LIST:
            children: Mapping[Any, Any] = dict(enumerate(value))
        elif isinstance(value, Mapping) and not self._take(value, path):
            children = value
        else:
            return
        if len(path) < _DEPTH and id(value) not in self._seen:
            self._seen.add(id(value))
            for name, child in children.items():
                self.collect(child, (*path, str(name)))

    def _take(self, value: Mapping[Any, Any], path: tuple[str, ...]) -> bool:
        key = ".".join(path)
        words = words_in(key)
        if "state" in value and "param_groups" in value:
            self.optimizers[key] = value
        elif isinstance(value.get("shadow_params"), list | tuple):
            self.unnamed_emas[key] = value["shadow_params"]
        elif words & _OPTIMIZER_WORDS and "scaler" not in words:
            if any(isinstance(each, Mapping) and "param_groups" in each for each in value.values()):
                return False
            self.others += [key] if value else []
        elif _is_state_dict(value, is_expected=not path or key in MODEL_KEYS):
            self.weights[key] = value
        elif path and ("growth_factor" in value or "scaler" in words_in(path[-1])):
            self.scalers[key] = value
        else:
            return False
        return True


def read_contents(
    content: Mapping[str, Any],
    key: str | None,
    favourites: Sequence[str] = (),
    is_average: Callable[[str], bool] = names_an_average,
) -> Source:
    """`key` is the user's choice of the model, and `favourites` those of a known layout."""
    (parts := Parts()).collect(content)
    models = [each for each in parts.weights if not is_average(each)]
    chosen = _choose(parts.weights, models, key, [*favourites, *MODEL_KEYS])
    if not parts.weights:
        raise TypeError(f"expected tensors by name, and found the keys {listed(content) or 'none'}")
    own = _KeysOfModel(chosen or "", models)

    raw = None if chosen is None else _weights(parts.weights[chosen])
    emas: dict[str, Weights] = {}
    for each in own.of([each for each in parts.weights if is_average(each) and each != chosen]):
        average = _weights(parts.weights[each])
        is_named_alike = raw is None or (len(models) == 1 and average.keys() & raw.keys())
        if named := average if raw is None or is_named_alike else as_average_of(raw, average, each):
            emas[each] = named
    lists = [] if emas or raw is None else own.of(parts.unnamed_emas)[:1]
    inner = inner_averages(raw) if raw and not (emas or lists) else None
    names = ["ema", *(f"ema{number}" for number in range(2, len(emas) + 1))]
    averages = [merge_weights(inner.rest, inner.values)] if inner else emas.values()
    optimizers = {
        each: _optimizer(parts.optimizers[each]) for each in own.likeliest(parts.optimizers)
    }
    scalers = own.of(parts.scalers)[:1]

    keys = {"raw": chosen} | dict(zip(names, [*emas, *lists], strict=False))
    used = {*keys.values(), *optimizers}
    present = [*parts.weights, *parts.unnamed_emas, *parts.optimizers, *parts.others]
    source = Source(
        "bare" if chosen == "" else "nested",
        ({} if raw is None else {"raw": raw}) | dict(zip(names, averages, strict=False)),
        unnamed_ema=_tensors(parts.unnamed_emas[lists[0]]) if lists else None,
        step=None if chosen == "" else first_count(content, STEP_KEYS),
        scaler=dict(parts.scalers[scalers[0]]) if scalers else None,
        keys={role: each for role, each in keys.items() if each},
        inner_ema=inner,
        undecided_optimizers=optimizers,
        ignored=tuple(each for each in present if each not in used),
    )
    return source.with_fitting_optimizer()


def _choose(
    weights: Collection[str], models: list[str], key: str | None, favourites: list[str]
) -> str | None:
    """None if there are only EMAs."""
    if key is not None:
        if key not in weights:
            has = listed(filter(None, weights), 20) or "one, without a key"
            hint = did_you_mean(key, weights)
            raise AmbiguousKeyError(f"has no state dict under the key {key!r}.{hint} It has {has}.")
        return key
    if len(models) < 2:
        return next(iter(models), None)
    for favourite in favourites:
        if favourite in models:
            return favourite
    raise AmbiguousKeyError(
        f"holds several state dicts: {listed(models, 20)}. Say which is the model with --init-key, "
        "or for `export` with --key."
    )


class _KeysOfModel:
    """Which keys belong to the chosen model. Beside `netD`, `netG` has `opt_g`, not `ema_disc`."""

    def __init__(self, chosen: str, models: Collection[str]) -> None:
        others = set().union(*(words_in(model) for model in models if model != chosen))
        self._own = words_in(chosen) - others - _FILLER
        self._others = others - words_in(chosen) - _FILLER

    def of(self, keys: Collection[str]) -> list[str]:
        """All but the other models' keys, the likeliest first."""
        return sorted((key for key in keys if self._rank(key)[0] <= 0), key=self._rank)

    def likeliest(self, keys: Collection[str]) -> list[str]:
        own = self.of(keys)
        return [key for key in own if self._rank(key) == self._rank(own[0])]

    def _rank(self, key: str) -> tuple[int, int]:
        """Lowest for a key that names this model, and then for one with no other word."""
        words = words_in(key) - _FILLER
        strange = sum(not _likeness({word}, self._own) for word in words)
        return _likeness(words, self._others) - _likeness(words, self._own), strange


def _likeness(some: set[str], others: set[str]) -> int:
    """2 if they share a word, 1 if a word is a prefix of another, and else 0."""
    is_short_for = any(a.startswith(b) or b.startswith(a) for a in some for b in others)
    return 2 if some & others else int(is_short_for)


def _is_state_dict(value: Mapping[Any, Any], is_expected: bool) -> bool:
    """Random states and scores are dicts of tensors too, but of bytes and of scalars."""
    tensors = {name: each for name, each in value.items() if isinstance(each, Tensor)}
    is_pure = all(name in tensors or str(name).endswith("_extra_state") for name in value)
    if is_expected and is_pure:
        return bool(value)
    if any(isinstance(v, Mapping) and v and "_extra_state" not in str(k) for k, v in value.items()):
        return False
    layers = (t for name, t in tensors.items() if is_pure or "." in str(name))
    return any(t.ndim and (t.is_floating_point() or t.is_complex()) for t in layers)


def _weights(state: Mapping[Any, Any]) -> Weights:
    for name, value in state.items():
        if not isinstance(name, str) or not (
            isinstance(value, Tensor) or name.endswith("_extra_state")
        ):
            raise TypeError(f"expected tensors by name, and {name} is no tensor")
        if getattr(value, "is_meta", False):
            raise ValueError(f"{name} was saved without its values")
    return strip_wrappers(state)


def _tensors(averages: Sequence[Any]) -> list[Tensor]:
    if not all(isinstance(average, Tensor) for average in averages):
        raise TypeError("its shadow_params are not tensors")
    return list(averages)


def _optimizer(state: Mapping[str, Any]) -> dict[str, Any]:
    groups = [{**group, "params": list(group["params"])} for group in state["param_groups"]]
    for group in groups:  # torch.distributed.checkpoint has names in the place of numbers
        if group["params"] and all(isinstance(each, str) for each in group["params"]):
            group.setdefault("param_names", group["params"])
    names = [plain_name(name) for group in groups for name in group.get("param_names", ())]
    prefix = wrapper_prefix(names)
    for group in groups:
        if "param_names" in group:
            pairs = zip(group["param_names"], group["params"], strict=True)
            group["param_names"] = [plain_name(name).removeprefix(prefix) for name, _ in pairs]
    moments = {index: dict(values) for index, values in state["state"].items()}
    return {"state": moments, "param_groups": groups}


def first_count(content: Mapping[str, Any], keys: Sequence[str]) -> int | None:
    """The first of `keys` that holds a whole number from 0 up."""
    for value in (content.get(key) for key in keys):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if (count := int(value) if isinstance(value, float) else operator.index(value)) >= 0:  # type: ignore[arg-type]
                return count
    return None


def finite_score(value: Any) -> float | None:
    with contextlib.suppress(TypeError, ValueError):
        return float(value) if math.isfinite(float(value)) else None
    return None
