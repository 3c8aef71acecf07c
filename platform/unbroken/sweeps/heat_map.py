"""The best score for each pair of values of two axes: the numbers and colours, not the drawing."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import Colormap, Normalize, to_hex, to_rgb
from numpy.typing import NDArray

from unbroken.schedules import EMA_SETTINGS
from unbroken.sweeps.ranking import Entry
from unbroken.sweeps.values import label, levels_of


@dataclass(frozen=True)
class HeatMap:
    across: str
    down: str  # empty if there is one axis, and so one row
    columns: list[str]
    rows: list[str]
    cells: NDArray[np.float64]  # NaN where nothing has finished
    colours: Colormap
    scale: Normalize

    def colour(self, score: float) -> str:
        return to_hex(self.colours(float(self.scale(score))))

    def ink(self, score: float) -> str:
        """The colour of text that can be read on that cell."""
        return "black" if sum(to_rgb(self.colour(score))) > 1.3 else "white"


def heat_map(keys: list[str], entries: list[Entry], mode: str, most: int | None = None) -> HeatMap:
    """`entries` count, and are best first. Beyond `most` rows or columns, neighbours share one."""
    across = "lr" if "lr" in keys else keys[0]
    others = [key for key in keys if key != across]
    down = next((key for key in others if key in EMA_SETTINGS), others[0] if others else "")
    xs, columns = _bands([entry.values[across] for entry in entries], most)
    ys, rows = _bands([entry.values.get(down) for entry in entries], most)
    cells = np.full((len(rows), len(columns)), np.nan)
    for x, y, entry in reversed(list(zip(xs, ys, entries, strict=True))):  # the best comes last
        cells[y, x] = entry.score
    # A few very poor cells would leave all the good ones the same colour.
    low, high = np.nanpercentile(cells, [0, 75] if mode == "min" else [25, 100])
    if low == high:  # the best then still has the best colour
        low, high = (low, high + 1) if mode == "min" else (low - 1, high)
    colours = colormaps["viridis_r" if mode == "min" else "viridis"]
    return HeatMap(across, down, columns, rows, cells, colours, Normalize(low, high))


def _bands(values: list[Any], most: int | None) -> tuple[list[int], list[str]]:
    """The band that each value falls in, and the name of each band."""
    levels = levels_of(values)
    size = math.ceil(len(levels) / most) if most else 1
    bands = [levels[start : start + size] for start in range(0, len(levels), size)]
    names = [" … ".join(map(label, band[:: max(len(band) - 1, 1)])) for band in bands]
    numbers = {repr(level): index // size for index, level in enumerate(levels)}
    return [numbers[repr(value)] for value in values], names
