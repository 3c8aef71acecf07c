"""A sweep's outcome: its tables, best.yaml, results.png and the closing summary."""

import contextlib
import html
import io
import shlex
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow
import pyarrow.parquet

from unbroken.checkpointing.weight_sets import RAW
from unbroken.monitoring.events import EventSink, Info
from unbroken.run.winner import Winner, write_trials_winner, write_winners
from unbroken.samples.kinds import as_html
from unbroken.settings.config import PREFIX
from unbroken.settings.schedules import EMA_SETTINGS
from unbroken.settings.text import dump_mapping, show_value
from unbroken.storage import open_folder
from unbroken.storage.folder import Folder
from unbroken.sweeps.axes import Axis
from unbroken.sweeps.formatting import print_table, show_rounded
from unbroken.sweeps.plan import SweepPlan
from unbroken.sweeps.ranking import SEED, Candidate, Ranking, TrialResult, rank
from unbroken.sweeps.records import RESULTS, Trial, trial_path
from unbroken.sweeps.variants import identify
from unbroken.wording import printable, shortened

_LEADERBOARD_ROWS = 10
_PLOT = "results.png"


@dataclass(frozen=True)
class SweepResult:
    """`rows` are those of results.parquet, and `best` holds the settings of best.yaml."""

    run_dir: str | None  # None after a dry run
    rows: list[dict[str, Any]]
    best: dict[str, Any] | None

    def _repr_html_(self) -> str:
        """For a notebook: the leading rows, and results.png."""
        rows = self.rows[:_LEADERBOARD_ROWS]
        keys = [key for key in max(rows, key=len, default={}) if key not in ("run_dir", "error")]
        lines = [
            keys,
            *(["" if r.get(k) is None else show_rounded(r[k]) for k in keys] for r in rows),
        ]
        cells = ("".join(f"<td>{html.escape(cell)}</td>" for cell in line) for line in lines)
        table = "".join(f"<tr>{line}</tr>" for line in cells)
        plot = self.run_dir and open_folder(self.run_dir).read_if_present(_PLOT)
        caption = f"<caption>The first {len(rows)} of {len(self.rows)} results</caption>"
        return f"<table>{caption}{table}</table>{as_html(_PLOT, plot) if plot else ''}"


def rank_trials(plan: SweepPlan, trials: Mapping[int, Trial]) -> Ranking:
    """The ranking also lists planned trials that have not started."""
    space, every = plan.space, plan.planned | dict(trials)
    return rank(every.values(), plan.variants, space.metric, space.mode, space.search)


def write_results(plan: SweepPlan, folder: Folder, ranking: Ranking) -> SweepResult:
    from unbroken.sweeps.plots import SweepPlots, plot_results  # matplotlib is slow to import

    rows, settings = [result.row(folder) for result in ranking.results], None
    if best := ranking.best:
        settings, leader = _best_settings(plan, best), ranking.candidates[0]
        found = f"Trial {best.trial.number}, {show_value(plan.space.metric)} {best.score:.6g}"
        if leader.spread is not None:
            found += f", the best of {leader.count} seeds whose mean is {leader.score:.6g}"
        heading = f"# {found}. For `unbroken train RECIPE --config best.yaml"
        heading += f" {printable(plan.init)}`.\n" if plan.init else "`.\n"
        folder.write("best.yaml", heading.encode() + dump_mapping(settings))
        space, keys = plan.space, [axis.key for axis in plan.all_axes]
        plots = SweepPlots(ranking, keys, space.metric, space.mode, space.search)
        folder.write(_PLOT, plot_results(plots))
    if best and ranking.has_replicates:
        folder.write("replicates.parquet", _parquet(list(map(_summary, ranking.candidates)), "std"))
    write_winners(folder, _winners(plan, ranking) if best else [])
    if rows:
        folder.write(RESULTS, _parquet(rows, plan.space.metric))
    return SweepResult(str(folder), rows, settings)


def write_winner_of(trial: Trial, plan: SweepPlan, folder: Folder) -> None:
    """As soon as a trial ends, since the sweep may go on for days, or be killed."""
    ranking = rank([trial], plan.variants, plan.space.metric, plan.space.mode, plan.space.search)
    for winner in _winners(plan, ranking):
        write_trials_winner(folder, winner)


def _winners(plan: SweepPlan, ranking: Ranking) -> list[Winner]:
    """Each trial's best result, in the order of the ranking."""
    found: dict[int, Winner] = {}
    for result in ranking.results:
        trial, weights = result.trial, result.weights if plan.ranks_emas else RAW
        if result.score is not None and trial.number not in found:
            found[trial.number] = Winner(
                trial.number,
                trial.step,
                weights,
                result.variant.free,
                plan.space.metric,
                result.score,
            )
    return list(found.values())


def _best_settings(plan: SweepPlan, best: TrialResult) -> dict[str, Any]:
    """The settings that reproduce this result as a run of its own."""
    settings = plan.config(best.trial.values).values()
    if not plan.widths:
        return settings | best.variant.values
    (width,) = best.variant.ema.values()  # it becomes the only EMA, and so the first
    return settings | dict.fromkeys(EMA_SETTINGS) | {"ema_sigma_rel": width} | best.variant.free


def _summary(candidate: Candidate) -> dict[str, Any]:
    results = candidate.results
    own: dict[str, Any] = {"mean": candidate.score, "std": candidate.spread, "count": len(results)}
    own |= {"planned": candidate.planned, "weights": results[0].weights}
    own["trials"] = sorted(result.trial.number for result in results)
    return {f"{k}_setting" if k in own else k: v for k, v in candidate.values.items()} | own


def _parquet(rows: list[dict[str, Any]], metric: str) -> bytes:
    columns = {}
    for name in max(rows, key=len) | {name: None for row in rows for name in row}:
        values = [row.get(name) for row in rows]
        if name in ("changes", PREFIX + "changes"):  # as a struct, each would have all rows' steps
            values = [_by_step(value) if isinstance(value, dict) else value for value in values]
        kind = {metric: pyarrow.float64(), "error": pyarrow.string()}.get(name)
        try:
            columns[name] = pyarrow.array(values, kind)
        except (pyarrow.ArrowException, OverflowError):  # values of several types
            columns[name] = pyarrow.array(map(show_value, values))
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file)
    return file.getvalue()


def _by_step(changes: Mapping[str, Any]) -> str:
    return show_value({int(step) if step.isdecimal() else step: v for step, v in changes.items()})


def print_summary(plan: SweepPlan, folder: Folder, ranking: Ranking, report: EventSink) -> None:
    if best := ranking.best:
        _print_leaderboard(plan, ranking)
        if doubt := ranking.doubt():
            report(Info(doubt))
        values = ranking.candidates[0].values
        axes = [axis for axis in plan.axes if axis.key != SEED and plan.space.search != "pbt"]
        for key in (
            axis.key for axis in plan.shared_axes if plan.ranks_emas or axis in plan.free_axes
        ):
            if key in best.variant.free and _makes_no_difference(key, ranking):
                report(Info(f"Every value of {key} gives the same {plan.space.metric}."))
            else:  # its range is that of the values that were scored
                axes.append(Axis(key, [variant.values[key] for variant in plan.variants]))
        for axis in axes:
            if edge := axis.edge(values[axis.key]):
                value = show_rounded(values[axis.key])
                report(Info(f"The best {axis.key}, {value}, lies on the {edge} edge of its range."))
        best_run = folder.child(trial_path(best.trial.number))
        gone = "" if best_run.list() else " (it is missing, and best.yaml trains it again)"
        report(Info(f"Best run: {shlex.quote(best_run.show_relative())}{gone}"))
    statuses = {result.trial.number: result.trial.status for result in ranking.results}
    tally = ", ".join(f"{count} {status}" for status, count in Counter(statuses.values()).items())
    report(Info(f"Trials: {tally or 'none'}. Results are in {folder.show_relative()}"))


def _makes_no_difference(key: str, ranking: Ranking) -> bool:
    scored = [result for result in ranking.results if result.has_final_score]
    others = [identify(result.values | {key: None}) for result in scored]
    with_scores = {(other, result.score) for other, result in zip(others, scored, strict=True)}
    return len(with_scores) == len({*others}) < len(scored)


def _print_leaderboard(plan: SweepPlan, ranking: Ranking) -> None:
    keys = [axis.key for axis in plan.all_axes if axis.key in ranking.candidates[0].values]
    metric, rows = plan.space.metric, []
    for each in ranking.candidates[:_LEADERBOARD_ROWS]:
        spread = ["" if each.spread is None else f"{each.spread:.2g}", each.count]
        trials = ", ".join(map(str, sorted(result.trial.number for result in each.results)))
        values = (show_rounded(each.values[key]) for key in keys)
        score = [show_rounded(each.score), *spread * ranking.has_replicates]
        rows.append([*score, *values, shortened(trials, 30), each.results[0].weights])
    columns = [metric, *keys, "trial"]
    if ranking.has_replicates:
        columns = [f"mean {metric}", "std", "seeds", *keys, "trials"]
    elif plan.space.search == "pbt":
        columns = [metric, *(f"last {key}" for key in keys), "trial"]
    with contextlib.suppress(OSError):
        print()
        print_table([*columns, "weights"], rows)
        print()
