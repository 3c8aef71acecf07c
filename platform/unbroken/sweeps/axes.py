"""One swept key: a list of values, or Ray Tune's samplers, which may be nested."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

from pydantic import TypeAdapter
from ray import tune
from ray.tune.search import sample

from unbroken.errors import InputError
from unbroken.settings import limits
from unbroken.settings.bounds import check_extent
from unbroken.settings.config import PREFIX
from unbroken.settings.schema import Options, Settings
from unbroken.settings.text import show_value
from unbroken.sweeps.formatting import is_numeric
from unbroken.wording import did_you_mean, shortened

_RANGES = {"uniform": tune.uniform, "loguniform": tune.loguniform, "randint": tune.randint}
_FORMS = [*_RANGES, "choice"]
_GRID = "grid_search"
_EDGE_SHARE = 0.05  # a value in the outer 5% of a sampled range lies on its edge


@dataclass(frozen=True)
class Axis:
    key: str
    values: list[Any] | None = None  # a grid, or what a choice chooses from
    sampler: Any = None  # a Tune domain, or a value with domains inside it; None for a grid

    @classmethod
    def parse(
        cls, key: str, written: Any, options_type: type[Options], may_repeat: bool = False
    ) -> Self:
        if hasattr(written, "tolist"):
            written = written.tolist()
        check_extent({key: written})
        fits = functools.partial(accepts, options_type, key)
        if _is_grid(written):
            written = {_GRID: [_with_samplers(key, each, fits) for each in written[_GRID]]}
        elif isinstance(written, list | tuple | range):
            written = [_with_samplers(key, each, fits) for each in written]
            # To Tune, a list with a sampler is one value, as in betas = [uniform(0.8, 0.9), 0.99].
            if not (_is_drawn(written) and not any(map(fits, _extremes({_GRID: written})))):
                written = {_GRID: written}
        elif _is_form(written) or (
            isinstance(written, dict) and len(written) == 1 and not _varies(written)
        ):
            written = _sampler(key, written, fits)
        else:
            written = _with_samplers(key, written, lambda _: False)

        if isinstance(written, sample.Categorical) and not _is_drawn(written.categories):
            return cls(key, _distinct(key, _expanded({_GRID: written.categories})), written)
        if not _is_drawn(written) and any(map(_is_grid, _parts(written))):
            return cls(key, _distinct(key, _expanded(written), may_repeat))
        if _is_drawn(written) and not isinstance(written, sample.Domain):
            return cls(key, sampler=written)
        if not isinstance(written, sample.Domain):
            raise InputError(
                f"space: {key} must be a list, or a sampler such as {{loguniform: [1e-4, 1e-2]}}. "
                "One fixed value goes under `settings:`."
            )
        axis = cls(key, sampler=written)
        if axis.bounds and not axis.bounds[0] < axis.bounds[1]:
            raise InputError(f"space: {key} needs the lower bound first, not {list(axis.bounds)}.")
        return axis

    @property
    def bounds(self) -> tuple[float, float] | None:
        if isinstance(self.sampler, sample.Float | sample.Integer):
            return self.sampler.lower, self.sampler.upper
        return None

    @property
    def is_nested(self) -> bool:
        return self.values is None and len([*_parts(self.sampler)]) > 1

    @property
    def is_computed(self) -> bool:
        return any(isinstance(part, sample.Function) for part in _parts(self.sampler))

    @property
    def _is_logarithmic(self) -> bool:
        if self.values is None:
            return isinstance(self._distribution, sample.LogUniform)
        return is_numeric(self.values) and 0 < 8 * min(self.values) <= max(self.values)

    @property
    def _distribution(self) -> Any:
        return getattr(self.sampler.get_sampler(), "sampler", self.sampler.get_sampler())

    def for_tune(self, as_grid: bool, by_index: bool = False) -> Any:
        if self.values is None:
            return self.sampler
        values = list(range(len(self.values))) if by_index else self.values
        return tune.grid_search(values) if as_grid and not self.sampler else tune.choice(values)

    def extremes(self) -> list[Any]:
        """The sampled values to check in advance: every choice, or both ends of a range."""
        if self.sampler and self.values:
            return self.values
        if self.is_nested:
            return _extremes(self.sampler)
        if self.bounds is None or not all(map(math.isfinite, self.bounds)):
            return []
        low, high = self.bounds
        if isinstance(self.sampler, sample.Integer):
            return [low, high - 1]
        return [math.nextafter(low, high), math.nextafter(high, low)]

    def clipped(self, value: float) -> float:
        """The nearest value in the sampler's range."""
        low, high = self.bounds or (-math.inf, math.inf)
        if isinstance(self.sampler, sample.Integer):
            value, high = round(value), high - 1
        return min(max(value, low), high)

    def describe(self) -> str:
        """sweep.json stores and compares this text, so its form must not change."""
        if self.values is not None:
            return ("choice " if self.sampler else "") + show_value(self.values)
        if self.is_nested:
            return f"nested {_described(self.sampler)}"
        if self.bounds is None:
            return type(self.sampler).__name__.lower()
        numbers = {**vars(self._distribution), "q": getattr(self.sampler.get_sampler(), "q", None)}
        extra = "".join(f" {k}={v:g}" for k, v in numbers.items() if k in ("q", "mean", "sd") and v)
        kind = f"{self._distribution} {type(self.sampler).__name__}".lower()
        return f"{kind} [{self.bounds[0]:g}, {self.bounds[1]:g}]{extra}"

    def edge(self, value: Any) -> str | None:
        """Which end of the range `value` lies at, if any: "lower" or "upper"."""
        if self.values is not None:
            numbers = {v for v in self.values if is_numeric([v])}
            ends = {min(numbers): "lower", max(numbers): "upper"} if len(numbers) > 1 else {}
            return ends.get(value) if is_numeric([value]) else None
        if self.bounds is None or not all(map(math.isfinite, self.bounds)):
            return None
        low, high = self.bounds
        if isinstance(self.sampler, sample.Integer):
            high -= 1  # Tune leaves the upper bound out
        scale = math.log if self._is_logarithmic else float
        share = (scale(value) - scale(low)) / (scale(high) - scale(low)) if low < high else 0.5
        return "lower" if share <= _EDGE_SHARE else "upper" if share >= 1 - _EDGE_SHARE else None


def _distinct(key: str, values: list[Any], may_repeat: bool = False) -> list[Any]:
    values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    if not values:
        raise InputError(f"space: {key} is an empty list.")
    if len(set(map(repr, values))) < len(values) and not may_repeat:
        raise InputError(f"space: {key} has a value twice.")
    return values


def accepts(options_type: type[Options], key: str, value: Any) -> bool:
    """Whether one value of the key can have this type. That tells a value from a list of them."""
    owner = options_type if key in options_type.model_fields else Settings
    if not (field := owner.model_fields.get(key.removeprefix(PREFIX))):
        return False
    try:
        TypeAdapter(field.rebuild_annotation()).validate_python(value)
    except Exception:  # noqa: BLE001 (the recipe's validators may raise anything)
        return False
    return True


def _is_grid(written: Any) -> bool:
    return isinstance(written, dict) and set(written) == {_GRID}


def _children(written: Any) -> list[Any]:
    if isinstance(written, sample.Categorical):
        return written.categories
    if isinstance(written, dict):
        return list(written[_GRID] if _is_grid(written) else written.values())
    return list(written) if isinstance(written, list | tuple) else []


def _rebuilt(written: Any, children: Iterable[Any]) -> Any:
    if _is_grid(written):
        return {_GRID: list(children)}
    return (
        dict(zip(written, children, strict=True)) if isinstance(written, dict) else list(children)
    )


def _parts(written: Any) -> Iterator[Any]:
    yield written
    for child in _children(written):
        yield from _parts(child)


def _is_drawn(written: Any) -> bool:
    return any(isinstance(part, sample.Domain) for part in _parts(written))


def _is_form(written: Any) -> bool:
    return isinstance(written, dict) and len(written) == 1 and written.keys() <= {*_FORMS}


def _varies(written: Any) -> bool:
    return any(isinstance(p, sample.Domain) or _is_grid(p) or _is_form(p) for p in _parts(written))


def _with_samplers(key: str, written: Any, fits: Callable[[Any], bool]) -> Any:
    """With Tune's samplers for YAML's, unless the value `fits` its key as it is written."""
    if (
        not any(map(_is_form, _parts(written)))
        or isinstance(written, sample.Domain)
        or fits(written)
    ):
        return written
    if _is_form(written):
        return _sampler(key, written, fits)
    return _rebuilt(written, (_with_samplers(key, c, lambda _: False) for c in _children(written)))


def _expanded(written: Any) -> list[Any]:
    """Each value that the grids inside it give."""
    if not any(map(_is_grid, _parts(written))):
        return [written]
    each = list(map(_expanded, _children(written)))
    if _is_grid(written):
        return list(itertools.chain(*each))
    limits.TRAININGS.check(math.prod(map(len, each)), "The size of a nested grid")
    return [_rebuilt(written, children) for children in itertools.product(*each)]


def _extremes(written: Any) -> list[Any]:
    """Values that between them hold every choice, and both ends of every range."""
    if not _varies(written):
        return [written]
    each = list(map(_extremes, _children(written)))
    if isinstance(written, sample.Categorical) or _is_grid(written):
        return list(itertools.chain(*each))
    if isinstance(written, sample.Domain):
        return Axis("", sampler=written).extremes()
    count = max(map(len, each)) if all(each) else 0
    return [_rebuilt(written, (own[i % len(own)] for own in each)) for i in range(count)]


def _described(written: Any) -> str:
    if not _is_drawn(written):
        return show_value(written)
    if not (parts := list(map(_described, _children(written)))):
        return Axis("", sampler=written).describe()
    if isinstance(written, dict) and not _is_grid(written):
        return "{" + ", ".join(f"{k}: {part}" for k, part in zip(written, parts, strict=True)) + "}"
    kind = "" if isinstance(written, list | tuple) else "grid " if _is_grid(written) else "choice "
    return f"{kind}[{', '.join(parts)}]"


def _sampler(key: str, written: dict[Any, Any], fits: Callable[[Any], bool]) -> Any:
    ((form, arguments),) = written.items()
    if form not in _FORMS:
        hint = did_you_mean(str(form), _FORMS) or f" There are {', '.join(_FORMS)}."
        raise InputError(f"space: {key} has an unknown sampler {shortened(repr(form))}.{hint}")
    if not isinstance(arguments, list | tuple):
        raise InputError(f"space: {key} needs a list after {form}.")
    if form == "choice":
        return tune.choice([_with_samplers(key, each, fits) for each in arguments])
    if len(arguments) != 2 or not is_numeric(list(arguments)) or math.inf in map(abs, arguments):
        raise InputError(f"space: {key} needs two numbers after {form}: [lower, upper].")
    if form == "loguniform" and min(arguments) <= 0:
        raise InputError(f"space: {key} needs bounds above 0 for loguniform.")
    if form == "randint":
        if any(bound % 1 for bound in arguments):
            raise InputError(f"space: {key} needs whole numbers after randint.")
        arguments = map(int, arguments)
    return _RANGES[form](*arguments)
