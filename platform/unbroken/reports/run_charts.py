"""A chart for each metric of one or several runs."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from unbroken.charts.chart import Chart, Mark
from unbroken.charts.scales import Floats, Scale
from unbroken.checkpointing.metrics import Metric
from unbroken.reports.history import MAX_POINTS, Curve, History

_RED = 3  # in the palette
_MAX_DOTS = 30  # a curve with more points is only a line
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
class PlottedRun:
    name: str
    history: History
    resumes: list[int]
    changes: dict[int, str]  # in words, by step
    weights: str = "ema"  # the weight set to draw when several runs share a chart


def charts_of(runs: list[PlottedRun]) -> list[Chart]:
    """One chart per metric, with a line per run, or per weight set if there is only one run."""
    curves = [(name, curve) for run in runs for name, curve in run.history.curves.items()]
    if not curves:
        return []
    first = min(curve.steps[0] for _, curve in curves)
    last = max(curve.steps[-1] for _, curve in curves)
    last = max(run.history.skips.max(initial=last) for run in runs)
    steps = Scale.of_steps(first, last)
    quantities = sorted({Metric.parse(name).quantity for name, _ in curves}, key=_chart_order)
    return [_chart(quantity, runs, steps) for quantity in quantities]


def _chart_order(quantity: str) -> tuple[int, str]:
    return next(i for i, start in enumerate(_ORDER) if re.match(start, quantity)), quantity


def _select_curves(quantity: str, runs: list[PlottedRun]) -> list[tuple[str, int, str, Curve]]:
    """The label, colour, metric and curve of each line."""
    chosen = []
    for colour, run in enumerate(runs):
        own = {
            name: curve
            for name, curve in run.history.curves.items()
            if Metric.parse(name).quantity == quantity
        }
        names = sorted(own, key=lambda name: (len(name), name))
        if len(runs) == 1:
            return [(name, index, name, own[name]) for index, name in enumerate(names)]
        if names:
            name = wanted if (wanted := str(Metric(quantity, run.weights))) in own else names[0]
            chosen.append((run.name, colour, name, own[name]))
    return chosen


def _chart(quantity: str, runs: list[PlottedRun], steps: Scale) -> Chart:
    chosen = _select_curves(quantity, runs)
    extremes = (end for *_, curve in chosen for end in (curve.lows.min(), curve.highs.max()))
    values = Scale.around(extremes, from_zero=quantity == "lr")
    metrics = sorted({metric for _, _, metric, _ in chosen})
    notes = [", ".join(metrics)] if len(runs) > 1 and metrics != [quantity] else []
    if values.is_logarithmic:
        notes.append("log scale")

    # Several runs have one legend above all charts. One run has its own, for its sets of weights.
    has_legend = len(runs) == 1 and metrics != [quantity]
    marks = list(_resumes_and_changes(runs, steps))
    for label, colour, _, curve in reversed(chosen):
        marks += _curve(curve, colour, label if has_legend else "", steps, values)
    skips = _positions(np.concatenate([run.history.skips for run in runs]), steps)
    if quantity in ("train_loss", "grad_norm_max") and len(skips):
        marks.append(Mark.verticals("skips", skips, 1, 0.95, colour=_RED))
    marks.sort(key=lambda mark: mark.style != "band")  # so that no band covers a line

    lines = [_readout(label, colour, curve) for label, colour, _, curve in chosen]
    readout = {"from": steps.low, "to": steps.high, "lines": lines}
    title, note = _TITLES.get(quantity, quantity), " · ".join(notes)
    return Chart(title, "step", values.ticks(), steps.ticks(), marks, note, readout)


def _resumes_and_changes(runs: list[PlottedRun], steps: Scale) -> Iterator[Mark]:
    for index, run in enumerate(runs):
        colour = index if len(runs) > 1 else None
        if run.resumes:
            yield Mark.verticals("resumes", _positions(run.resumes, steps), 1, 0, colour=colour)
        for step, text in run.changes.items():
            if len(at := _positions([step], steps)):
                tooltip = f"After step {step:,}, {text}"
                yield Mark.verticals("changes", at, 1.04, 0, colour=colour, tooltip=tooltip)


def _positions(marked: Iterable[float], steps: Scale) -> Floats:
    """Those that are too close to tell apart are merged, and those off the chart left out."""
    fractions = steps.place(list(marked))
    shown = fractions[(fractions >= 0) & (fractions <= 1)]
    return np.unique(np.rint(shown * MAX_POINTS)) / MAX_POINTS


def _curve(curve: Curve, colour: int, label: str, steps: Scale, values: Scale) -> Iterator[Mark]:
    x, y = steps.place(curve.steps), values.place(curve.means)
    if curve.is_thinned:
        outline = values.place([*curve.highs, *curve.lows[::-1]])
        yield Mark("band", np.concatenate([x, x[::-1]]), outline, colour)
    yield Mark("line", x, y, colour, label)
    if len(x) <= _MAX_DOTS:
        yield Mark("dots", x, y, colour)


def _readout(label: str, colour: int, curve: Curve) -> dict[str, Any]:
    texts = [
        f"{mean:.5g}" if low == high else f"{mean:.4g} ({low:.4g} to {high:.4g})"
        for mean, low, high in zip(curve.means, curve.lows, curve.highs, strict=True)
    ]
    steps = curve.steps.astype(int).tolist()
    return {"label": label, "colour": colour, "steps": steps, "texts": texts}
