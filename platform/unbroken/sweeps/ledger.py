"""What a sweep remembers: one small file for each trial, replaced atomically.

Tune's own snapshots are neither atomic nor current, and are pickles. They go to a temporary folder
and are never read. Trials, ASHA's rungs and Optuna's history all come back from here.
"""

import re
import threading
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from unbroken.checkpointing.store import Guard
from unbroken.events import Report, Warned
from unbroken.storage.folder import Folder

TRIALS = "trials"
_LEDGER = "ledger"

Status = Literal["unfinished", "finished", "pruned", "diverged", "failed"]


class Trial(BaseModel):
    model_config = ConfigDict(frozen=True)

    number: int
    values: dict[str, Any]
    status: Status = "unfinished"
    step: int = 0
    metrics: dict[str, float | None] = {}  # at `step`; None where one is not finite
    rungs: dict[int, float | None] = {}  # the score that ASHA saw at each
    error: str | None = None

    @property
    def is_settled(self) -> bool:
        """A failed trial gets another chance each time the sweep is started."""
        return self.status not in ("unfinished", "failed")


def trial_path(number: int) -> str:
    return f"{TRIALS}/{number:04d}"


def read_trials(folder: Folder, report: Report) -> dict[int, Trial]:
    trials = {}
    for name in sorted(folder.list(_LEDGER)):
        if re.fullmatch(r"\d{4,}\.json", name):
            try:
                trial = Trial.model_validate_json(folder.read(f"{_LEDGER}/{name}"))
                trials[trial.number] = trial
            except ValidationError:
                where = folder.show(f"{_LEDGER}/{name}")
                report(Warned(f"{where} is damaged. That trial goes on from its own checkpoint."))
    return trials


class Ledger:
    def __init__(self, folder: Folder, guard: Guard, report: Report) -> None:
        self._folder = folder
        self._guard = guard
        self._lock = threading.Lock()
        self._trials = read_trials(folder, report)
        with guard():
            folder.clear_unfinished(_LEDGER)

    def trials(self) -> dict[int, Trial]:
        with self._lock:
            return dict(self._trials)

    def __getitem__(self, number: int) -> Trial:
        return self._trials[number]

    def record(self, trial: Trial, **changes: Any) -> Trial:
        trial = trial.model_copy(update=changes)
        with self._guard():
            path = f"{_LEDGER}/{trial.number:04d}.json"
            self._folder.write(path, trial.model_dump_json(indent=1).encode())
        with self._lock:
            self._trials[trial.number] = trial
        return trial
