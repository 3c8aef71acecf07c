"""A sweep's results in order: one entry for each trial and EMA, best first."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from unbroken.schedules import ema_name, ema_profiles
from unbroken.settings.schema import Settings
from unbroken.storage.folder import Folder
from unbroken.sweeps.ledger import Trial, trial_path
from unbroken.sweeps.scoring import metrics_of

# The results of one training: the name of each one's weights, and its EMA setting.
Variants = dict[str, dict[str, Any]]

_RANK = {"finished": 0, "pruned": 1, "unfinished": 2, "diverged": 3, "failed": 4}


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


def ema_variants(settings: Settings, swept_key: str | None) -> Variants:
    if swept_key is None:
        return {"ema": {}}
    named = ((ema_name(index), profile) for index, profile in enumerate(ema_profiles(settings)))
    return {name: {swept_key: ema.value} for name, ema in named if ema.setting == swept_key}


def rank(trials: Iterable[Trial], variants: Variants, metric: str, mode: str) -> list[Entry]:
    entries = []
    for trial in trials:
        for weights, ema in variants.items():
            metrics = {metric: None} | metrics_of(trial.metrics, weights)
            entries.append(Entry(trial, weights, trial.values | ema, metrics, metrics[metric]))
    sign = 1 if mode == "min" else -1

    def place(entry: Entry) -> tuple[float, ...]:
        reached = 0 if entry.counts or entry.score is None else -entry.trial.step
        return entry.score is None, _RANK[entry.trial.status], reached, sign * (entry.score or 0)

    return sorted(entries, key=place)
