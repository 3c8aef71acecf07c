"""What a sweep found: one row for each trial and EMA, best first."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow
import pyarrow.parquet

from unbroken.schedules import EMA_SETTINGS
from unbroken.settings.text import dump_mapping, show_value
from unbroken.sweeps.design import Design
from unbroken.sweeps.ledger import Trial
from unbroken.sweeps.ranking import Entry, rank


@dataclass(frozen=True)
class SweepResult:
    """`rows` are those of results.parquet, and `best` holds the settings of best.yaml."""

    run_dir: str | None  # None after a dry run
    rows: list[dict[str, Any]]
    best: dict[str, Any] | None


def ranked_entries(design: Design, trials: Mapping[int, Trial]) -> list[Entry]:
    """With the trials that are planned and have not started."""
    space = design.space
    planned = enumerate(design.trainings if space.search != "optuna" else (), start=1)
    every = {n: Trial(number=n, values=values) for n, values in planned} | dict(trials)
    return rank(every.values(), design.variants(), space.metric, space.mode)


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
