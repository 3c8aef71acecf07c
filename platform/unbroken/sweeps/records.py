"""What a sweep stores. Reading needs neither Ray nor the recipe.

sweep.json says which sweep a folder holds. Each trial has one small file, replaced atomically,
from which a restarted sweep derives all its decisions. Tune's own snapshots are
pickles, and neither atomic nor current, so they go to a temporary folder and are never read.
"""

import contextlib
import json
import re
import shlex
import threading
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from unbroken.checkpointing.commit import Guard
from unbroken.errors import InputError
from unbroken.migrations.sweep_records import has_every_trial_key, upgrade_sweep_record
from unbroken.monitoring.events import EventSink, Warned
from unbroken.run.citation import LEDGER, LEDGER_MEND
from unbroken.run.claims import OWNER
from unbroken.run.layout import SWEEP_RECORD, TRIALS, set_aside
from unbroken.run.sealed import DamagedRecordError, seal, unseal
from unbroken.settings.schedules import EMA_SETTINGS
from unbroken.settings.schema import Settings
from unbroken.storage.folder import Folder
from unbroken.sweeps.variants import WIDTH, Metrics, Values, Variant, variants_of

RESULTS = "results.parquet"
_FORMAT_VERSION = 1
_IDENTITY_KEYS = ("recipe", "metric", "mode", "search")

Status = Literal["unfinished", "finished", "pruned", "diverged", "failed"]


@dataclass(frozen=True)
class SweepRecord:
    identity: dict[str, Any]  # see growth.py
    code: str | None  # a digest of the recipe's file
    trainings: int  # how many the last command planned
    release: str  # the version of unbroken that planned them
    first_rung: int | None
    lineage: dict[str, Any] | None  # the checkpoint that every trial starts from
    kept_defaults: dict[str, Any]  # those that the sweep began with, where a release changed them
    free: list[Values]  # each choice of the free values that share a training
    widths: list[float]  # those of an axis of power EMAs

    @classmethod
    def read(cls, folder: Folder) -> Self | None:
        data, path = folder.read_if_present(SWEEP_RECORD), folder.show(SWEEP_RECORD)
        with contextlib.suppress(ValueError, TypeError, KeyError):
            content = upgrade_sweep_record(unseal(data or b"", path, _FORMAT_VERSION))
            record = cls(**{field.name: content[field.name] for field in fields(cls)})
            spaces = (f"space.{key}" for key in record.identity["axes"])
            emas = (f"settings.{key}" for key in EMA_SETTINGS if key not in record.identity["axes"])
            if {*_IDENTITY_KEYS, *spaces, *emas} <= record.identity.keys():
                return record
        if holds_a_sweep(folder):
            raise DamagedRecordError(
                f"{path} is {'missing' if data is None else 'damaged'}. With the sweep's space and "
                "settings, this writes it again and resumes: "
                f"unbroken sweep SPACE --run-dir {shlex.quote(str(folder))}"
            )
        if data is not None:
            raise InputError(f"{path} is not the record of a sweep.")
        return None

    def encode(self) -> bytes:
        return seal({"format_version": _FORMAT_VERSION, **asdict(self)})

    def variants(self) -> list[Variant]:
        # An EMA axis that shares a training is also a setting of every trial.
        keys = [key for key in EMA_SETTINGS if f"settings.{key}" in self.identity]
        emas = Settings(**{key: self.identity[f"settings.{key}"] for key in keys})
        swept = (key for key in keys if key in self.identity["axes"])
        return variants_of(
            emas, next(swept, WIDTH if self.widths else None), self.free, self.widths
        )


class Trial(BaseModel):
    model_config = ConfigDict(frozen=True)

    number: int
    values: Values  # under PBT, a trial that took another's place has its `changes` too
    status: Status = "unfinished"
    step: int = 0
    metrics: Metrics = {}  # its validation at `step`
    scored: dict[str, Metrics] = {}  # at `step` too, by the name of a variant that is not logged
    rungs: dict[int, float | None] = {}  # its score at each rung
    waits_at: int | None = None  # the rung at which it awaits its verdict
    error: str | None = None

    @property
    def is_settled(self) -> bool:
        """Whether it has ended for good. A failed trial is retried whenever the sweep starts."""
        return self.status not in ("unfinished", "failed")

    def lacks(self, variants: Iterable[Variant]) -> list[Variant]:
        """Those that the sweep has gained since the trial ended. A pruned one rebuilds no EMA."""
        is_finished = self.status == "finished"
        if not (is_finished or self.status == "pruned"):
            return []
        lacking = (each for each in variants if not (each.is_logged or each.name in self.scored))
        return [each for each in lacking if is_finished or not each.is_rebuilt]

    def encode(self) -> bytes:
        return seal(json.loads(self.model_dump_json()))


def trial_path(number: int) -> str:
    return f"{TRIALS}/{number:04d}"


def ledger_path(number: int) -> str:
    return f"{LEDGER}/{number:04d}.json"


def holds_a_sweep(folder: Folder) -> bool:
    """Whole or damaged. Other tools write a sweep.json too, so that name alone is not enough."""
    names = folder.list()
    if SWEEP_RECORD in names and names.keys() & {OWNER, LEDGER}:
        return True
    return {TRIALS, LEDGER} <= names.keys() and bool(_ledger_numbers(folder))


def _ledger_numbers(folder: Folder) -> list[int]:
    matches = (re.fullmatch(r"(\d{4,})\.json", name) for name in folder.list(LEDGER))
    return sorted(int(match[1]) for match in matches if match)


def read_trials(folder: Folder, report: EventSink) -> dict[int, Trial]:
    trials, numbers = {}, _ledger_numbers(folder)
    paths = list(map(ledger_path, numbers))
    for number, path, data in zip(numbers, paths, folder.each(folder.read, paths), strict=True):
        with contextlib.suppress(ValueError):  # pydantic's errors too
            content = unseal(data, folder.show(path))
            if has_every_trial_key(content) and content["number"] == number:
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
            folder.clear_unfinished(LEDGER)
            for path in map(ledger_path, {*_ledger_numbers(folder)} - self._trials.keys()):
                set_aside(folder, path, [folder.read(path)])
                folder.delete(path)

    def trials(self) -> dict[int, Trial]:
        with self._lock:
            return dict(self._trials)

    def __contains__(self, number: int) -> bool:
        return number in self._trials

    def __getitem__(self, number: int) -> Trial:
        return self._trials[number]

    def save(self, trial: Trial, **changes: Any) -> Trial:
        trial = trial.model_copy(update=changes)
        with self._guard():
            self._folder.write(ledger_path(trial.number), trial.encode())
        with self._lock:
            self._trials[trial.number] = trial
        return trial
