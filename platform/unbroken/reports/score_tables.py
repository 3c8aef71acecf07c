"""The results that `eval` has kept in a run, as the report's tables and heat maps."""

import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from unbroken.charts.chart import HeatMap
from unbroken.checkpointing.metrics import Mode
from unbroken.checkpointing.weight_sets import RAW, is_tracked
from unbroken.run.run import RunReader
from unbroken.run.scores import KeptScore, best_of, kept_scores, main_metric
from unbroken.settings.text import show_assignments
from unbroken.sweeps.formatting import show_rounded, sorted_distinct


@dataclass(frozen=True)
class ScoreTable:
    """Results that can be compared, since they differ only in their weights and free options."""

    results: list[KeptScore]  # in the order of their weights
    varied: list[str]  # the options that differ
    metric: str
    mode: Mode

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys([self.metric, *(n for r in self.results for n in r.scores)]))

    @property
    def ranked(self) -> list[KeptScore]:
        def rank(result: KeptScore) -> float:
            value = result.scores.get(self.metric)
            return math.inf if value is None else value if self.mode == "min" else -value

        return sorted(self.results, key=rank)

    @property
    def shared(self) -> str:
        settings = self.results[0].settings.items()
        return show_assignments(
            {k: v for k, v in settings if v is not None and k not in self.varied}
        )

    @staticmethod
    def label(result: KeptScore) -> str:
        is_named = result.ema and is_tracked(result.weights)
        return f"{result.weights} ({show_assignments(result.ema)})" if is_named else result.weights

    @property
    def heat(self) -> HeatMap | None:
        """An option across, and the weights down. Further options are at their best."""
        if not (self.varied and best_of(self.results, self.metric, self.mode)):
            return None
        key = "guidance" if "guidance" in self.varied else self.varied[0]
        values = sorted_distinct(result.options[key] for result in self.results)
        rows = list(dict.fromkeys(map(self.label, self.results)))[::-1]
        members: dict[tuple[int, int], list[KeptScore]] = {}
        for result in self.results:
            place = rows.index(self.label(result)), values.index(result.options[key])
            members.setdefault(place, []).append(result)
        cells = np.full((len(rows), len(values)), np.nan)
        for place, own in members.items():
            if best := best_of(own, self.metric, self.mode):
                cells[place] = best.scores[self.metric]
        label = f"best {self.metric}" if len(self.varied) > 1 else self.metric
        columns = list(map(show_rounded, values))
        return HeatMap.of_scores((label, key, "weights"), columns, rows, cells, self.mode)


def score_tables(run: RunReader) -> list[ScoreTable]:
    """The latest step comes first, and within a step the latest `eval`."""
    results = kept_scores(run)
    latest = {(result.step, result.weights): result.sources["weights"] for result in results}
    groups: dict[str, list[KeptScore]] = {}
    for result in reversed(results):
        if result.sources["weights"] != latest[result.step, result.weights]:
            continue  # of a file that has been replaced
        settings = {k: v for k, v in result.settings.items() if k not in result.options}
        sources = [result.sources[name] for name in ("code", "data", "features")]
        alike = json.dumps([result.step, settings, sources, list(result.options)])
        groups.setdefault(alike, []).append(result)
    tables = [_table(own, run.record.settings) for own in groups.values()]
    return sorted(tables, key=lambda table: -table.results[0].step)


def _table(results: list[KeptScore], settings: dict[str, Any]) -> ScoreTable:
    first = results[0].options
    varied = [key for key in first if any(each.options[key] != first[key] for each in results)]

    def order(result: KeptScore) -> Any:
        return result.weights != RAW, not result.ema, [*result.ema.items()], result.weights

    return ScoreTable(sorted(results, key=order), varied, *main_metric(results[0].scores, settings))
