"""Where a sweep stands, from its record and its ledger. results.parquet comes only at the end."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from unbroken.events import Event, Warned
from unbroken.reports.run_status import RunStatus, State, run_status
from unbroken.reports.unreadable import Unreadable, read_each
from unbroken.rundir.ownership import is_owned
from unbroken.storage.folder import Folder
from unbroken.sweeps.ledger import read_trials, trial_path
from unbroken.sweeps.ranking import Entry, rank
from unbroken.sweeps.record import RESULTS, SweepRecord


@dataclass(frozen=True)
class TrialStatus:
    best: Entry  # of its EMAs
    run: RunStatus | Unreadable | None  # None until it has begun to train

    @property
    def state(self) -> str:
        """The ledger's verdict, or until there is one, what the trial's run is doing."""
        if self.best.trial.status != "unfinished":
            return self.best.trial.status
        if isinstance(self.run, RunStatus) and self.run.state != "finished":
            return self.run.state
        return "waiting"

    @property
    def step(self) -> int:
        """A settled trial's is that of its score, even if its run was resumed by hand since."""
        trial = self.best.trial
        return (
            self.run.step
            if isinstance(self.run, RunStatus) and not trial.is_settled
            else trial.step
        )

    @property
    def values(self) -> dict[str, Any]:
        """Without a score no EMA is the best, so its key is left out."""
        return self.best.trial.values if self.best.score is None else self.best.values

    def as_json(self) -> dict[str, Any]:
        return {
            "trial": self.best.trial.number,
            "state": self.state,
            "reason": self.best.trial.error,
            "step": self.step,
            "score": self.best.score,
            "weights": None if self.best.score is None else self.best.weights,
            "values": self.values,
            "run": self.run and self.run.as_json(),
        }


@dataclass(frozen=True)
class SweepStatus:
    folder: Folder
    recipe: str
    metric: str
    mode: str
    axes: dict[str, str]  # each key, and the values that it takes
    state: State
    planned: int
    entries: list[Entry]
    trials: dict[int, TrialStatus]  # those that have started, best first
    damage: list[str]

    @property
    def best(self) -> Entry | None:
        return self.entries[0] if self.entries and self.entries[0].counts else None

    @property
    def tally(self) -> str:
        counts = Counter(trial.state for trial in self.trials.values())
        counts["to come"] = self.planned - len(self.trials)
        return ", ".join(f"{count} {state}" for state, count in counts.items() if count) or "none"

    def as_json(self) -> dict[str, Any]:
        return {
            "kind": "sweep",
            "path": str(self.folder),
            "state": self.state,
            "recipe": self.recipe,
            "score_metric": self.metric,
            "best_score": self.best and self.best.score,
            "best_trial": self.best and self.best.trial.number,
            "planned_trials": self.planned,
            "trials": [trial.as_json() for trial in self.trials.values()],
            "damage": self.damage,
        }


def sweep_status(folder: Folder) -> SweepStatus | None:
    """None if the folder is no sweep."""
    if not (record := SweepRecord.read(folder)):
        return None
    identity = record.identity
    warnings: list[Event] = []
    was_live = is_owned(folder)
    ledger = read_trials(folder, warnings.append)
    entries = rank(ledger.values(), record.variants(), identity["metric"], identity["mode"])
    runs = dict(zip(ledger, read_each(run_status, folder, map(trial_path, ledger)), strict=True))
    trials: dict[int, TrialStatus] = {}
    for entry in entries:
        trials.setdefault(entry.trial.number, TrialStatus(entry, runs[entry.trial.number]))

    statuses = {trial.status for trial in ledger.values()}
    planned = max(record.trainings, len(ledger))
    state: State
    if was_live:
        state = "running"
    elif folder.stamp(RESULTS) is None:  # each command deletes it first, and writes it last
        state = "running" if is_owned(folder) else "killed"
    elif "unfinished" in statuses or len(ledger) < planned:
        state = "stopped"
    elif "finished" in statuses:
        state = "finished"
    else:
        state = "failed" if "failed" in statuses else "diverged"

    return SweepStatus(
        folder=folder,
        recipe=next(
            (r.recipe for r in runs.values() if isinstance(r, RunStatus)), identity["recipe"]
        ),
        metric=identity["metric"],
        mode=identity["mode"],
        axes={key: identity[f"space.{key}"] for key in identity["axes"]},
        state=state,
        planned=planned,
        entries=entries,
        trials=trials,
        damage=[warning.text for warning in warnings if isinstance(warning, Warned)],
    )
