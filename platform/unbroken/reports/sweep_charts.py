"""The charts that show all of a sweep's trials: parallel coordinates, and a curve for each."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from unbroken.checkpointing.metrics import Metric
from unbroken.reports.charts import SIDE, Curve, History, Tick, value_scale
from unbroken.sweeps.formatting import is_numeric, show_rounded, show_tick, sorted_distinct
from unbroken.sweeps.plots import HeatMap
from unbroken.sweeps.ranking import Candidate

_MAX_LINES = 1000
_MAX_TICKS = 8
_CURVE_POINTS = 60


class Coordinate(NamedTuple):
    name: str
    ticks: list[Tick]
    heights: list[float]  # of each line, from 0 to 1


class Thread(NamedTuple):
    path: str
    colour: str
    title: str


@dataclass(frozen=True)
class Parallel:
    coordinates: list[Coordinate]
    threads: list[Thread]  # the best comes last, and so lies on top


def parallel_coordinates(candidates: list[Candidate], metric: str, heat: HeatMap) -> Parallel:
    """One line for each of the best candidates, in the heat map's colours."""
    drawn = candidates[:_MAX_LINES]
    columns = [(key, [each.values[key] for each in drawn]) for key in drawn[0].values]
    columns.append((metric, [each.score for each in drawn]))
    coordinates = [_coordinate(name, values) for name, values in columns]
    threads = []
    for index, each in enumerate(drawn):
        points = (
            f"{SIDE * place / (len(columns) - 1):.0f} {SIDE * (1 - own.heights[index]):.0f}"
            for place, own in enumerate(coordinates)
        )
        title = ", ".join(f"{name}={show_rounded(values[index])}" for name, values in columns)
        threads.append(Thread("M" + " ".join(points), heat.colour(each.score), title))
    return Parallel(coordinates, threads[::-1])


def _coordinate(name: str, values: list[Any]) -> Coordinate:
    """A few distinct values are spaced evenly, and many numbers lie on a scale."""
    levels = sorted_distinct(values)
    if is_numeric(levels) and len(levels) > _MAX_TICKS:
        numbers = np.array(values, float)
        scale = value_scale([Curve(numbers, numbers, numbers, numbers)], from_zero=False)
        return Coordinate(name, scale.ticks(), scale.fraction(numbers).clip(0, 1).tolist())
    heights = {repr(level): (index + 0.5) / len(levels) for index, level in enumerate(levels)}
    shown = levels[:: math.ceil(len(levels) / _MAX_TICKS)]
    ticks = [Tick(round(100 * heights[repr(level)], 2), show_tick(level)) for level in shown]
    return Coordinate(name, ticks, [heights[repr(value)] for value in values])


@dataclass(frozen=True)
class TrialCurves:
    title: str
    paths: dict[int, str]  # by trial, all on the same scales


def trial_curves(histories: Mapping[int, tuple[History, str]], metric: str) -> TrialCurves:
    """Each comes with its trial's best weights. With few validations, it draws train_loss."""
    wanted = Metric.parse(metric)
    curves = {}
    for number, (history, weights) in histories.items():
        name = str(wanted._replace(weights=weights)) if wanted.weights == "ema" else metric
        if curve := history.curves.get(name):
            curves[number] = curve
    if all(len(curve.steps) < 3 for curve in curves.values()):
        metric = "train_loss"
        curves = {
            n: own.curves[metric] for n, (own, _) in histories.items() if metric in own.curves
        }
    if not curves:
        return TrialCurves(metric, {})
    scale = value_scale([Curve(c.steps, c.means, c.means, c.means) for c in curves.values()], False)
    last = max(max(curve.steps[-1] for curve in curves.values()), 1)
    paths = {}
    for number, curve in curves.items():
        kept = np.unique(np.linspace(0, len(curve.steps) - 1, _CURVE_POINTS).astype(int))
        pairs = zip(curve.steps[kept] / last, scale.fraction(curve.means[kept]), strict=True)
        paths[number] = (
            "M" + " ".join(f"{SIDE * x:.0f} {SIDE * (1 - y):.0f}" for x, y in pairs) + "h0"
        )
    return TrialCurves(metric, paths)
