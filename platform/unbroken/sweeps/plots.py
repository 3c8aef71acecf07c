"""results.png: the metric against each axis, and a heat map of two of them."""

import io
import math

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from unbroken.schedules import EMA_SETTINGS
from unbroken.sweeps.axes import Axis
from unbroken.sweeps.design import Design
from unbroken.sweeps.heat_map import heat_map
from unbroken.sweeps.ranking import Entry
from unbroken.sweeps.values import is_numeric, label, levels_of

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
            _heat_map(figure.add_subplot(rows, columns, panels), finished, design)
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()


def _against(panel: Axes, axis: Axis, finished: list[Entry], stopped: list[Entry]) -> None:
    levels = levels_of(entry.values[axis.key] for entry in finished + stopped)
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
        panel.set_xticks(levels if numeric else range(len(levels)), list(map(label, levels)))
        panel.xaxis.set_minor_locator(NullLocator())
    panel.set_xlabel(axis.key)


def _heat_map(panel: Axes, entries: list[Entry], design: Design) -> None:
    space = design.space
    heat = heat_map([axis.key for axis in design.all_axes], entries, space.mode)
    cells = heat.cells
    image = panel.imshow(cells, cmap=heat.colours, norm=heat.scale, origin="lower", aspect="auto")
    extend = "max" if space.mode == "min" else "min"
    panel.figure.colorbar(image, label=f"best {space.metric}", extend=extend)
    if cells.size <= _MOST_LABELLED_CELLS and len(heat.columns) <= 8:
        for y, x in np.argwhere(~np.isnan(cells)):
            ink = heat.ink(cells[y, x])
            panel.text(x, y, f"{cells[y, x]:.4g}", ha="center", va="center", color=ink, size=8)
    for names, set_ticks in ((heat.columns, panel.set_xticks), (heat.rows, panel.set_yticks)):
        kept = range(0, len(names), math.ceil(len(names) / 8))
        set_ticks(kept, [names[i] for i in kept])
    panel.set(xlabel=heat.across, ylabel=heat.down)
