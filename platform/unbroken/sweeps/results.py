"""A sweep's outcome: results.parquet, best.yaml, results.png and the closing summary."""

import contextlib
import io
import shlex
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow
import pyarrow.parquet

from unbroken.events import EventSink, Info
from unbroken.settings.schedules import EMA_SETTINGS
from unbroken.settings.text import dump_mapping, show_value
from unbroken.storage.folder import Folder
from unbroken.sweeps.axes import Axis
from unbroken.sweeps.formatting import print_table, show_rounded
from unbroken.sweeps.plan import SweepPlan
from unbroken.sweeps.records import RESULTS, Trial, TrialResult, best_result, rank, trial_path

_LEADERBOARD_ROWS = 10


@dataclass(frozen=True)
class SweepResult:
    """`rows` are those of results.parquet, and `best` holds the settings of best.yaml."""

    run_dir: str | None  # None after a dry run
    rows: list[dict[str, Any]]
    best: dict[str, Any] | None


def rank_trials(plan: SweepPlan, trials: Mapping[int, Trial]) -> list[TrialResult]:
    """The ranking also lists planned trials that have not started."""
    space = plan.space
    planned = enumerate(plan.trainings if space.search != "optuna" else (), start=1)
    every = {n: Trial(number=n, values=values) for n, values in planned} | dict(trials)
    return rank(every.values(), plan.ema_variants, space.metric, space.mode)


def write_results(plan: SweepPlan, folder: Folder, results: list[TrialResult]) -> SweepResult:
    from unbroken.sweeps.plots import plot_results  # matplotlib is slow to import

    rows, settings = [result.row(folder) for result in results], None
    if best := best_result(results):
        settings = _best_settings(plan, best)
        found = f"Trial {best.trial.number}, {show_value(plan.space.metric)} {best.score:.6g}"
        heading = f"# {found}. For `unbroken train RECIPE --config best.yaml`.\n"
        folder.write("best.yaml", heading.encode() + dump_mapping(settings))
        folder.write("results.png", plot_results(plan, results))
    if rows:
        folder.write(RESULTS, _parquet(rows, plan.space.metric))
    return SweepResult(str(folder), rows, settings)


def _best_settings(plan: SweepPlan, best: TrialResult) -> dict[str, Any]:
    """The settings that reproduce this result as a run of its own."""
    settings = plan.config(best.trial.values).values()
    if plan.ema_axis and plan.ema_axis.key == "ema_sigma_rel":
        settings |= dict.fromkeys(EMA_SETTINGS)  # so that the best EMA becomes the first
    return settings | best.values


def _parquet(rows: list[dict[str, Any]], metric: str) -> bytes:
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


def print_summary(
    plan: SweepPlan, folder: Folder, results: list[TrialResult], report: EventSink
) -> None:
    if best := best_result(results):
        _print_leaderboard(plan, results)
        axes = list(plan.axes)
        if plan.ema_axis and plan.ranks_emas:  # its range is that of the EMAs that were kept
            key = plan.ema_axis.key
            axes.append(Axis(key, [result.values[key] for result in results]))
        for axis in axes:
            if edge := axis.edge(best.values[axis.key]):
                value = show_rounded(best.values[axis.key])
                report(Info(f"The best {axis.key}, {value}, lies on the {edge} edge of its range."))
        best_run = folder.child(trial_path(best.trial.number))
        gone = "" if best_run.list() else " (it is missing, and best.yaml trains it again)"
        report(Info(f"Best run: {shlex.quote(best_run.show_relative())}{gone}"))
    counts = Counter({result.trial.number: result.trial.status for result in results}.values())
    tally = ", ".join(f"{count} {status}" for status, count in counts.items())
    report(Info(f"Trials: {tally or 'none'}. Results are in {folder.show_relative()}"))


def _print_leaderboard(plan: SweepPlan, results: list[TrialResult]) -> None:
    keys = [axis.key for axis in plan.all_axes]
    rows = []
    for result in results[:_LEADERBOARD_ROWS]:
        if result.has_final_score:
            values = (show_rounded(result.values[key]) for key in keys)
            rows.append(
                [show_rounded(result.score), *values, str(result.trial.number), result.weights]
            )
    with contextlib.suppress(OSError):
        print()
        print_table([plan.space.metric, *keys, "trial", "weights"], rows)
        print()
