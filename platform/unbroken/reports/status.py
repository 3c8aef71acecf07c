"""`unbroken status`, as lines for people or as JSON."""

import json
import shlex
import sys
from collections.abc import Mapping

from unbroken.errors import InputError
from unbroken.reports.run_status import RunStatus
from unbroken.reports.survey import FolderStatus, survey
from unbroken.reports.sweep_status import SweepStatus, TrialStatus
from unbroken.reports.unreadable import Unreadable
from unbroken.rundir.rows import finite_or_none
from unbroken.storage import Location
from unbroken.sweeps.tables import print_table
from unbroken.sweeps.values import show
from unbroken.wording import printable

_MOST_CHECKPOINTS = 8


def print_status(location: Location, as_json: bool) -> None:
    found = survey(location)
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
    warn_of(problems(found))


def problems(found: RunStatus | SweepStatus | FolderStatus | Unreadable) -> list[str]:
    if isinstance(found, Unreadable):
        return [found.reason]
    if isinstance(found, RunStatus):
        return [f"Damaged checkpoint: {problem}." for problem in found.damage]
    if isinstance(found, SweepStatus):
        runs = (trial.run for trial in found.trials.values() if trial.run)
        return found.damage + [problem for run in runs for problem in problems(run)]
    return [problem for entry in found.entries.values() for problem in problems(entry)]


def warn_of(texts: list[str]) -> None:
    for text in texts:
        print(f"Warning: {printable(text)}", file=sys.stderr)


def _print_facts(facts: Mapping[str, str | None]) -> None:
    """Not as a table, which would fold a long path where nobody could copy it."""
    width = max(map(len, facts))
    for name, text in facts.items():
        if text:
            print(f"{name:{width}}  {printable(text)}", flush=True)


def _print_checkpoint(location: Location, as_json: bool) -> None:
    from unbroken.exchange.candidates import NoCheckpointError  # these import torch
    from unbroken.exchange.description import describe_source
    from unbroken.launching.display import Display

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
    facts = {
        "Checkpoint": found["path"],
        "Layout": found["layout"],
        "Step": "not stored" if found["step"] is None else str(found["step"]),
        **{name: show(value) for name, value in stored.items() if value is not None},
        "Parts": ", ".join(found["parts"]),
        "Weights": f"{found['elements']:,} in {found['tensors']:,} tensors",
    }
    _print_facts(facts)


def _print_run(run: RunStatus) -> None:
    steps, best = list(map(str, run.checkpoints)), run.best
    if len(steps) > _MOST_CHECKPOINTS:
        steps = [*steps[:2], "...", *steps[-3:-1], f"{steps[-1]} ({len(steps)} in all)"]
    can_go_on = run.state in ("stopped", "killed", "failed")
    facts = {
        "Run": str(run.folder),
        "Recipe": run.recipe,
        "Started from": run.origin,
        "State": f"{run.state} ({run.reason})" if run.reason else run.state,
        "Step": f"{run.step} of {run.max_steps}",
        "Best": f"{best.metric} {show(best.value)} at step {best.step}" if best else "none yet",
        "Checkpoints": ", ".join(steps) or "none",
        "Restarts": str(run.restarts),
        "Resume with": f"unbroken resume {shlex.quote(str(run.folder))}" if can_go_on else None,
    }
    _print_facts(facts)


def _print_sweep(sweep: SweepStatus) -> None:
    best = sweep.best
    winner = best and f"{sweep.metric} {show(best.score)} in trial {best.trial.number}"
    facts = {
        "Sweep": str(sweep.folder),
        "Recipe": sweep.recipe,
        "State": sweep.state,
        "Trials": sweep.tally,
        "Best": winner or "none yet",
    }
    _print_facts(facts)
    if sweep.trials:
        print()
        columns = ["trial", "state", "step", sweep.metric, *sweep.axes, "checkpoints", "restarts"]
        print_table(columns, (_trial_row(trial, sweep) for trial in sweep.trials.values()))


def _trial_row(trial: TrialStatus, sweep: SweepStatus) -> list[str]:
    best, run = trial.best, trial.run
    return [
        *(str(best.trial.number), trial.state, str(trial.step)),
        "" if best.score is None else show(best.score),
        *(show(trial.values[key]) if key in trial.values else "" for key in sweep.axes),
        *(_counts(run) if isinstance(run, RunStatus) else ()),
    ]


def _counts(run: RunStatus) -> list[str]:
    return [str(len(run.checkpoints)), str(run.restarts)]


def _print_folder(folder: FolderStatus) -> None:
    columns = ["name", "recipe", "state", "step", "best", "checkpoints", "restarts"]
    print_table(columns, ([name, *_entry_row(entry)] for name, entry in folder.entries.items()))


def _entry_row(entry: RunStatus | SweepStatus | Unreadable) -> list[str]:
    if isinstance(entry, Unreadable):
        return ["", "unreadable"]
    if isinstance(entry, SweepStatus):
        ended = sum(trial.best.trial.status != "unfinished" for trial in entry.trials.values())
        best = f"{entry.metric} {show(entry.best.score)}" if entry.best else ""
        return [entry.recipe, entry.state, f"{ended}/{entry.planned} trials", best]
    best = f"{entry.best.metric} {show(entry.best.value)}" if entry.best else ""
    return [entry.recipe, entry.state, f"{entry.step}/{entry.max_steps}", best, *_counts(entry)]
