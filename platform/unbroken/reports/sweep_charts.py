"""What only the report draws of a sweep: parallel coordinates, and a small curve for each trial."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from unbroken.charts.chart import HeatMap, Mark
from unbroken.charts.scales import Scale, Tick
from unbroken.checkpointing.metrics import Metric
from unbroken.reports.history import History
from unbroken.sweeps.formatting import show_rounded
from unbroken.sweeps.plots import scale_of
from unbroken.sweeps.ranking import Candidate

_MAX_LINES = 1000
_CURVE_POINTS = 60


@dataclass(frozen=True)
class ParallelCoordinates:
    axes: list[tuple[str, list[Tick]]]
    lines: list[tuple[Mark, str]]  # each with its colour. The best comes last, and so lies on top.


def parallel_coordinates(
    candidates: list[Candidate], metric: str, heat: HeatMap
) -> ParallelCoordinates:
    """One line for each of the best candidates, in the heat map's colours."""
    drawn = candidates[:_MAX_LINES]
    columns = [(key, [each.values[key] for each in drawn]) for key in drawn[0].values]
    columns.append((metric, [each.score for each in drawn]))
    axes, heights = [], []
    for name, values in columns:
        scale = scale_of(values)
        axes.append((name, scale.ticks()))
        heights.append(scale.place(values))
    x, lines = np.linspace(0, 1, len(columns)), []
    for index, y in enumerate(np.transpose(heights)):
        tooltip = ", ".join(f"{name}={show_rounded(values[index])}" for name, values in columns)
        lines.append((Mark("line", x, y, tooltip=tooltip), heat.colour(drawn[index].score)))
    return ParallelCoordinates(axes, lines[::-1])


@dataclass(frozen=True)
class TrialCurves:
    title: str
    lines: dict[int, Mark]  # by trial, all on the same scales


def trial_curves(histories: Mapping[int, tuple[History, str]], metric: str) -> TrialCurves:
    """Each history comes with its trial's best weights. With few validations, it is train_loss."""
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
    values = Scale.around(np.concatenate([curve.means for curve in curves.values()]))
    steps = Scale.of_steps(0, max(curve.steps[-1] for curve in curves.values()))
    lines = {}
    for number, curve in curves.items():
        kept = np.unique(np.linspace(0, len(curve.steps) - 1, _CURVE_POINTS).astype(int))
        x, y = steps.place(curve.steps[kept]), values.place(curve.means[kept])
        lines[number] = Mark("line" if len(kept) > 1 else "dots", x, y)
    return TrialCurves(metric, lines)
