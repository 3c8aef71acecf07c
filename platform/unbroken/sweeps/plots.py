"""results.png, which plots the metric against each axis, and the heat map of two axes."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, Normalize, to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator
from numpy.typing import NDArray

from unbroken.settings.schedules import EMA_SETTINGS
from unbroken.sweeps.formatting import is_numeric, show_tick, sorted_distinct
from unbroken.sweeps.ranking import SEED, Candidate, Ranking, TrialResult, history_of
from unbroken.sweeps.records import Trial

if TYPE_CHECKING:  # these import Ray, and `report` must work without it
    from unbroken.sweeps.axes import Axis
    from unbroken.sweeps.plan import SweepPlan

_COLUMNS = 3
_MAX_LABELLED_CELLS = 100


@dataclass(frozen=True)
class HeatMap:
    """The best score for each pair of values. results.png and the HTML report both draw it."""

    x_key: str
    y_key: str  # empty if there is one axis, and so one row
    columns: list[str]
    rows: list[str]
    cells: NDArray[np.float64]  # NaN where nothing has finished
    colours: Colormap
    scale: Normalize

    def colour(self, score: float) -> str:
        return to_hex(self.colours(float(self.scale(score))))

    def text_colour(self, score: float) -> str:
        return "black" if sum(to_rgb(self.colour(score))) > 1.3 else "white"


def heat_map(
    keys: list[str], results: list[Candidate], mode: str, limit: int | None = None
) -> HeatMap:
    """`results` are best first. Beyond `limit` rows or columns, neighbours are merged."""
    x_key = "lr" if "lr" in keys else keys[0]
    others = [key for key in keys if key != x_key]
    y_key = next((key for key in others if key in EMA_SETTINGS), others[0] if others else "")
    xs, columns = _bins([result.values[x_key] for result in results], limit)
    ys, rows = _bins([result.values.get(y_key) for result in results], limit)
    cells = np.full((len(rows), len(columns)), np.nan)
    for x, y, result in reversed(list(zip(xs, ys, results, strict=True))):  # the best overwrites
        cells[y, x] = result.score
    # A few very poor cells would leave all the good ones the same colour.
    low, high = np.nanpercentile(cells, [0, 75] if mode == "min" else [25, 100])
    if low == high:  # widen the scale away from the best score, which keeps the best colour
        low, high = (low, high + 1) if mode == "min" else (low - 1, high)
    colours = matplotlib.colormaps["viridis_r" if mode == "min" else "viridis"]
    return HeatMap(x_key, y_key, columns, rows, cells, colours, Normalize(low, high))


def _bins(values: list[Any], limit: int | None) -> tuple[list[int], list[str]]:
    """The index of the bin that each value falls in, and the label of each bin."""
    levels = sorted_distinct(values)
    size = math.ceil(len(levels) / limit) if limit else 1
    bins = [levels[start : start + size] for start in range(0, len(levels), size)]
    first_and_last = [own if len(own) == 1 else [own[0], own[-1]] for own in bins]
    names = [" … ".join(map(show_tick, ends)) for ends in first_and_last]
    numbers = {repr(level): index // size for index, level in enumerate(levels)}
    return [numbers[repr(value)] for value in values], names


def plot_results(plan: SweepPlan, ranking: Ranking) -> bytes:
    """At least one trial has finished."""
    finished, is_pbt = ranking.candidates, plan.space.search == "pbt"
    stopped = [r for r in ranking.results if r.trial.status in ("pruned", "diverged")]
    axes = [axis for axis in plan.all_axes if axis.key in finished[0].values]
    # The extra panel has the heat map, the population's scores, or the seeds of the only setting.
    panels = len(axes) + (len(axes) > 1 or is_pbt or (ranking.has_replicates and not axes))
    columns = 2 if panels == 4 else max(min(panels, _COLUMNS), 1)
    rows = max(math.ceil(panels / columns), 1)
    with matplotlib.rc_context({"text.parse_math": False, "axes.formatter.use_mathtext": False}):
        figure = Figure(figsize=(5 * columns, 3.8 * rows), layout="constrained")
        for index, axis in enumerate(axes):
            panel = figure.add_subplot(rows, columns, index + 1)
            if is_pbt and axis is not plan.ema_axis:
                _draw_histories(panel, axis, ranking)
            else:
                _draw_axis(panel, axis, finished, [] if is_pbt else stopped)
                panel.set_ylabel(f"{'mean ' * ranking.has_replicates}{plan.space.metric}")
            if index == 0:
                panel.legend(fontsize="small")
        if panels > len(axes):
            panel = figure.add_subplot(rows, columns, panels)
            if is_pbt:
                _draw_population(panel, ranking, plan.space.metric)
            elif axes:
                _draw_heat_map(panel, [axis.key for axis in axes], ranking, plan)
            else:
                _draw_seeds(panel, finished[0], plan.space.metric)
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()


def _draw_axis(
    panel: Axes, axis: Axis, finished: list[Candidate], stopped: list[TrialResult]
) -> None:
    levels = sorted_distinct(
        [r.values[axis.key] for r in finished] + [r.values[axis.key] for r in stopped]
    )
    numeric = is_numeric(levels)

    def positions(results: Sequence[Candidate | TrialResult]) -> list[float]:
        values = [result.values[axis.key] for result in results]
        return values if numeric else [levels.index(value) for value in values]

    xs, scores = positions(finished), [result.score for result in finished]
    style: dict[str, Any] = {"color": "C0", "alpha": 0.3}
    if any(spreads := [result.spread or 0 for result in finished]):
        counts = sorted({len(result.results) for result in finished})
        label = f"mean ± std of {counts[0]}{f' to {counts[-1]}' * (len(counts) > 1)} seeds"
        panel.errorbar(xs, scores, spreads, fmt="o", capsize=3, label=label, **style)
    else:
        panel.plot(xs, scores, "o", label="result", **style)
    best_at = sorted(dict(zip(reversed(xs), reversed(scores), strict=True)).items())
    line = "-" if numeric and (axis.values or len(finished) > len(levels)) else "_"
    panel.plot(*zip(*best_at, strict=True), line, color="C0", label="best at that value")
    panel.plot(xs[:1], scores[:1], "*", color="C3", markersize=14, label="best")
    if stopped:  # their scores are of earlier steps, so only their positions are marked
        ticks, along_top = positions(stopped), panel.get_xaxis_transform()
        marks = [0.97] * len(ticks)
        panel.plot(ticks, marks, "x", color="grey", transform=along_top, label="pruned or diverged")
    if numeric and axis.is_logarithmic:
        panel.set_xscale("log")
        panel.xaxis.set_major_formatter("{x:g}")
        panel.xaxis.set_minor_formatter("")
    if not numeric or (len(levels) <= 8 and (axis.values or axis.key in EMA_SETTINGS)):
        panel.set_xticks(levels if numeric else range(len(levels)), list(map(show_tick, levels)))
        panel.xaxis.set_minor_locator(NullLocator())
    panel.set_xlabel(axis.key)


def _population(ranking: Ranking) -> Iterator[tuple[TrialResult, dict[str, Any]]]:
    """Each trial with the style of its line. The best comes last, and so lies on top."""
    trials = {result.trial.number: result for result in reversed(ranking.results)}
    best = trials.pop(ranking.candidates[0].results[0].trial.number)
    for index, result in enumerate(trials.values()):
        yield result, {"color": "C0", "alpha": 0.4, "label": None if index else "other trials"}
    yield best, {"color": "C3", "linewidth": 2, "label": f"best (trial {best.trial.number})"}


def _draw_histories(panel: Axes, axis: Axis, ranking: Ranking) -> None:
    for result, style in _population(ranking):
        changes = sorted(history_of(result.values).items())
        points = [(0, result.values[axis.key])]
        points += [(step, entry[axis.key]) for step, entry in changes if axis.key in entry]
        steps, values = zip(*points, (result.trial.step, points[-1][1]), strict=True)
        numeric = axis.values is None or is_numeric(axis.values)
        panel.step(
            steps, values if numeric else list(map(show_tick, values)), where="post", **style
        )
    if axis.is_logarithmic:
        panel.set_yscale("log")
        panel.yaxis.set_major_formatter("{x:g}")
        panel.yaxis.set_minor_formatter("")
    panel.set(xlabel="step", ylabel=axis.key)


def _draw_population(panel: Axes, ranking: Ranking, metric: str) -> None:
    """A trial that took another's place has the scores of its ancestors before that."""
    trials = {result.trial.number: result.trial for result in ranking.results}
    for result, style in _population(ranking):
        scores: dict[int, float | None] = {result.trial.step: result.score}
        for other in trials.values():
            scores = _inherited(other, result.trial) | scores
        known = sorted((step, score) for step, score in scores.items() if score is not None)
        if known:
            panel.plot(*zip(*known, strict=True), marker=".", **style)
    lowest, highest = panel.dataLim.intervaly
    if 0 < 100 * lowest < highest:
        panel.set_yscale("log")
        panel.yaxis.set_major_formatter("{x:g}")
    panel.set(xlabel="step", ylabel=metric)


def _inherited(other: Trial, trial: Trial) -> dict[int, float | None]:
    """The scores of `other` at the rungs up to which both have had the same settings."""
    ours, theirs = history_of(trial.values), history_of(other.values)
    if any(trial.values.get(k) != v for k, v in other.values.items() if not isinstance(v, dict)):
        return {}
    parting = min((s for s in {*ours, *theirs} if ours.get(s) != theirs.get(s)), default=math.inf)
    return {rung: score for rung, score in other.rungs.items() if rung <= min(parting, trial.step)}


def _draw_seeds(panel: Axes, only: Candidate, metric: str) -> None:
    results = sorted(only.results, key=lambda result: result.values[SEED])
    panel.plot([str(r.values[SEED]) for r in results], [r.score or 0 for r in results], "o")
    panel.axhline(only.score, color="C3", label=f"mean of {only.count} seeds")
    if only.spread:
        panel.axhspan(only.score - only.spread, only.score + only.spread, alpha=0.15, label="± std")
    panel.set(xlabel=SEED, ylabel=metric)
    panel.legend(fontsize="small")


def _draw_heat_map(panel: Axes, keys: list[str], ranking: Ranking, plan: SweepPlan) -> None:
    space = plan.space
    heat = heat_map(keys, ranking.candidates, space.mode)
    cells = heat.cells
    image = panel.imshow(cells, cmap=heat.colours, norm=heat.scale, origin="lower", aspect="auto")
    extend = "max" if space.mode == "min" else "min"
    panel.figure.colorbar(
        image, label=f"best {'mean ' * ranking.has_replicates}{space.metric}", extend=extend
    )
    if cells.size <= _MAX_LABELLED_CELLS and len(heat.columns) <= 8:
        for y, x in np.argwhere(~np.isnan(cells)):
            colour = heat.text_colour(cells[y, x])
            panel.text(x, y, f"{cells[y, x]:.4g}", ha="center", va="center", color=colour, size=8)
    for names, set_ticks in ((heat.columns, panel.set_xticks), (heat.rows, panel.set_yticks)):
        kept = range(0, len(names), math.ceil(len(names) / 8))
        set_ticks(kept, [names[i] for i in kept])
    panel.set(xlabel=heat.x_key, ylabel=heat.y_key)
