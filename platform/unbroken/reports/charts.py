"""Turning log.jsonl into charts with a bounded number of points.

Curves are SVG paths on a square. The page stretches the square and sets all text as HTML, so a
chart fits any screen and either colour scheme, which a rendered picture would not.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow
import pyarrow.compute
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator
from numpy.typing import NDArray

from unbroken.checkpointing.metrics import Metric
from unbroken.run.log_reader import LogReader

Floats = NDArray[np.float64]

_MAX_POINTS = 400
_LARGEST = 1e150  # values are clipped to this, so that sums and axes stay finite
_NOT_CURVES = {"step", "epoch", "batch_index", "elapsed_s", "kimg", "skipped"}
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
class Curve:
    """Each point summarises the rows since the last point, with extremes so that spikes show."""

    steps: Floats
    means: Floats
    lows: Floats
    highs: Floats

    @property
    def is_thinned(self) -> bool:
        return bool((self.lows < self.highs).any())


@dataclass(frozen=True)
class History:
    curves: dict[str, Curve]  # by metric
    skips: Floats  # the steps that were skipped


def read_history(log: LogReader) -> History:
    points: dict[tuple[str, bool], list[tuple[Floats, Floats]]] = defaultdict(list)
    skips: list[Floats] = [np.empty(0)]
    for table in log.tables():
        steps, is_train = _numbers(table, "step"), _is_event(table, "train")
        is_evaluation = _is_event(table, "validation") | _is_event(table, "epoch")
        skips.append(steps[_is_event(table, "skip") & (steps >= 0)])
        for name, kind in zip(table.column_names, table.schema.types, strict=True):
            if name in _NOT_CURVES or kind not in (pyarrow.int64(), pyarrow.float64()):
                continue
            values = _numbers(table, name)
            # The row of step 0 has the peak rate, which no step has used yet.
            usable = np.isfinite(values) & (steps > 0 if name == "lr" else steps >= 0)
            for rows, from_training in ((is_train & usable, True), (is_evaluation & usable, False)):
                if rows.any():
                    points[name, from_training].append((steps[rows], values[rows]))

    # Evaluation rows repeat the training values more coarsely, so training rows take precedence.
    chosen = {name: points.get((name, True), chunks) for (name, _), chunks in points.items()}
    if "train_loss_finite" in chosen:  # one NaN would take its whole window out of train_loss
        chosen["train_loss"] = chosen.pop("train_loss_finite")
    curves = {name: _thin(*np.concatenate(chunks, axis=1)) for name, chunks in chosen.items()}
    return History(curves, np.concatenate(skips))


def _thin(steps: Floats, values: Floats) -> Curve:
    order = np.argsort(steps, kind="stable")
    steps, values = steps[order], values[order].clip(-_LARGEST, _LARGEST)
    if len(steps) <= _MAX_POINTS:
        return Curve(steps, values, values, values)
    edges = np.linspace(steps[0], steps[-1], _MAX_POINTS, endpoint=False)
    starts = np.unique(np.searchsorted(steps, edges))
    ends = np.append(starts[1:], len(steps))
    lows, highs = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    means = np.add.reduceat(values, starts) / (ends - starts)
    return Curve(steps[ends - 1], means.clip(lows, highs), lows, highs)


def _numbers(table: pyarrow.Table, name: str) -> Floats:
    """The column, with NaN for rows that lack it."""
    return table[name].to_numpy().astype(np.float64)


def _is_event(table: pyarrow.Table, event: str) -> NDArray[np.bool_]:
    return pyarrow.compute.equal(table["event"], event).fill_null(False).to_numpy()


@dataclass(frozen=True)
class PlottedRun:
    name: str
    history: History
    resumes: list[int]
    changes: dict[int, str]  # in words, by step
    weights: str = "ema"  # the weight set to draw when several runs share a chart


class ChartLine(NamedTuple):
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
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    lines: list[ChartLine]
    resumes: list[tuple[int, list[int]]]  # a run's colour, and x positions
    changes: list[tuple[int, int, str]]  # a run's colour, an x position, and what changed
    skips: list[int]
    readout: dict[str, Any]  # for the page's script


@dataclass(frozen=True)
class _Scale:
    low: float
    high: float
    is_logarithmic: bool = False

    def fraction(self, values: Any) -> Any:
        scale: Any = np.log if self.is_logarithmic else np.asarray
        return (scale(values) - scale(self.low)) / (scale(self.high) - scale(self.low))

    def positions(self, steps: Iterable[float]) -> list[int]:
        """Where to draw marks at `steps`. Marks too close to tell apart are merged."""
        fractions = self.fraction(np.fromiter(steps, float))
        slots = np.unique(np.rint(fractions[(fractions >= 0) & (fractions <= 1)] * _MAX_POINTS))
        return np.rint(slots * SIDE / _MAX_POINTS).astype(int).tolist()

    def ticks(self, of_steps: bool = False) -> list[Tick]:
        if self.is_logarithmic:
            is_narrow = self.high / self.low < 300
            locator: Any = LogLocator(subs=(1, 2, 5)) if is_narrow else LogLocator(numticks=6)
        else:
            locator = MaxNLocator(5 if of_steps else 6, steps=[1, 2, 2.5, 5, 10], integer=of_steps)
        text = EngFormatter(sep="") if of_steps and self.high >= 1e4 else "{:.10g}".format
        values = (v for v in locator.tick_values(self.low, self.high) if self.low <= v <= self.high)
        return [Tick(round(100 * float(self.fraction(v)), 2), text(float(v))) for v in values]


def charts_of(runs: list[PlottedRun]) -> list[Chart]:
    """One chart per metric, with a line per run, or per weight set if there is only one run."""
    curves = [(name, curve) for run in runs for name, curve in run.history.curves.items()]
    if not curves:
        return []
    first = min(curve.steps[0] for _, curve in curves)
    last = max(curve.steps[-1] for _, curve in curves)
    last = max(run.history.skips.max(initial=last) for run in runs)
    steps = _Scale(0 if first <= last / 10 or first == last else first, max(last, 1))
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


def _chart(quantity: str, runs: list[PlottedRun], steps: _Scale) -> Chart:
    chosen = _select_curves(quantity, runs)
    values = value_scale([curve for *_, curve in chosen], from_zero=quantity == "lr")
    metrics = sorted({metric for _, _, metric, _ in chosen})
    notes = [", ".join(metrics)] if len(runs) > 1 and metrics != [quantity] else []
    skips = np.concatenate([run.history.skips for run in runs])
    if values.is_logarithmic:
        notes.append("log scale")
    readouts = [_readout(label, colour, curve) for label, colour, _, curve in chosen]
    return Chart(
        metric=quantity,
        title=_TITLES.get(quantity, quantity),
        note=" · ".join(notes),
        x_ticks=steps.ticks(of_steps=True),
        y_ticks=values.ticks(),
        lines=[_line(label, colour, curve, steps, values) for label, colour, _, curve in chosen],
        resumes=[(i, steps.positions(run.resumes)) for i, run in enumerate(runs) if run.resumes],
        changes=[
            (colour, x, f"After step {step:,}, {text}")
            for colour, run in enumerate(runs)
            for step, text in run.changes.items()
            for x in steps.positions([step])
        ],
        skips=steps.positions(skips) if quantity in ("train_loss", "grad_norm_max") else [],
        readout={"from": steps.low, "to": steps.high, "lines": readouts},
    )


def value_scale(curves: list[Curve], from_zero: bool) -> _Scale:
    low = float(min(curve.lows.min() for curve in curves))
    high = float(max(curve.highs.max() for curve in curves))
    if from_zero and low >= 0:
        return _Scale(0, 1.05 * high or 1)
    if low > 1e-100 and high / low >= _LOGARITHMIC_FROM:
        margin = (high / low) ** 0.04
        return _Scale(low / margin, high * margin, is_logarithmic=True)
    margin = (abs(high) / 10 or 1) if math.isclose(low, high, rel_tol=1e-8) else (high - low) / 25
    return _Scale(low - margin, high + margin)


def _line(label: str, colour: int, curve: Curve, steps: _Scale, values: _Scale) -> ChartLine:
    def points(heights: Floats) -> list[str]:
        pairs = zip(SIDE * steps.fraction(curve.steps), values.fraction(heights), strict=True)
        return [f"{x:.0f} {SIDE * (1 - y):.0f}" for x, y in pairs]

    middle = points(curve.means)
    outline = points(curve.highs) + points(curve.lows)[::-1]
    band = f"M{' '.join(outline)}Z" if curve.is_thinned else None
    dots = "".join(f"M{point}h0" for point in middle) if len(middle) <= 30 else None
    return ChartLine(label, colour, "M" + " ".join(middle), band, dots)


def _readout(label: str, colour: int, curve: Curve) -> dict[str, Any]:
    texts = [
        f"{mean:.5g}" if low == high else f"{mean:.4g} ({low:.4g} to {high:.4g})"
        for mean, low, high in zip(curve.means, curve.lows, curve.highs, strict=True)
    ]

    steps = curve.steps.astype(int).tolist()
    return {"label": label, "colour": colour, "steps": steps, "texts": texts}
