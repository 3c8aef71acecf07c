"""Curves, laid out on a unit square. The page stretches that, and sets all text itself.

So a chart fits any screen and either colour scheme, which a finished picture would not.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator

from unbroken.reports.curves import MOST_POINTS, Curve, Floats, History

SIDE = 1000  # of the square, in the units of an SVG path
_LOGARITHMIC_FROM = 12  # the ratio of the largest value to the smallest
_TITLES = {
    "train_loss": "Training loss",
    "val_loss": "Validation loss",
    "lr": "Learning rate",
    "grad_norm_max": "Largest gradient norm",
    "loss_scale": "Loss scale",
    "train_eval_loss": "Loss on fixed training batches",
}
_ORDER = ("train_loss$", "val_loss$", "val_", "lr$", "grad_norm_max$", "train_eval_loss$", "")


@dataclass(frozen=True)
class Plotted:
    """A run, as the charts see it."""

    name: str
    history: History
    resumes: list[int]
    weights: str = "ema"  # those that stand for it beside other runs


class Line(NamedTuple):
    label: str
    colour: int
    path: str
    band: str | None  # the extremes of a thinned curve
    dots: str | None


class Tick(NamedTuple):
    percent: float
    text: str


@dataclass(frozen=True)
class Chart:
    metric: str
    title: str
    note: str
    across: list[Tick]
    up: list[Tick]
    lines: list[Line]
    resumes: list[tuple[int, list[int]]]  # a colour, and places along the side
    skips: list[int]
    readout: dict[str, Any]  # for the page's script


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    is_logarithmic: bool = False

    def share(self, values: Any) -> Any:
        scale: Any = np.log if self.is_logarithmic else np.asarray
        return (scale(values) - scale(self.low)) / (scale(self.high) - scale(self.low))

    def places(self, steps: Iterable[float]) -> list[int]:
        """Thousands of marks come down to those that can be told apart."""
        shares = self.share(np.fromiter(steps, float))
        slots = np.unique(np.rint(shares[(shares >= 0) & (shares <= 1)] * MOST_POINTS))
        return np.rint(slots * SIDE / MOST_POINTS).astype(int).tolist()

    def ticks(self, is_of_steps: bool = False) -> list[Tick]:
        if self.is_logarithmic:
            is_narrow = self.high / self.low < 300
            locator: Any = LogLocator(subs=(1, 2, 5)) if is_narrow else LogLocator(numticks=6)
        else:
            locator = MaxNLocator(
                5 if is_of_steps else 6, steps=[1, 2, 2.5, 5, 10], integer=is_of_steps
            )
        text = EngFormatter(sep="") if is_of_steps and self.high >= 1e4 else "{:.10g}".format
        values = (v for v in locator.tick_values(self.low, self.high) if self.low <= v <= self.high)
        return [Tick(round(100 * float(self.share(v)), 2), text(float(v))) for v in values]


def charts_of(runs: list[Plotted]) -> list[Chart]:
    """One for each metric, with a line for each run, or for each set of weights of a lone run."""
    curves = [(name, curve) for run in runs for name, curve in run.history.curves.items()]
    if not curves:
        return []
    first = min(curve.steps[0] for _, curve in curves)
    last = max(curve.steps[-1] for _, curve in curves)
    last = max(run.history.skips.max(initial=last) for run in runs)
    steps = _Axis(0 if first <= last / 10 or first == last else first, max(last, 1))
    stems = sorted({_stem(name) for name, _ in curves}, key=_position)
    return [_chart(stem, runs, steps) for stem in stems]


def _position(stem: str) -> tuple[int, str]:
    return next(i for i, start in enumerate(_ORDER) if re.match(start, stem)), stem


def _stem(name: str) -> str:
    is_evaluated = name.startswith(("val_", "train_eval_"))
    return re.sub(r"_ema\d*$", "", name) if is_evaluated else name


def _chosen(stem: str, runs: list[Plotted]) -> list[tuple[str, int, str, Curve]]:
    """The label, colour, metric and curve of each line."""
    chosen = []
    for colour, run in enumerate(runs):
        own = {name: curve for name, curve in run.history.curves.items() if _stem(name) == stem}
        names = sorted(own, key=lambda name: (len(name), name))
        if len(runs) == 1:
            return [(name, index, name, own[name]) for index, name in enumerate(names)]
        if names:
            name = wanted if (wanted := f"{stem}_{run.weights}") in own else names[0]
            chosen.append((run.name, colour, name, own[name]))
    return chosen


def _chart(stem: str, runs: list[Plotted], steps: _Axis) -> Chart:
    chosen = _chosen(stem, runs)
    values = _value_axis([curve for *_, curve in chosen], from_zero=stem == "lr")
    metrics = sorted({metric for _, _, metric, _ in chosen})
    notes = [", ".join(metrics)] if len(runs) > 1 and metrics != [stem] else []
    skips = np.concatenate([run.history.skips for run in runs])
    readouts = [
        {
            "label": label,
            "colour": colour,
            "steps": c.steps.astype(int).tolist(),
            "texts": _texts(c),
        }
        for label, colour, _, c in chosen
    ]
    return Chart(
        metric=stem,
        title=_TITLES.get(stem, stem),
        note=" · ".join(notes + ["log scale"] * values.is_logarithmic),
        across=steps.ticks(is_of_steps=True),
        up=values.ticks(),
        lines=[_line(label, colour, curve, steps, values) for label, colour, _, curve in chosen],
        resumes=[(i, steps.places(run.resumes)) for i, run in enumerate(runs) if run.resumes],
        skips=steps.places(skips) if stem in ("train_loss", "grad_norm_max") else [],
        readout={"from": steps.low, "to": steps.high, "lines": readouts},
    )


def _value_axis(curves: list[Curve], from_zero: bool) -> _Axis:
    low = float(min(curve.lows.min() for curve in curves))
    high = float(max(curve.highs.max() for curve in curves))
    if from_zero and low >= 0:
        return _Axis(0, 1.05 * high or 1)
    if low > 1e-100 and high / low >= _LOGARITHMIC_FROM:
        margin = (high / low) ** 0.04
        return _Axis(low / margin, high * margin, is_logarithmic=True)
    margin = (abs(high) / 10 or 1) if math.isclose(low, high, rel_tol=1e-8) else (high - low) / 25
    return _Axis(low - margin, high + margin)


def _line(label: str, colour: int, curve: Curve, steps: _Axis, values: _Axis) -> Line:
    def points(heights: Floats) -> list[str]:
        places = zip(SIDE * steps.share(curve.steps), values.share(heights), strict=True)
        return [f"{x:.0f} {SIDE * (1 - y):.0f}" for x, y in places]

    middle = points(curve.means)
    outline = points(curve.highs) + points(curve.lows)[::-1]
    band = f"M{' '.join(outline)}Z" if curve.is_thinned else None
    dots = "".join(f"M{point}h0" for point in middle) if len(middle) <= 30 else None
    return Line(label, colour, "M" + " ".join(middle), band, dots)


def _texts(curve: Curve) -> list[str]:
    return [
        f"{mean:.5g}" if low == high else f"{mean:.4g} ({low:.4g} to {high:.4g})"
        for mean, low, high in zip(curve.means, curve.lows, curve.highs, strict=True)
    ]
