"""What a sweep found: one row for each trial and EMA, best first."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow
import pyarrow.parquet

from unbroken.schedules import EMA_SETTINGS
from unbroken.settings.text import dump_mapping, show_value
from unbroken.storage.folder import Folder
from unbroken.sweeps.design import Design
from unbroken.sweeps.ledger import Trial, trial_path
from unbroken.sweeps.scoring import metrics_of

_RANK = {"finished": 0, "pruned": 1, "unfinished": 2, "diverged": 3, "failed": 4}


@dataclass(frozen=True)
class SweepResult:
    """`rows` are those of results.parquet, and `best` holds the settings of best.yaml."""

    run_dir: str | None  # None after a dry run
    rows: list[dict[str, Any]]
    best: dict[str, Any] | None


@dataclass(frozen=True)
class Entry:
    trial: Trial
    weights: str
    values: dict[str, Any]  # every swept key, the EMA's included
    metrics: dict[str, float | None]
    score: float | None

    @property
    def counts(self) -> bool:
        """Only these can be best: a pruned trial's score is of an earlier step."""
        return self.trial.status == "finished" and self.score is not None

    def row(self, folder: Folder | None) -> dict[str, Any]:
        own = {
            "step": self.trial.step,
            "status": self.trial.status,
            "weights": self.weights,
            "run_dir": folder and folder.uri(trial_path(self.trial.number)),
            "error": self.trial.error,
        }
        taken = {"trial", *own, *self.metrics}
        values = {f"{key}_setting" if key in taken else key: v for key, v in self.values.items()}
        return {"trial": self.trial.number, **values, **self.metrics, **own}


def ranked_entries(design: Design, trials: Mapping[int, Trial]) -> list[Entry]:
    space, variants, entries = design.space, design.variants(), []
    planned = enumerate(design.trainings if space.search != "optuna" else (), start=1)
    for trial in (
        {n: Trial(number=n, values=values) for n, values in planned} | dict(trials)
    ).values():
        for weights, ema in variants.items():
            metrics = {space.metric: None} | metrics_of(trial.metrics, weights)
            entries.append(
                Entry(trial, weights, trial.values | ema, metrics, metrics[space.metric])
            )
    sign = 1 if space.mode == "min" else -1

    def rank(entry: Entry) -> tuple[float, ...]:
        reached = 0 if entry.counts or entry.score is None else -entry.trial.step
        return entry.score is None, _RANK[entry.trial.status], reached, sign * (entry.score or 0)

    return sorted(entries, key=rank)


def best_settings(design: Design, best: Entry) -> dict[str, Any]:
    """The settings of the run that this result would have been on its own."""
    settings = design.config(best.trial.values).values()
    if design.ema_axis and design.ema_axis.key == "ema_sigma_rel":
        settings |= dict.fromkeys(EMA_SETTINGS)  # so that it is the first EMA
    return settings | best.values


def best_yaml(design: Design, best: Entry) -> bytes:
    found = f"Trial {best.trial.number}, {show_value(design.space.metric)} {best.score:.6g}"
    heading = f"# {found}. For `unbroken train RECIPE --config best.yaml`.\n"
    return heading.encode() + dump_mapping(best_settings(design, best))


def parquet(rows: list[dict[str, Any]], metric: str) -> bytes:
    columns = {}
    for name in max(rows, key=len) | {name: None for row in rows for name in row}:
        values = [row.get(name) for row in rows]
        kind = {metric: pyarrow.float64(), "error": pyarrow.string()}.get(name)
        try:
            columns[name] = pyarrow.array(values, kind)
        except (pyarrow.ArrowException, OverflowError):  # values of several types
            columns[name] = pyarrow.array(map(show_value, values))
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file)
    return file.getvalue()
