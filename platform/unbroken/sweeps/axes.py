"""One swept key: a list of values, or one of Ray Tune's samplers."""

import math
from dataclasses import dataclass
from typing import Any, Self

from ray import tune
from ray.tune.search import sample

from unbroken.errors import InputError
from unbroken.settings.bounds import check_extent
from unbroken.settings.text import show_value
from unbroken.sweeps.formatting import is_numeric
from unbroken.wording import did_you_mean, shortened

_RANGES = {"uniform": tune.uniform, "loguniform": tune.loguniform, "randint": tune.randint}
_FORMS = [*_RANGES, "choice"]
_EDGE_SHARE = 0.05  # a value in the outer 5% of a sampled range lies on its edge


@dataclass(frozen=True)
class Axis:
    key: str
    values: list[Any] | None = None  # a grid, or what a choice chooses from
    sampler: Any = None  # a Tune domain; None for a grid

    @classmethod
    def parse(cls, key: str, written: Any, may_repeat: bool = False) -> Self:
        if hasattr(written, "tolist"):
            written = written.tolist()
        check_extent({key: written})
        if isinstance(written, dict) and set(written) == {"grid_search"}:
            written = list(written["grid_search"])
        if isinstance(written, list | tuple | range):
            return cls(key, _distinct(key, list(written), may_repeat))
        if isinstance(written, dict) and len(written) == 1:
            written = _sampler(key, *next(iter(written.items())))
        if isinstance(written, sample.Categorical):
            return cls(key, _distinct(key, list(written.categories)), written)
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


def _sampler(key: str, form: str, arguments: Any) -> Any:
    if form not in _FORMS:
        hint = did_you_mean(str(form), _FORMS) or f" There are {', '.join(_FORMS)}."
        raise InputError(f"space: {key} has an unknown sampler {shortened(repr(form))}.{hint}")
    if not isinstance(arguments, list | tuple):
        raise InputError(f"space: {key} needs a list after {form}.")
    if form == "choice":
        return tune.choice(list(arguments))
    if len(arguments) != 2 or not is_numeric(list(arguments)) or math.inf in map(abs, arguments):
        raise InputError(f"space: {key} needs two numbers after {form}: [lower, upper].")
    if form == "loguniform" and min(arguments) <= 0:
        raise InputError(f"space: {key} needs bounds above 0 for loguniform.")
    if form == "randint":
        if any(bound % 1 for bound in arguments):
            raise InputError(f"space: {key} needs whole numbers after randint.")
        arguments = map(int, arguments)
    return _RANGES[form](*arguments)
