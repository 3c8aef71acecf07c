"""`unbroken status`: finds out what a path holds, and prints its status as text or JSON."""

import json
import re
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from unbroken.checkpointing.metrics import finite_or_none
from unbroken.errors import InputError
from unbroken.reports.status_reader import RunStatus, Unreadable, read_each, run_status, try_reading
from unbroken.reports.sweep_status import SweepStatus, TrialStatus, sweep_status
from unbroken.run.heartbeat import OwnerProcess
from unbroken.storage import open_folder
from unbroken.storage.folder import Folder
from unbroken.storage.location import LocationLike
from unbroken.sweeps.formatting import print_table, show_rounded
from unbroken.wording import listed, printable, printable_lines, shortened

_MAX_CHECKPOINTS = 8
_COUNTS = ("checkpoints", "restarts", "exact")
_IGNORED = re.compile(r"\..*|lost\+found")


@dataclass(frozen=True)
class FolderStatus:
    folder: Folder
    entries: dict[str, RunStatus | SweepStatus | Unreadable]  # by name

    def as_json(self) -> dict[str, Any]:
        entries = [entry.as_json() for entry in self.entries.values()]
        return {"kind": "folder", "path": str(self.folder), "entries": entries}


def read_status(location: LocationLike) -> RunStatus | SweepStatus | FolderStatus | None:
    """Returns None if the path holds no run, no sweep and no folder of them."""
    found = try_reading(_read_folder, open_folder(location))
    if isinstance(found, Unreadable):
        raise InputError(found.reason)
    return found


def _read_folder(folder: Folder) -> RunStatus | SweepStatus | FolderStatus | None:
    try:
        listing = folder.list().items()
    except NotADirectoryError:
        return None
    if found := _run_or_sweep(folder):
        return found
    names = [name for name, entry in listing if entry.is_folder and not _IGNORED.fullmatch(name)]
    # Sort numbers by value, so that 9-a comes before 10-b.
    names.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    read = zip(names, read_each(_run_or_sweep, folder, names), strict=True)
    entries = {name: entry for name, entry in read if entry}
    return FolderStatus(folder, entries) if entries else None


def _run_or_sweep(folder: Folder) -> RunStatus | SweepStatus | None:
    return run_status(folder) or sweep_status(folder)


def print_status(location: LocationLike, as_json: bool) -> None:
    found = read_status(location)
    if found is None:
        _print_checkpoint(location, as_json)
        return
    if as_json:
        print(json.dumps(found.as_json(), indent=1))
        return
    if isinstance(found, RunStatus):
        _print_run(found)
    elif isinstance(found, SweepStatus):
        _print_sweep(found)
    else:
        _print_folder(found)
    print_warnings(problems_of(found))


def problems_of(found: RunStatus | SweepStatus | FolderStatus | Unreadable) -> list[str]:
    if isinstance(found, Unreadable):
        return [found.reason]
    if isinstance(found, RunStatus):
        return [f"Damaged checkpoint: {problem}." for problem in found.damage] + found.winner_damage
    if isinstance(found, SweepStatus):
        runs = (trial.run for trial in found.trials.values() if trial.run)
        return found.damage + [problem for run in runs for problem in problems_of(run)]
    return [problem for entry in found.entries.values() for problem in problems_of(entry)]


def print_warnings(texts: list[str]) -> None:
    for text in texts:
        print(f"Warning: {printable(text)}", file=sys.stderr)


def _print_fields(fields: Mapping[str, str | None]) -> None:
    """A table would wrap a long path, which could then not be copied."""
    width = max(map(len, fields))
    for name, text in fields.items():
        if text:
            print(f"{name:{width}}  {printable(text)}", flush=True)


def _owner_fields(owner: OwnerProcess | None) -> dict[str, str | None]:
    return (
        {"Host": owner.host, "Process": str(owner.pid), "Ray job": owner.ray_job} if owner else {}
    )


def _print_checkpoint(location: LocationLike, as_json: bool) -> None:
    from unbroken.interop.candidates import NoCheckpointError  # these import torch
    from unbroken.interop.opening import describe_source
    from unbroken.launch.display import Display

    try:
        found = describe_source(location, Display())
    except NoCheckpointError as error:
        place, cause = error.args
        raise InputError(f"There is no run, sweep or checkpoint at {place}: {cause}.") from None
    if as_json:
        print(json.dumps({"kind": "checkpoint", **finite_or_none(found)}, indent=1))
        return
    stored = {
        "Epoch": found["epoch"],
        "Examples seen": found["examples"],
        "Best score": found["best_score"],
    }
    fields = {
        "Checkpoint": found["path"],
        "Layout": found["layout"],
        "Step": "not stored" if found["step"] is None else str(found["step"]),
        **{name: show_rounded(value) for name, value in stored.items() if value is not None},
        "Parts": ", ".join(found["parts"]),
        "Found under": ", ".join(f"{key} ({role})" for role, key in found["keys"].items()),
        "Not read": listed(found["not_read"], 20),
        "Weights": f"{found['elements']:,} in {found['tensors']:,} tensors",
    }
    _print_fields(fields)


def _print_run(run: RunStatus) -> None:
    steps, best = list(map(str, run.checkpoints)), run.best
    if len(steps) > _MAX_CHECKPOINTS:
        steps = [*steps[:2], "...", *steps[-3:-1], f"{steps[-1]} ({len(steps)} in all)"]
    timing, lost = run.timing, run.lost_in_words
    can_resume = run.state in ("stopped", "killed", "failed")
    fields = {
        "Run": str(run.folder),
        "Recipe": run.recipe,
        "Started from": run.origin,
        "State": f"{run.state} ({run.reason})" if run.reason else run.state,
        **_owner_fields(run.owner),
        "Stalled": str(run.stall or ""),
        "Step": f"{run.step} of {run.max_steps}" + (f" ({run.duration})" if run.duration else ""),
        "Best": f"{best.metric} {show_rounded(best.value)} at step {best.step}"
        if best
        else "none yet",
        "Sweep's choice": str(run.winner or ""),
        "Changes": shortened(
            "; ".join(f"after step {s}, {text}" for s, text in run.changes.items()), 600
        ),
        "Checkpoints": ", ".join(steps) or "none",
        "Restarts": f"{run.restarts} ({lost})" if lost else str(run.restarts),
        "Speed": timing.speed_in_words if timing else None,
        "Time": timing.shares_in_words if timing else None,
        "Advice": run.advice,
        "Peak memory": timing.memory_in_words if timing else None,
        "Exact": run.verdict,
        "Faults mended": "; ".join(map(str, run.audits.faults)),
        "Resume with": f"unbroken resume {shlex.quote(str(run.folder))}" if can_resume else None,
    }
    _print_fields(fields)
    if run.stall:
        print(f"\n{printable_lines(run.stall.stack)}")


def _print_sweep(sweep: SweepStatus) -> None:
    best = sweep.best
    winner = best and f"{sweep.metric} {show_rounded(best.score)} in trial {best.trial.number}"
    fields = {
        "Sweep": str(sweep.folder),
        "Recipe": sweep.recipe,
        "State": sweep.state,
        **_owner_fields(sweep.owner),
        "Trials": sweep.tally,
        "Best": winner or "none yet",
        "Its setting": _mean_of_seeds(sweep),
    }
    _print_fields(fields)
    if sweep.trials:
        print()
        columns = ["trial", "state", "step", sweep.metric, *sweep.axes, *_COUNTS]
        print_table(columns, (_trial_row(trial, sweep) for trial in sweep.trials.values()))


def _mean_of_seeds(sweep: SweepStatus) -> str | None:
    leader = sweep.ranking.candidates[0] if sweep.best else None
    if leader is None or leader.spread is None:
        return None
    summary = f"mean {show_rounded(leader.score)}, std {leader.spread:.2g}, {leader.count} seeds."
    return f"{summary} {sweep.ranking.doubt() or ''}".rstrip()


def _trial_row(trial: TrialStatus, sweep: SweepStatus) -> list[str]:
    best, run = trial.best, trial.run
    return [
        *(str(best.trial.number), trial.state, str(trial.step)),
        "" if best.score is None else show_rounded(best.score),
        *(show_rounded(trial.values[key]) if key in trial.values else "" for key in sweep.axes),
        *(_counts(run) if isinstance(run, RunStatus) else ()),
    ]


def _counts(run: RunStatus) -> list[str]:
    exact = {True: "yes", False: "no", None: ""}[run.audits.exact]
    return [str(len(run.checkpoints)), str(run.restarts), exact]


def _print_folder(folder: FolderStatus) -> None:
    columns = ["name", "recipe", "state", "step", "best", *_COUNTS]
    print_table(columns, ([name, *_entry_row(entry)] for name, entry in folder.entries.items()))


def _entry_row(entry: RunStatus | SweepStatus | Unreadable) -> list[str]:
    if isinstance(entry, Unreadable):
        return ["", "unreadable"]
    if isinstance(entry, SweepStatus):
        ended = sum(trial.best.trial.status != "unfinished" for trial in entry.trials.values())
        best = f"{entry.metric} {show_rounded(entry.best.score)}" if entry.best else ""
        return [entry.recipe, entry.state, f"{ended}/{entry.planned} trials", best]
    best = f"{entry.best.metric} {show_rounded(entry.best.value)}" if entry.best else ""
    return [
        entry.recipe,
        entry.shown_state,
        f"{entry.step}/{entry.max_steps}",
        best,
        *_counts(entry),
    ]
