"""`unbroken sweep`, from a checked design to its results."""

import contextlib
import re
import shlex

from unbroken.errors import InputError, UnbrokenError
from unbroken.events import Said, Warned
from unbroken.launching.launch import shown
from unbroken.launching.on_ray.connection import will_embed
from unbroken.launching.on_ray.driver import check_this_machine
from unbroken.launching.plan import usable
from unbroken.launching.signals import StopSwitch
from unbroken.rundir import ownership
from unbroken.rundir.directory import next_numbered
from unbroken.storage.folder import Folder
from unbroken.sweeps import directory
from unbroken.sweeps.axes import Axis
from unbroken.sweeps.board import Board
from unbroken.sweeps.checks import check_design, ema_warning
from unbroken.sweeps.design import Design
from unbroken.sweeps.driver import run_trials
from unbroken.sweeps.ledger import Ledger, trial_path
from unbroken.sweeps.ranking import Entry
from unbroken.sweeps.record import RESULTS
from unbroken.sweeps.results import SweepResult, best_settings, best_yaml, parquet, ranked_entries
from unbroken.sweeps.tables import print_table
from unbroken.sweeps.tuning import NO_METRIC, Campaign
from unbroken.sweeps.values import show

_LEADERBOARD_ROWS = 10


def list_trials(design: Design) -> SweepResult:
    """The dry run."""
    board = Board(design)
    check_design(design, can_load_data=will_embed(None))
    _introduce(design, board)
    if design.space.search == "optuna":
        print_table(["key", "from"], [[axis.key, axis.describe()] for axis in design.axes])
    else:
        numbered = enumerate(design.trainings, start=1)
        rows = [
            [str(n), *(show(values[axis.key]) for axis in design.axes)] for n, values in numbered
        ]
        print_table(["trial", *(axis.key for axis in design.axes)], rows)
    return SweepResult(None, [entry.row(None) for entry in ranked_entries(design, {})], None)


def run_sweep(design: Design, folder: Folder | None, address: str | None) -> SweepResult:
    check_design(design, can_load_data=will_embed(address))
    if will_embed(address):
        check_this_machine(design.space.workers, design.space.hardware)
    name = "sweep-" + re.sub(r"[^\w.-]", "-", design.space.name).removeprefix("sweep").strip("-")
    switch = StopSwitch(design.space.time_budget)
    with contextlib.ExitStack() as stack:
        with usable(folder or "./runs"):
            name = name.rstrip("-")
            folder = folder or directory.find_unfinished(design, name) or next_numbered(name)
            design = directory.continued(folder, design) or design
            launch = stack.enter_context(ownership.own(folder))
            directory.continued(folder, design)  # another command may have come in between
            board = stack.enter_context(contextlib.closing(Board(design)))
            if directory.has_other_code(folder, design):
                board(Warned("The recipe's file has changed. Earlier trials keep their scores."))
            directory.write_record(folder, design)
            ledger = Ledger(folder, ownership.Fence(folder, launch).guard, board)
        stack.enter_context(switch.listening())
        board.follow(ledger)
        board(Said(f"Sweep directory: {shown(folder)}"))
        _introduce(design, board)
        campaign = Campaign(design, folder, ledger, switch, board.trial_ended)
        if ledger.trials():
            board(Said(f"Going on with it. Trainings left: {len(campaign.to_do)}."))
        try:
            if campaign.to_do:
                folder.delete(RESULTS)  # it is stale now, and its absence marks a kill
                run_trials(design, folder, launch, campaign, address, board, switch)
        except UnbrokenError:
            with ownership.as_owner(folder, launch):
                if ledger.trials():
                    _write_results(design, folder, ranked_entries(design, ledger.trials()))
                else:  # the cluster refused, so no sweep was made
                    directory.discard(folder)
            raise
        board.close()
        entries = ranked_entries(design, ledger.trials())
        result = _write_results(design, folder, entries)
    _conclude(design, folder, entries, board, switch)
    return result


def _introduce(design: Design, board: Board) -> None:
    trainings, variants = len(design.trainings), design.variants()
    board(Said(f"Results: {trainings * len(variants)}. Trainings: {trainings}."))
    if design.ema_axis:
        values = ", ".join(show(ema[design.ema_axis.key]) for ema in variants.values())
        board(Said(f"Each training keeps {design.ema_axis.key} = {values}."))
    if design.rungs():
        board(Said(f"ASHA judges at steps {', '.join(map(str, design.rungs()))}."))
    if warning := ema_warning(design):
        board(Warned(warning))


def _write_results(design: Design, folder: Folder, entries: list[Entry]) -> SweepResult:
    from unbroken.sweeps.plots import plot  # matplotlib is slow to import

    rows = [entry.row(folder) for entry in entries]
    best = entries[0] if entries and entries[0].counts else None
    if best:
        folder.write("best.yaml", best_yaml(design, best))
        folder.write("results.png", plot(design, entries))
    if rows:
        folder.write(RESULTS, parquet(rows, design.space.metric))
    return SweepResult(str(folder), rows, best_settings(design, best) if best else None)


def _conclude(
    design: Design, folder: Folder, entries: list[Entry], board: Board, switch: StopSwitch
) -> None:
    statuses = list({entry.trial.number: entry.trial.status for entry in entries}.values())
    tally = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))
    has_best = bool(entries) and entries[0].counts
    if has_best:
        _show_leaders(design, folder, entries, board)
    board(Said(f"Trials: {tally or 'none'}. Results are in {shown(folder)}"))
    stop = switch()
    if stop == NO_METRIC:
        raise InputError(f"The recipe has no metric {design.space.metric!r}. Set `metric:`.")
    if stop:
        board(Said(f"Stopped ({stop.reason}). The same command goes on from here."))
        if stop.signal:
            raise SystemExit(128 + stop.signal)
    elif not has_best:
        raise UnbrokenError("No trial has finished.")


def _show_leaders(design: Design, folder: Folder, entries: list[Entry], board: Board) -> None:
    keys, best = [axis.key for axis in design.all_axes], entries[0]
    leaders = [entry for entry in entries[:_LEADERBOARD_ROWS] if entry.counts]
    rows = [
        [
            show(entry.score),
            *(show(entry.values[k]) for k in keys),
            str(entry.trial.number),
            entry.weights,
        ]
        for entry in leaders
    ]
    with contextlib.suppress(OSError):
        print()
        print_table([design.space.metric, *keys, "trial", "weights"], rows)
        print()
    kept_emas = [Axis(key, [e.values[key] for e in entries]) for key in keys[len(design.axes) :]]
    for axis in (*design.axes, *(kept_emas if design.ranks_emas else ())):
        if edge := axis.edge(value := best.values[axis.key]):
            board(
                Said(f"The best {axis.key}, {show(value)}, lies on the {edge} edge of its range.")
            )
    board(Said(f"Best run: {shlex.quote(shown(folder.child(trial_path(best.trial.number))))}"))
