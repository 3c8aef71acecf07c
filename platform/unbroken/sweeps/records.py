"""What a sweep stores, and how the stored trials rank. Reading needs neither Ray nor the recipe.

sweep.json says which sweep a folder holds. Each trial has one small file, replaced atomically,
from which a restarted sweep rebuilds ASHA's rungs and Optuna's history. Tune's own snapshots are
pickles, and neither atomic nor current, so they go to a temporary folder and are never read.
"""

import contextlib
import json
import re
import shlex
import threading
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from unbroken.checkpointing.commit import Guard
from unbroken.errors import InputError
from unbroken.events import EventSink, Warned
from unbroken.metrics import Metric
from unbroken.run.claims import OWNER
from unbroken.run.layout import set_aside
from unbroken.run.sealed import DamagedRecordError, seal, unseal
from unbroken.settings.schedules import EMA_SETTINGS
from unbroken.settings.schema import Settings
from unbroken.storage.folder import Folder
from unbroken.weight_sets import RAW, named_emas

SWEEP_RECORD = "sweep.json"
RESULTS = "results.parquet"
TRIALS = "trials"
LEDGER_MEND = "The sweep's command writes it again, and that trial goes on from its checkpoint."
_TRIAL_RECORDS = "ledger"
_FORMAT_VERSION = 1
_TRIAL_KEYS = {"number", "values", "status", "step", "metrics", "rungs", "error"}  # of format 1
_IDENTITY_KEYS = ("recipe", "metric", "mode", *(f"settings.{key}" for key in EMA_SETTINGS))

Status = Literal["unfinished", "finished", "pruned", "diverged", "failed"]
_STATUS_ORDER = {"finished": 0, "pruned": 1, "unfinished": 2, "diverged": 3, "failed": 4}

# A training gives one result for each swept EMA. This maps the name of an EMA's weights to the
# setting that defines it, as in {"ema2": {"ema_rate": 0.99}}.
EmaVariants = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class SweepRecord:
    identity: dict[str, Any]  # see `_identity` in sweep.py
    code: str | None  # a digest of the recipe's file
    trainings: int  # how many the last command planned
    release: str | None = None  # the version of unbroken that planned them

    @classmethod
    def read(cls, folder: Folder) -> Self | None:
        data, path = folder.read_if_present(SWEEP_RECORD), folder.show(SWEEP_RECORD)
        with contextlib.suppress(ValueError, TypeError, KeyError):
            content = unseal(data or b"", path, _FORMAT_VERSION)
            identity, trainings = dict(content["identity"]), content.get("trainings", 0)
            spaces = (f"space.{key}" for key in identity["axes"])
            if {*_IDENTITY_KEYS, *spaces} <= identity.keys():
                return cls(identity, content.get("code"), trainings, content.get("release"))
        if holds_a_sweep(folder):
            raise DamagedRecordError(
                f"{path} is {'missing' if data is None else 'damaged'}. With the sweep's space and "
                "settings, this writes it again and resumes: "
                f"unbroken sweep SPACE --run-dir {shlex.quote(str(folder))}"
            )
        if data is not None:
            raise InputError(f"{path} is not the record of a sweep.")
        return None

    def write(self, folder: Folder) -> None:
        folder.write(SWEEP_RECORD, seal({"format_version": _FORMAT_VERSION, **asdict(self)}))

    def ema_variants(self) -> EmaVariants:
        emas = Settings(**{key: self.identity[f"settings.{key}"] for key in EMA_SETTINGS})
        swept = (key for key in self.identity["axes"] if key in EMA_SETTINGS)
        return ema_variants(emas, next(swept, None))


class Trial(BaseModel):
    model_config = ConfigDict(frozen=True)

    number: int
    values: dict[str, Any]
    status: Status = "unfinished"
    step: int = 0
    metrics: dict[str, float | None] = {}  # at `step`; None where one is not finite
    rungs: dict[int, float | None] = {}  # the score that ASHA saw at each rung
    error: str | None = None

    @property
    def is_settled(self) -> bool:
        """Whether it has ended for good. A failed trial is retried whenever the sweep starts."""
        return self.status not in ("unfinished", "failed")


def trial_path(number: int) -> str:
    return f"{TRIALS}/{number:04d}"


def ledger_path(number: int) -> str:
    return f"{_TRIAL_RECORDS}/{number:04d}.json"


def holds_a_sweep(folder: Folder) -> bool:
    """Whole or damaged. Other tools write a sweep.json too, so that name alone is not enough."""
    names = folder.list()
    if SWEEP_RECORD in names and names.keys() & {OWNER, _TRIAL_RECORDS}:
        return True
    return {TRIALS, _TRIAL_RECORDS} <= names.keys() and bool(_ledger_numbers(folder))


def _ledger_numbers(folder: Folder) -> list[int]:
    matches = (re.fullmatch(r"(\d{4,})\.json", name) for name in folder.list(_TRIAL_RECORDS))
    return sorted(int(match[1]) for match in matches if match)


def read_trials(folder: Folder, report: EventSink) -> dict[int, Trial]:
    trials = {}
    for number in _ledger_numbers(folder):
        path = ledger_path(number)
        with contextlib.suppress(ValueError):  # pydantic's errors too
            content = unseal(folder.read(path), folder.show(path))
            if content.keys() >= _TRIAL_KEYS and content["number"] == number:
                trials[number] = Trial.model_validate(content)
        if number not in trials:
            report(Warned(f"{folder.show(path)} is damaged. {LEDGER_MEND}"))
    return trials


class TrialStore:
    """The trials' records, written by Tune's thread and read by the display's."""

    def __init__(self, folder: Folder, guard: Guard, report: EventSink) -> None:
        self._folder = folder
        self._guard = guard
        self._lock = threading.Lock()
        self._trials = read_trials(folder, report)
        with guard():
            folder.clear_unfinished(_TRIAL_RECORDS)
            for path in map(ledger_path, {*_ledger_numbers(folder)} - self._trials.keys()):
                set_aside(folder, path, [folder.read(path)])
                folder.delete(path)

    def trials(self) -> dict[int, Trial]:
        with self._lock:
            return dict(self._trials)

    def __getitem__(self, number: int) -> Trial:
        return self._trials[number]

    def save(self, trial: Trial, **changes: Any) -> Trial:
        trial = trial.model_copy(update=changes)
        with self._guard():
            self._folder.write(ledger_path(trial.number), seal(json.loads(trial.model_dump_json())))
        with self._lock:
            self._trials[trial.number] = trial
        return trial


@dataclass(frozen=True)
class TrialResult:
    """One trial with one of its EMAs, which is one row of results.parquet."""

    trial: Trial
    weights: str
    values: dict[str, Any]  # every swept key, the EMA's included
    metrics: dict[str, float | None]
    score: float | None

    @property
    def has_final_score(self) -> bool:
        """Only such a result can be the best, as a pruned trial's score is from an earlier step."""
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


def ema_variants(settings: Settings, swept_key: str | None) -> EmaVariants:
    if swept_key is None:
        return {"ema": {}}
    named = named_emas(settings).items()
    return {name: {swept_key: ema.value} for name, ema in named if ema.setting == swept_key}


def rank(
    trials: Iterable[Trial], variants: EmaVariants, metric: str, mode: str
) -> list[TrialResult]:
    """One result for each trial and EMA, best first."""
    results = []
    for trial in trials:
        for weights, ema in variants.items():
            metrics = {metric: None} | metrics_of(trial.metrics, weights)
            score = metrics[metric]
            results.append(TrialResult(trial, weights, trial.values | ema, metrics, score))
    sign = 1 if mode == "min" else -1

    def order(result: TrialResult) -> tuple[float, ...]:
        trial, score = result.trial, result.score
        furthest_first = 0 if result.has_final_score or score is None else -trial.step
        return score is None, _STATUS_ORDER[trial.status], furthest_first, sign * (score or 0)

    return sorted(results, key=order)


def best_result(ranked: list[TrialResult]) -> TrialResult | None:
    return ranked[0] if ranked and ranked[0].has_final_score else None


def metrics_of(metrics: Mapping[str, float | None], weights: str) -> dict[str, float | None]:
    """What a run would have logged if the EMA called `weights` had been its only one."""
    own = {}
    for name, value in metrics.items():
        metric = Metric.parse(name)
        if metric.weights == RAW:
            own[name] = value
        elif metric.weights == weights:
            own[str(Metric(metric.quantity, "ema"))] = value
    return own
