"""A chart, which is two axes and the marks on them, and a heat map."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, Self

import matplotlib
import numpy as np
from matplotlib.colors import Colormap, Normalize, to_hex, to_rgb

from unbroken.charts.scales import Floats, Tick

SIDE = 1000  # of the unit square, in the units of an SVG path

# Each is a class in the report's style sheet.
Style = Literal["line", "dots", "best", "band", "resumes", "changes", "skips"]


@dataclass(frozen=True)
class Mark:
    """Points on the unit square, from its lower left corner. A NaN interrupts a line."""

    style: Style
    x: Floats
    y: Floats
    colour: int | None = None  # a place in the palette. None leaves it to the style.
    label: str = ""  # for the legend
    tooltip: str = ""
    is_faint: bool = False

    @classmethod
    def verticals(
        cls, style: Style, x: Iterable[float], top: Any, bottom: Any, **more: Any
    ) -> Self:
        """A separate vertical line at each `x`."""
        xs = np.fromiter(x, float)
        ys = np.stack(np.broadcast_arrays(top, bottom, xs * np.nan), axis=1)
        return cls(style, xs.repeat(3), ys.ravel(), **more)

    @property
    def path(self) -> str:
        """As SVG, where a dot is a line of no length with a round cap."""
        pairs = zip(SIDE * self.x, SIDE * (1 - self.y), strict=True)
        points = ["\n" if np.isnan(y) else f"{x:.0f} {y:.0f}" for x, y in pairs]
        if self.style in ("dots", "best"):
            return "".join(f"M{point}h0" for point in points)
        pieces = filter(None, map(str.strip, " ".join(points).splitlines()))
        return "".join(f"M{piece}" for piece in pieces) + "Z" * (self.style == "band")


@dataclass(frozen=True)
class Chart:
    y_label: str
    x_label: str
    y_ticks: list[Tick]
    x_ticks: list[Tick]
    marks: list[Mark]  # the last lies on top
    note: str = ""
    readout: dict[str, Any] | None = None  # what the report's script shows under the pointer

    @property
    def legend(self) -> list[Mark]:
        """One mark for each label, the topmost first."""
        return list({mark.label: mark for mark in reversed(self.marks) if mark.label}.values())


@dataclass(frozen=True)
class HeatMap:
    label: str  # of what the cells hold
    x_label: str
    y_label: str  # empty if there is only one row
    columns: list[str]
    rows: list[str]  # from the bottom up
    cells: Floats  # NaN where there is no value
    colours: Colormap
    limits: Normalize

    @classmethod
    def of_scores(
        cls,
        labels: tuple[str, str, str],
        columns: list[str],
        rows: list[str],
        cells: Floats,
        mode: str,
    ) -> Self:
        """The best score is yellow. `labels` are those of the cells, the columns and the rows."""
        is_loss = mode == "min"
        # A few very poor cells would leave all the good ones the same colour.
        low, high = np.nanpercentile(cells, [0, 75] if is_loss else [25, 100])
        if low == high:  # widen the scale away from the best score, which keeps the best colour
            low, high = (low, high + 1) if is_loss else (low - 1, high)
        colours = matplotlib.colormaps["viridis_r" if is_loss else "viridis"]
        return cls(*labels, columns, rows, cells, colours, Normalize(low, high))

    def colour(self, value: float) -> str:
        return to_hex(self.colours(float(self.limits(value))))

    def text_colour(self, value: float) -> str:
        return "black" if sum(to_rgb(self.colour(value))) > 1.3 else "white"
