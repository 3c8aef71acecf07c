"""Painting charts into one picture. They have placed their own marks and ticks already."""

import io
import math
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from unbroken.charts.chart import Chart, HeatMap, Mark
from unbroken.charts.scales import MAX_TICKS

_COLUMNS = 3
_MAX_LABELLED_CELLS = 100
_CHARACTERS_ACROSS = 42  # that fit below a heat map
_STYLES: dict[str, dict[str, Any]] = {
    "dots": {"linestyle": "none", "marker": "o", "markersize": 5},
    "best": {"linestyle": "none", "marker": "o", "markersize": 10},
    "skips": {"linewidth": 2},
}


def as_png(panels: Sequence[Chart | HeatMap]) -> bytes:
    columns = 2 if len(panels) == 4 else max(min(len(panels), _COLUMNS), 1)
    rows = max(math.ceil(len(panels) / columns), 1)
    with matplotlib.rc_context({"text.parse_math": False}):  # users' values may hold a $
        figure = Figure(figsize=(5 * columns, 3.8 * rows), layout="constrained")
        for number, panel in enumerate(panels, 1):
            axes = figure.add_subplot(rows, columns, number)
            if isinstance(panel, Chart):
                _paint_chart(axes, panel, with_legend=number == 1)
            else:
                _paint_heat_map(axes, panel)
        figure.savefig(picture := io.BytesIO(), format="png", dpi=110)
    return picture.getvalue()


def _paint_chart(axes: Axes, chart: Chart, with_legend: bool) -> None:
    lines = {id(mark): axes.plot(mark.x, mark.y, **_look(mark))[0] for mark in chart.marks}
    for axis, ticks in ((axes.xaxis, chart.x_ticks), (axes.yaxis, chart.y_ticks)):
        axis.set_ticks([tick.fraction for tick in ticks], [tick.text for tick in ticks])
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel=chart.x_label, ylabel=chart.y_label)
    axes.grid(axis="y", alpha=0.3)
    if with_legend:
        axes.legend(handles=[lines[id(mark)] for mark in chart.legend], fontsize="small")


def _look(mark: Mark) -> dict[str, Any]:
    colour = "grey" if mark.colour is None else f"C{mark.colour}"
    look = {"color": colour, "alpha": 0.35 if mark.is_faint else 1, "label": mark.label}
    return look | {"clip_on": False} | _STYLES.get(mark.style, {})


def _paint_heat_map(axes: Axes, heat: HeatMap) -> None:
    cells = heat.cells
    image = axes.imshow(cells, cmap=heat.colours, norm=heat.limits, origin="lower", aspect="auto")
    extend = "min" if heat.limits(np.nanmin(cells)) < 0 else "max"
    axes.figure.colorbar(image, label=heat.label, extend=extend)
    if cells.size <= _MAX_LABELLED_CELLS and len(heat.columns) <= MAX_TICKS:
        for y, x in np.argwhere(~np.isnan(cells)):
            colour = heat.text_colour(cells[y, x])
            axes.text(x, y, f"{cells[y, x]:.4g}", ha="center", va="center", color=colour, size=8)
    side_by_side = max(_CHARACTERS_ACROSS // (max(map(len, heat.columns)) + 1), 1)
    sides = (axes.xaxis, heat.columns, side_by_side), (axes.yaxis, heat.rows, MAX_TICKS)
    for axis, names, most in sides:
        shown = range(0, len(names), math.ceil(len(names) / most))
        axis.set_ticks(shown, [names[index] for index in shown])
    axes.set(xlabel=heat.x_label, ylabel=heat.y_label)
