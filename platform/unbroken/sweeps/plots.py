"""results.png: the metric against each axis, and a heat map of two of them."""

import io
import math
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from unbroken.schedules import EMA_SETTINGS
from unbroken.sweeps.axes import Axis, is_numeric
from unbroken.sweeps.board import show
from unbroken.sweeps.design import Design
from unbroken.sweeps.results import Entry

_COLUMNS = 3
_MOST_LABELLED_CELLS = 100


def plot(design: Design, entries: list[Entry]) -> bytes:
    """`entries` are best first, and the first counts."""
    finished = [entry for entry in entries if entry.counts]
    stopped = [entry for entry in entries if entry.trial.status in ("pruned", "diverged")]
    axes = design.all_axes
    panels = len(axes) + (len(axes) > 1)
    columns = 2 if panels == 4 else max(min(panels, _COLUMNS), 1)
    rows = max(math.ceil(panels / columns), 1)
    with matplotlib.rc_context({"text.parse_math": False, "axes.formatter.use_mathtext": False}):
        figure = Figure(figsize=(5 * columns, 3.8 * rows), layout="constrained")
        for index, axis in enumerate(axes):
            panel = figure.add_subplot(rows, columns, index + 1)
            _against(panel, axis, finished, stopped)
            panel.set_ylabel(design.space.metric)
            if index == 0:
                panel.legend(fontsize="small")
        if len(axes) > 1:
            across = next((axis for axis in axes if axis.key == "lr"), axes[0])
            down = design.ema_axis or next(axis for axis in axes if axis is not across)
            _heat_map(figure.add_subplot(rows, columns, panels), across, down, finished, design)
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()


def _label(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else show(value)


def _levels(key: str, entries: list[Entry]) -> list[Any]:
    distinct = list({repr(entry.values[key]): entry.values[key] for entry in entries}.values())
    return sorted(distinct) if is_numeric(distinct) else sorted(distinct, key=show)


def _against(panel: Axes, axis: Axis, finished: list[Entry], stopped: list[Entry]) -> None:
    levels = _levels(axis.key, finished + stopped)
    numeric = is_numeric(levels)

    def places(entries: list[Entry]) -> list[float]:
        values = [entry.values[axis.key] for entry in entries]
        return values if numeric else [levels.index(value) for value in values]

    xs, scores = places(finished), [entry.score for entry in finished]
    panel.plot(xs, scores, "o", color="C0", alpha=0.3, label="result")  # type: ignore[arg-type]
    best_at = sorted(dict(zip(reversed(xs), reversed(scores), strict=True)).items())
    line = "-" if numeric and (axis.values or len(finished) > len(levels)) else "_"
    panel.plot(*zip(*best_at, strict=True), line, color="C0", label="best at that value")
    panel.plot(xs[:1], scores[:1], "*", color="C3", markersize=14, label="best")  # type: ignore[arg-type]
    if stopped:  # their scores are of earlier steps, so only their places are shown
        ticks, along_top = places(stopped), panel.get_xaxis_transform()
        marks = [0.97] * len(ticks)
        panel.plot(ticks, marks, "x", color="grey", transform=along_top, label="pruned or diverged")
    if numeric and axis.is_logarithmic:
        panel.set_xscale("log")
        panel.xaxis.set_major_formatter("{x:g}")
        panel.xaxis.set_minor_formatter("")
    if not numeric or (len(levels) <= 8 and (axis.values or axis.key in EMA_SETTINGS)):
        panel.set_xticks(levels if numeric else range(len(levels)), list(map(_label, levels)))
        panel.xaxis.set_minor_locator(NullLocator())
    panel.set_xlabel(axis.key)


def _heat_map(panel: Axes, across: Axis, down: Axis, entries: list[Entry], design: Design) -> None:
    xs, ys = _levels(across.key, entries), _levels(down.key, entries)
    cells = np.full((len(ys), len(xs)), np.nan)
    for entry in reversed(entries):  # so each cell ends with its best
        cells[ys.index(entry.values[down.key]), xs.index(entry.values[across.key])] = entry.score
    # A few very poor cells would leave all the good ones the same colour.
    lower_is_better = design.space.mode == "min"
    low, high = np.nanpercentile(cells, [0, 75] if lower_is_better else [25, 100])
    colours = "viridis_r" if lower_is_better else "viridis"
    image = panel.imshow(cells, cmap=colours, vmin=low, vmax=high, origin="lower", aspect="auto")
    extend = "max" if lower_is_better else "min"
    panel.figure.colorbar(image, label=f"best {design.space.metric}", extend=extend)
    if cells.size <= _MOST_LABELLED_CELLS and len(xs) <= 8:
        for y, x in np.argwhere(~np.isnan(cells)):
            is_light = sum(image.cmap(image.norm(cells[y, x]))[:3]) > 1.3
            colour = "black" if is_light else "white"
            panel.text(x, y, f"{cells[y, x]:.4g}", ha="center", va="center", color=colour, size=8)
    for levels, set_ticks in ((xs, panel.set_xticks), (ys, panel.set_yticks)):
        kept = range(0, len(levels), math.ceil(len(levels) / 8))
        set_ticks(kept, [_label(levels[i]) for i in kept])
    panel.set(xlabel=across.key, ylabel=down.key)
