"""Reading the status of a sweep from its ledger and the status of its trials' runs."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from unbroken.monitoring.events import Event, Warned
from unbroken.reports.status_reader import (
    RunState,
    RunStatus,
    Unreadable,
    owner_as_json,
    read_each,
    run_status,
)
from unbroken.run.heartbeat import OwnerProcess
from unbroken.run.ownership import is_owned, read_owner
from unbroken.storage.folder import Folder
from unbroken.sweeps.ranking import Ranking, TrialResult, latest_values, rank
from unbroken.sweeps.records import (
    RESULTS,
    SweepRecord,
    read_trials,
    trial_path,
)


@dataclass(frozen=True)
class TrialStatus:
    best: TrialResult  # the result of the trial's best variant
    run: RunStatus | Unreadable | None  # None until it has begun to train
    evolves: bool = False  # under PBT

    @property
    def state(self) -> str:
        """How the trial ended, or until it has ended, the state of its run."""
        if self.best.trial.status != "unfinished":
            return self.best.trial.status
        if (
            isinstance(self.run, RunStatus)
            and self.run.state != "finished"
            and not self.best.trial.waits_at
        ):
            return self.run.state
        return "waiting"

    @property
    def step(self) -> int:
        """A settled trial shows the step of its score, even if its run was resumed later."""
        if isinstance(self.run, RunStatus) and not self.best.trial.is_settled:
            return self.run.step
        return self.best.trial.step

    @property
    def is_inexact(self) -> bool:
        return isinstance(self.run, RunStatus) and self.run.audits.exact is False

    @property
    def values(self) -> dict[str, Any]:
        """Without a score no EMA is the best, so the swept EMA setting is left out."""
        values = self.best.trial.values if self.best.score is None else self.best.values
        return latest_values(values) if self.evolves else values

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
    search: str
    axes: dict[str, str]  # each key, and the values that it takes
    state: RunState
    planned: int
    ranking: Ranking
    trials: dict[int, TrialStatus]  # only started trials, best first
    damage: list[str]
    owner: OwnerProcess | None  # while it is live

    @property
    def best(self) -> TrialResult | None:
        return self.ranking.best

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
            **owner_as_json(self.owner),
            "recipe": self.recipe,
            "score_metric": self.metric,
            "best_score": self.best and self.best.score,
            "best_trial": self.best and self.best.trial.number,
            "planned_trials": self.planned,
            "trials": [trial.as_json() for trial in self.trials.values()],
            "damage": self.damage,
        }


def sweep_status(folder: Folder) -> SweepStatus | None:
    """Returns None if the folder is not a sweep."""
    if not (record := SweepRecord.read(folder)):
        return None
    identity = record.identity
    warnings: list[Event] = []
    was_live = is_owned(folder)
    stored = read_trials(folder, warnings.append)
    metric, mode, search = identity["metric"], identity["mode"], identity["search"]
    ranking = rank(stored.values(), variants := record.variants(), metric, mode, search)
    runs = dict(zip(stored, read_each(run_status, folder, map(trial_path, stored)), strict=True))
    trials: dict[int, TrialStatus] = {}
    for result in ranking.results:
        number = result.trial.number
        trials.setdefault(number, TrialStatus(result, runs[number], evolves=search == "pbt"))

    statuses = {trial.status for trial in stored.values()}
    lacks_scores = any(t.status == "finished" and t.lacks(variants) for t in stored.values())
    planned = max(record.trainings, len(stored))
    state: RunState
    if was_live:
        state = "running"
    elif folder.stamp(RESULTS) is None:  # a sweep deletes this first and writes it last
        state = "running" if is_owned(folder) else "killed"
    elif "unfinished" in statuses or len(stored) < planned or lacks_scores:
        state = "stopped"
    elif "finished" in statuses:
        state = "finished"
    else:
        state = "failed" if "failed" in statuses else "diverged"

    recipes = (run.recipe for run in runs.values() if isinstance(run, RunStatus))
    return SweepStatus(
        folder=folder,
        recipe=next(recipes, identity["recipe"]),
        metric=metric,
        mode=mode,
        search=search,
        axes={key: identity[f"space.{key}"] for key in identity["axes"]},
        state=state,
        planned=planned,
        ranking=ranking,
        trials=trials,
        damage=[warning.text for warning in warnings if isinstance(warning, Warned)],
        owner=read_owner(folder) if state == "running" else None,
    )
