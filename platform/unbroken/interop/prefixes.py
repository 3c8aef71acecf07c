"""The prefixes that a model's names get when it is a part of something larger."""

import re
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, Self

from unbroken import torch_private
from unbroken.errors import InputError
from unbroken.interop.names import Weights

_AVERAGE_WORDS = {"ema", "avg", "average", "averaged", "shadow", "swa"}


class Rename(NamedTuple):
    """Take the names that begin with `old`, and put `new` in its place."""

    old: str
    new: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        """From `OLD` or `OLD=NEW`. The dot at the end of each is optional."""
        old, _, new = (part.strip().removesuffix(".") for part in text.partition("="))
        if not (old or new) or "=" in new:
            raise InputError(f"A prefix is OLD or OLD=NEW, as in model. or =net., not {text!r}.")
        return cls(old and f"{old}.", new and f"{new}.")

    def __str__(self) -> str:
        return f"{self.old}={self.new}" if self.new else self.old

    def of(self, name: str) -> str | None:
        return self.new + name.removeprefix(self.old) if name.startswith(self.old) else None

    def apply(self, weights: Weights) -> Weights:
        renamed: Any = OrderedDict(
            (new, value) for name, value in weights.items() if (new := self.of(name))
        )
        paths = ((self.of(f"{p}." if p else ""), v) for p, v in _versions(weights).items())
        if versions := {path.removesuffix("."): v for path, v in paths if path is not None}:
            torch_private.set_layer_versions(renamed, OrderedDict(versions))
        return renamed


def words_in(key: str) -> set[str]:
    """`netG_ema2` has net, g, ema and 2."""
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", key)}


def names_an_average(key: str) -> bool:
    return bool(words_in(key) & _AVERAGE_WORDS)


def best_renames(given: Weights, wanted: Weights) -> list[Rename]:
    """Those under which most of `given` has the names and shapes of `wanted`. Several may tie.

    Over half of the names on one side must fit.
    """
    names: Counter[Rename] = Counter()
    shapes: Counter[Rename] = Counter()

    def note(rename: Rename, name: str, target: str) -> None:
        names[rename] += 1
        shapes[rename] += _shape(given[name]) == _shape(wanted[target])

    common_old, common_new = _common_prefixes(given), _common_prefixes(wanted)
    for name in given:
        for old in _prefixes(name):
            for new in common_new:
                if (target := new + name.removeprefix(old)) in wanted:
                    note(Rename(old, new), name, target)
    for target in wanted:
        for new in (prefix for prefix in _prefixes(target) if prefix not in common_new):
            for old in common_old:
                if (name := old + target.removeprefix(new)) in given:
                    note(Rename(old, new), name, target)
    enough = min(len(given), len(wanted)) / 2
    scores = {r: (shapes[r], names[r], -r.new.count(".")) for r in names if names[r] > enough}
    best = max(scores.values(), default=(0,))
    return [rename for rename, score in scores.items() if score == best and best[0]]


def as_average_of(raw: Weights, average: Weights, key: str) -> Weights | None:
    """The `average` found under `key`, with the names of `raw`. None if it does not fit those.

    EMA libraries add a prefix and a few counters, hold the raw model too, or drop the dots.
    """
    if renames := best_renames(average, raw):
        marked = [rename for rename in renames if names_an_average(rename.old.split(".")[-2:][0])]
        named = [rename for rename in marked or renames if words_in(rename.new) <= words_in(key)]
        if len(chosen := named or marked or renames) == 1:
            return {name: v for name, v in chosen[0].apply(average).items() if name in raw}
    for prefix in dict.fromkeys(p for name in raw for p in [*_prefixes(name)][:2]):
        plain = {n.removeprefix(prefix).replace(".", ""): n for n in raw if n.startswith(prefix)}
        found = {plain[name]: value for name, value in average.items() if name in plain}
        if 2 * len(found) > len(average) and all(_shape(raw[n]) == _shape(found[n]) for n in found):
            return found
    return None


class InnerAverages(NamedTuple):
    """The EMAs that are parts of a state dict."""

    prefixes: tuple[str, ...]
    rest: Weights  # the other parts
    values: Weights  # under the names of what they average


def inner_averages(weights: Weights) -> InnerAverages | None:
    def without(prefixes: tuple[str, ...]) -> Weights:
        return {name: value for name, value in weights.items() if not name.startswith(prefixes)}

    tops = dict.fromkeys(name.partition(".")[0] for name in weights if "." in name)
    marked = tuple(f"{top}." for top in tops if names_an_average(top))
    raw = without(marked)
    found = {
        prefix: average
        for prefix in (marked if raw else ())
        if (average := as_average_of(raw, Rename(prefix).apply(weights), prefix))
    }
    values = {name: value for each in reversed(found.values()) for name, value in each.items()}
    return InnerAverages(tuple(found), without(tuple(found)), values) if found else None


def _prefixes(name: str) -> Iterator[str]:
    """`a.b.c` has the empty one, `a.` and `a.b.`."""
    yield ""
    yield from (name[: dot.end()] for dot in re.finditer(r"\.", name))


def _common_prefixes(names: Collection[str]) -> list[str]:
    first = next(iter(names), "")
    return [prefix for prefix in _prefixes(first) if all(n.startswith(prefix) for n in names)]


def _versions(weights: Weights) -> Any:
    return torch_private.layer_versions(weights) or {}


def _shape(value: Any) -> Any:
    return getattr(value, "shape", None)
