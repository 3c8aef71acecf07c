"""Reading the status of a run from its small files, without loading any weights."""

import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any, Literal, NamedTuple, TypeVar, cast

from unbroken.errors import UnbrokenError
from unbroken.monitoring.timing import Timing
from unbroken.run.attempts import Attempt, Audits
from unbroken.run.heartbeat import OwnerProcess
from unbroken.run.ownership import read_owner
from unbroken.run.record import RunRecord
from unbroken.run.run import RunReader
from unbroken.run.sealed import DamagedRecordError
from unbroken.run.stall_notice import Stall, read_stall
from unbroken.run.stored_code import steps_with_new_code
from unbroken.run.winner import Winner, best_checkpoint, winner_of
from unbroken.settings.changes import Change
from unbroken.settings.config import PREFIX
from unbroken.storage.folder import Folder, read_errors_as_input

RunState = Literal["running", "stopped", "killed", "failed", "diverged", "finished"]
T = TypeVar("T")
_THREADS = 16  # they mostly wait for an object store or a heartbeat


@dataclass(frozen=True)
class Unreadable:
    folder: Folder
    reason: str

    def as_json(self) -> dict[str, Any]:
        path = str(self.folder)
        return {"kind": "unreadable", "path": path, "state": None, "reason": self.reason}


def try_reading(read: Callable[[Folder], T], folder: Folder) -> T | Unreadable:
    try:
        with read_errors_as_input(folder):
            return read(folder)
    except UnbrokenError as error:
        return Unreadable(folder, str(error))
    except (ValueError, TypeError, LookupError, AttributeError) as error:  # JSON of another shape
        return Unreadable(folder, f"A record in {folder} is damaged: {error!r}.")


def read_each(
    read: Callable[[Folder], T], parent: Folder, names: Iterable[str]
) -> list[T | Unreadable]:
    """Read folders in parallel, so that a slow or damaged one does not hold up the rest."""
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(lambda name: try_reading(read, parent.child(name)), names))


def owner_as_json(owner: OwnerProcess | None) -> dict[str, Any]:
    return {key: owner and getattr(owner, key) for key in ("host", "pid", "ray_job")}


class BestScore(NamedTuple):
    metric: str
    value: float | None  # as it was logged
    step: int


@dataclass(frozen=True)
class RunStatus:
    folder: Folder
    recipe: str
    settings: dict[str, Any]
    changes: dict[int, str]  # in words, by the steps that are done before each
    lineage: dict[str, Any] | None
    state: RunState
    reason: str | None
    step: int
    max_steps: int
    duration: str | None
    best: BestScore | None
    winner: Winner | None  # of a sweep's trial
    winner_damage: list[str]
    checkpoints: list[int]
    damage: list[str]
    attempts: list[Attempt]  # of groups of workers
    audits: Audits
    stall: Stall | None
    owner: OwnerProcess | None  # while it is live

    @property
    def verdict(self) -> str:
        """What the audits found, in words."""
        if self.audits.exact is None:
            return "not audited"
        return "yes, as audits found" if self.audits.exact else f"no: {self.audits.finding}"

    @property
    def restarts(self) -> int:
        return max(sum(not attempt.is_move for attempt in self.attempts) - 1, 0)

    @property
    def timing(self) -> Timing | None:
        """Of the attempts since the number of workers last changed, as that changes it all."""
        timed = [each for each in self.attempts if each.timing and each.timing.examples]
        alike = itertools.takewhile(lambda each: each.workers == timed[-1].workers, reversed(timed))
        return Timing.total([each.timing for each in alike if each.timing]) if timed else None

    @property
    def lost_s(self) -> float:
        return sum(attempt.lost_s for attempt in self.attempts) if self.restarts else 0.0

    @property
    def lost_in_words(self) -> str:
        return f"{timedelta(seconds=round(self.lost_s))} lost" if self.lost_s >= 0.5 else ""

    @property
    def advice(self) -> str | None:
        last = self.attempts[-1].timing if self.attempts else None
        return last.advice(self.settings["loader_workers"]) if last else None

    @property
    def shown_state(self) -> str:
        return "stalled" if self.stall else self.state

    @property
    def origin(self) -> str | None:
        """The lineage, in words."""
        if not self.lineage:
            return None
        source, layout, step = self.lineage.values()
        return f"{source} ({layout}{'' if step is None else f', step {step}'})"

    def as_json(self) -> dict[str, Any]:
        metric, score, step = self.best or (None, None, None)
        return {
            "kind": "run",
            "path": str(self.folder),
            "state": self.state,
            "reason": self.reason,
            **owner_as_json(self.owner),
            "recipe": self.recipe,
            "step": self.step,
            "max_steps": self.max_steps,
            "duration": self.duration,
            "score_metric": metric,
            "best_score": score,
            "best_step": step,
            "winner": self.winner and asdict(self.winner),
            "checkpoints": self.checkpoints,
            "restarts": self.restarts,
            "lost_s": self.lost_s,
            "timing": self.timing and self.timing.figures(),
            "exact": self.audits.exact,
            "inexact_because": self.audits.finding,
            "machine_faults": [fault.model_dump(mode="json") for fault in self.audits.faults],
            "stall": self.stall and self.stall.model_dump(),
            "lineage": self.lineage,
            "damage": self.damage + self.winner_damage,
        }


def run_status(folder: Folder) -> RunStatus | None:
    """Returns None if the folder is not a run."""
    run = RunReader(folder)
    if not (record := run.read_record()):
        return None
    lineage = record.lineage
    is_live, attempts = _liveness_and_attempts(run)
    attempts = _without_takeovers(attempts)
    damage: list[str] = []
    manifests = run.checkpoints.manifests(damage.append)
    last = attempts[-1] if attempts else Attempt()
    max_steps = record.settings["max_steps"]
    step, reason = run.reached_step(last, manifests), last.reason
    try:
        winner, winner_damage = winner_of(folder), []
    except DamagedRecordError as error:
        winner, winner_damage = None, [str(error)]
    best = best_checkpoint(winner, manifests.values())
    final = manifests[max_steps].details if max_steps in manifests else None

    state = cast(RunState, last.status or "killed")
    if is_live:
        state, reason = "running", ""
    elif state == "finished" and step < max_steps and not reason:  # max_steps was raised since
        state = "stopped"
    elif not last and final and final.observed:
        state = "finished"  # a copy without attempts/

    return RunStatus(
        folder=folder,
        recipe=record.recipe["target" if record.recipe["kind"] == "name" else "class_name"],
        settings=record.settings,
        changes=_changes_in_words(record, attempts),
        lineage=lineage and {key: lineage.get(key) for key in ("source", "layout", "step")},
        state=state,
        reason=reason or None,
        step=step,
        max_steps=max_steps,
        duration=_setting(record, "duration"),
        best=best and BestScore(*best),
        winner=winner,
        winner_damage=winner_damage,
        checkpoints=list(manifests),
        damage=damage,
        attempts=attempts,
        audits=last.audits,
        stall=read_stall(folder) if is_live else None,
        owner=read_owner(folder) if is_live else None,
    )


def _setting(record: RunRecord, name: str) -> Any:
    """One whose name an option of the recipe may have taken."""
    is_taken = record.options is None or name in record.options
    return record.settings.get(PREFIX + name if is_taken else name)


def _changes_in_words(record: RunRecord, attempts: list[Attempt]) -> dict[int, str]:
    values, words = dict(record.settings), {}
    for step, entry in (_setting(record, "changes") or {}).items():
        words[int(step)] = ", ".join(str(Change(k, values.get(k), new)) for k, new in entry.items())
        values |= entry
    for step in steps_with_new_code(attempts):
        words[step] = f"{words[step]}, new code" if step in words else "new code"
    return dict(sorted(words.items()))


def _liveness_and_attempts(run: RunReader) -> tuple[bool, list[Attempt]]:
    """Read until both agree, or a run that starts or ends between the reads would look killed."""
    while True:
        attempts, is_live = run.attempts(), run.is_live()
        if is_live or run.last_attempt() == (attempts[-1] if attempts else Attempt()):
            return is_live, attempts


def _without_takeovers(attempts: list[Attempt]) -> list[Attempt]:
    """A survivor that saved in rank 0's place only ended the attempt before."""
    groups: list[Attempt] = []
    for attempt in attempts:
        if not (attempt.is_takeover and groups):
            groups.append(attempt)
        elif not groups[-1].status:
            ending = attempt.model_dump(include={"ended", "status", "step", "reason", "checkpoint"})
            groups[-1] = groups[-1].model_copy(update=ending)
    return groups
