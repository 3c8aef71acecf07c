"""Where values lie along an axis, as fractions from 0 to 1, and which of them get a tick."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator
from numpy.typing import NDArray

Floats = NDArray[np.float64]

MAX_TICKS = 8
_LOGARITHMIC_FROM = 12  # the ratio of the largest value to the smallest


class Tick(NamedTuple):
    fraction: float
    text: str


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    is_logarithmic: bool = False
    counts_steps: bool = False

    @classmethod
    def around(cls, values: Iterable[float], from_zero: bool = False) -> Self:
        """With a margin. It is logarithmic if the values are positive and lie far apart."""
        numbers = np.fromiter(values, float)
        low, high = float(numbers.min()), float(numbers.max())
        if from_zero and low >= 0:
            return cls(0, 1.05 * high or 1)
        if low > 1e-100 and high / low >= _LOGARITHMIC_FROM:
            margin = (high / low) ** 0.04
            return cls(low / margin, high * margin, is_logarithmic=True)
        is_flat = math.isclose(low, high, rel_tol=1e-8)
        margin = (abs(high) / 10 or 1) if is_flat else (high - low) / 25
        return cls(low - margin, high + margin)

    @classmethod
    def of_steps(cls, first: float, last: float) -> Self:
        """From step 0, unless that would leave much of the axis empty."""
        return cls(0 if first <= last / 10 or first == last else first, max(last, 1), False, True)

    def place(self, values: Any) -> Floats:
        scale: Any = np.log if self.is_logarithmic else np.asarray
        low, high = scale(self.low), scale(self.high)
        return (scale(np.asarray(values, float)) - low) / (high - low)

    def ticks(self) -> list[Tick]:
        if self.is_logarithmic:
            is_narrow = self.high / self.low < 300
            locator: Any = LogLocator(subs=(1, 2, 5)) if is_narrow else LogLocator(numticks=6)
        else:
            count = 5 if self.counts_steps else 6
            locator = MaxNLocator(count, steps=[1, 2, 2.5, 5, 10], integer=self.counts_steps)
        text = EngFormatter(sep="") if self.counts_steps and self.high >= 1e4 else "{:.10g}".format
        values = (v for v in locator.tick_values(self.low, self.high) if self.low <= v <= self.high)
        return [Tick(float(self.place(value)), text(float(value))) for value in values]


@dataclass(frozen=True)
class Levels:
    """Distinct values of any kind, evenly spaced in the order given."""

    levels: list[Any]
    show: Callable[[Any], str]

    def place(self, values: Iterable[Any]) -> Floats:
        indices = {repr(level): index for index, level in enumerate(self.levels)}
        return (np.array([indices[repr(value)] for value in values]) + 0.5) / len(self.levels)

    def ticks(self) -> list[Tick]:
        shown = self.levels[:: math.ceil(len(self.levels) / MAX_TICKS)]
        return list(map(Tick, self.place(shown).tolist(), map(self.show, shown)))
