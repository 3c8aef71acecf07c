"""The charts of a sweep's results, which results.png and the report both show."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from unbroken.charts.chart import Chart, HeatMap, Mark
from unbroken.charts.png import as_png
from unbroken.charts.scales import MAX_TICKS, Levels, Scale
from unbroken.sweeps.formatting import is_numeric, show_tick, sorted_distinct
from unbroken.sweeps.ranking import SEED, Ranking, TrialResult, history_of
from unbroken.sweeps.records import Trial
from unbroken.sweeps.variants import EMA_KEYS

_BLUE, _RED = 0, 3  # in the palette

Points = Sequence[tuple[int, Any]]  # steps and values


def scale_of(values: Iterable[Any]) -> Scale | Levels:
    """For a swept key. A few distinct values are spaced evenly, and many numbers lie on a scale."""
    levels = sorted_distinct(values)
    is_continuous = is_numeric(levels) and len(levels) > MAX_TICKS
    return Scale.around(levels) if is_continuous else Levels(levels, show_tick)


@dataclass(frozen=True)
class SweepPlots:
    """At least one trial has finished."""

    ranking: Ranking
    axes: Sequence[str]
    metric: str
    mode: str
    search: str

    @property
    def keys(self) -> list[str]:
        """The axes, without a seed that makes replicates."""
        return [key for key in self.axes if key in self.ranking.candidates[0].values]

    def charts(self) -> list[Chart]:
        if self.search == "pbt":
            shared = self.ranking.results[0].variant.values
            charts = [self._score_by(k) if k in shared else self._history(k) for k in self.keys]
            return [*charts, self._population_scores()]
        if not self.keys and self.ranking.has_replicates:
            return [self._score_by_seed()]
        return list(map(self._score_by, self.keys))

    def heat_map(self, limit: int | None = None) -> HeatMap:
        """The best score for each pair of values. Past `limit` on a side, neighbours merge."""
        keys, candidates = self.keys, self.ranking.candidates
        x_key = "lr" if "lr" in keys else keys[0]
        others = [key for key in keys if key != x_key]
        y_key = next((key for key in others if key in EMA_KEYS), others[0] if others else "")
        xs, columns = _bins([each.values[x_key] for each in candidates], limit)
        ys, rows = _bins([each.values.get(y_key) for each in candidates], limit)
        cells = np.full((len(rows), len(columns)), np.nan)
        for x, y, each in reversed(list(zip(xs, ys, candidates, strict=True))):
            cells[y, x] = each.score  # the best comes last
        labels = f"best {self._score_name}", x_key, y_key
        return HeatMap.of_scores(labels, columns, rows, cells, self.mode)

    @property
    def _score_name(self) -> str:
        return f"mean {self.metric}" if self.ranking.has_replicates else self.metric

    def _score_by(self, key: str) -> Chart:
        finished, ended = self.ranking.candidates, ("pruned", "diverged")
        stopped = [r.values[key] for r in self.ranking.results if r.trial.status in ended]
        values = [each.values[key] for each in finished]
        scores, spreads = np.array([(each.score, each.spread or 0) for each in finished]).T
        across = scale_of(values + stopped)
        up = Scale.around([*(scores - spreads), *(scores + spreads)])
        x, y = across.place(values), up.place(scores)
        marks = [Mark("dots", x, y, _BLUE, "result", is_faint=True)]
        if spreads.any():
            ends = up.place(scores + spreads), up.place(scores - spreads)
            look = {"colour": _BLUE, "label": "± std over seeds", "is_faint": True}
            marks.append(Mark.verticals("line", x, *ends, **look))
        distinct, best = np.unique(x, return_index=True)  # the candidates are best first
        is_joined = is_numeric(values) and (isinstance(across, Levels) or len(distinct) < len(x))
        label = "best at that value"
        marks.append(Mark("line" if is_joined else "dots", distinct, y[best], _BLUE, label))
        if stopped and self.search != "pbt":  # their scores are of earlier steps, so are left out
            at = across.place(stopped)
            marks.append(Mark.verticals("skips", at, 1, 0.95, label="pruned or diverged"))
        marks.append(Mark("best", x[:1], y[:1], _RED, "best"))
        return Chart(self._score_name, key, up.ticks(), across.ticks(), marks)

    def _score_by_seed(self) -> Chart:
        only = self.ranking.candidates[0]
        seeds = [result.values[SEED] for result in only.results]
        across, up = Levels(sorted_distinct(seeds), show_tick), Scale.around(only.scores)
        mean = np.array([0.0, 1.0]), up.place([only.score] * 2)
        marks = [
            Mark("dots", across.place(seeds), up.place(only.scores), _BLUE, "result"),
            Mark("line", *mean, _RED, f"mean of {only.count} seeds"),
        ]
        return Chart(self.metric, SEED, up.ticks(), across.ticks(), marks)

    def _population(self) -> dict[int, TrialResult]:
        """Each trial of PBT, with its best variant."""
        return {result.trial.number: result for result in reversed(self.ranking.results)}

    def _history(self, key: str) -> Chart:
        lines = {number: _staircase(result, key) for number, result in self._population().items()}
        up = scale_of(value for points in lines.values() for _, value in points)
        return self._by_step(key, lines, up)

    def _population_scores(self) -> Chart:
        """A trial that took another's place has the scores of its ancestors before that."""
        population, lines = self._population(), {}
        for number, result in population.items():
            scores = {result.trial.step: result.score}
            for other in population.values():
                scores = _inherited(other.trial, result.trial) | scores
            lines[number] = sorted(point for point in scores.items() if point[1] is not None)
        up = Scale.around(score or 0 for points in lines.values() for _, score in points)
        return self._by_step(self.metric, lines, up)

    def _by_step(self, name: str, lines: Mapping[int, Points], up: Scale | Levels) -> Chart:
        """A line for each trial, with the best on top."""
        best = self.ranking.candidates[0].results[0].trial.number
        across = Scale.of_steps(0, max(step for points in lines.values() for step, _ in points))
        marks = []
        for number in sorted(filter(lines.get, lines), key=lambda number: number == best):
            steps, values = zip(*lines[number], strict=True)
            x, y = across.place(steps), up.place(values)
            if number == best:
                marks.append(Mark("line", x, y, _RED, f"best (trial {best})"))
            else:
                marks.append(Mark("line", x, y, _BLUE, "other trials", is_faint=True))
        return Chart(name, "step", up.ticks(), across.ticks(), marks)


def plot_results(plots: SweepPlots) -> bytes:
    """results.png"""
    has_heat_map = len(plots.keys) > 1 and plots.search != "pbt"
    return as_png([*plots.charts(), *([plots.heat_map()] if has_heat_map else [])])


def _bins(values: list[Any], limit: int | None) -> tuple[list[int], list[str]]:
    """The index of the bin that each value falls in, and the label of each bin."""
    levels = sorted_distinct(values)
    size = math.ceil(len(levels) / limit) if limit else 1
    bins = [levels[start : start + size] for start in range(0, len(levels), size)]
    first_and_last = [own if len(own) == 1 else [own[0], own[-1]] for own in bins]
    names = [" … ".join(map(show_tick, ends)) for ends in first_and_last]
    numbers = {repr(level): index // size for index, level in enumerate(levels)}
    return [numbers[repr(value)] for value in values], names


def _staircase(result: TrialResult, key: str) -> Points:
    """The value that a trial of PBT has had for `key`, from its start to its end."""
    points = [(0, result.values[key])]
    for step, entry in sorted(history_of(result.values).items()):
        if key in entry:
            points += [(step, points[-1][1]), (step, entry[key])]
    return [*points, (result.trial.step, points[-1][1])]


def _inherited(other: Trial, trial: Trial) -> dict[int, float | None]:
    """The scores of `other` at the rungs up to which both have had the same settings."""
    ours, theirs = history_of(trial.values), history_of(other.values)
    if any(trial.values.get(k) != v for k, v in other.values.items() if not isinstance(v, dict)):
        return {}
    parting = min((s for s in {*ours, *theirs} if ours.get(s) != theirs.get(s)), default=math.inf)
    return {rung: score for rung, score in other.rungs.items() if rung <= min(parting, trial.step)}
