"""attempts/: one small file for each time that workers started on the run.

Starts, stops and changed settings are recorded here, so that the logs equal an unbroken run's.
"""

import contextlib
import json
import re
import secrets
import threading
import time
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel, ConfigDict

from unbroken.checkpointing.commit import Guard
from unbroken.checkpointing.manifest import Provenance
from unbroken.monitoring.timing import Timing
from unbroken.run.layout import ATTEMPTS
from unbroken.storage.folder import Folder
from unbroken.wording import printable

_TIMING_SECONDS = 10.0  # between two writes of it


class MachineFault(BaseModel):
    """A mismatch that went away when the steps ran again."""

    step: int
    tensor: str
    workers: dict[int, str]  # each rank that may have made it, with its node

    def __str__(self) -> str:
        who = " or ".join(f"worker {rank} on {node}" for rank, node in self.workers.items())
        return printable(f"{who} had {self.tensor} wrong at step {self.step}")


class Audits(BaseModel):
    """What a run's audits have found so far. Each attempt takes this over from the one before."""

    exact: bool | None = None
    finding: str | None = None  # why the run is not exact
    tensor: str | None = None  # the one that the finding is about
    faults: tuple[MachineFault, ...] = ()

    def not_exact(self, finding: str) -> "Audits":
        if self.finding:
            finding = self.finding if finding in self.finding else f"{self.finding}; {finding}"
        return self.model_copy(update={"exact": False, "finding": finding})

    def faulty_nodes(self) -> set[str]:
        """Those that were the only suspect in at least two faults."""
        blamed = (set(fault.workers.values()) for fault in self.faults)
        counts = Counter(nodes.pop() for nodes in blamed if len(nodes) == 1)
        return {node for node, count in counts.items() if count > 1}


class Attempt(BaseModel):
    """An attempt whose file is missing or damaged has no field set, and is false."""

    model_config = ConfigDict(frozen=True, extra="allow")

    token: str = ""  # unique. Release 0.1 wrote none.
    started: str = ""
    checkpoint: int | None = None  # the newest that the run is known to have had
    from_step: int | None = None
    workers: int | None = None
    changes: tuple[str, ...] = ()  # each as "key: old -> new"
    code: str | None = None  # the version that it ran, as run.json names one
    environment: dict[str, str] = {}
    train_size: int | None = None
    fingerprints: dict[str, str] = {}
    audits: Audits = Audits()
    is_rescuing: bool = False  # rank 0 has outlived another worker, and saves the last step
    is_takeover: bool = False  # no new workers started: a survivor saves in rank 0's place
    is_move: bool = False  # no workers started: the run was rolled back, or took another's steps
    is_roll_back: bool = False
    lost_s: float = 0.0  # what it cost to start again, with the steps that are done again
    timing: Timing | None = None  # from its first step on
    elapsed_s: float = 0.0  # the log's elapsed_s, at the moment `noted_at`
    noted_at: float = 0.0  # Unix time
    # The rest is unset while the attempt runs, and stays so if it is killed.
    ended: str | None = None
    status: str | None = None  # finished, stopped, diverged or failed
    step: int | None = None
    reason: str = ""
    is_refused: bool = False  # it failed with an InputError

    def __bool__(self) -> bool:
        return bool(self.model_fields_set)

    @property
    def changed_keys(self) -> set[str]:
        return {change.partition(":")[0] for change in self.changes}

    def cost_of_restart(self, launched_at: float, elapsed_s: float) -> float:
        """The seconds lost if the next attempt starts now, from a checkpoint of `elapsed_s`.

        A pause between two commands does not count, since that may be a weekend.
        """
        redone = self.elapsed_s - elapsed_s
        if launched_at < self.noted_at:
            return max(time.time() - self.noted_at + redone, 0)
        return max(time.time() - launched_at, 0) + max(redone, 0)

    @property
    def provenance(self) -> Provenance | None:
        if self.train_size is None:
            return None
        return Provenance(**self.model_dump(include=set(Provenance.model_fields)))


def attempt_numbers(folder: Folder) -> list[int]:
    matches = (re.fullmatch(r"(\d{4,})\.json", name) for name in folder.list(ATTEMPTS))
    return sorted(int(match[1]) for match in matches if match)


def read_attempt(folder: Folder, number: int) -> Attempt:
    try:
        return Attempt.model_validate(json.loads(folder.read(_path(number))))
    except (FileNotFoundError, IsADirectoryError, ValueError):
        return Attempt()


def read_attempts(folder: Folder, numbers: Sequence[int]) -> list[Attempt]:
    return list(folder.each(lambda number: read_attempt(folder, number), numbers))


class AttemptWriter:
    def __init__(self, folder: Folder, guard: Guard, attempt: Attempt) -> None:
        """Records that `attempt` has started."""
        self._folder = folder
        self._guard = guard
        self.number = max(attempt_numbers(folder), default=0) + 1
        self._attempt = attempt
        self._lock = threading.Lock()
        self._noted: dict[str, Any] = {}
        self._next_timing = 0.0
        self.update(token=secrets.token_hex(8), started=_now())

    def note(self, timing: Timing, elapsed_s: float) -> None:
        """It goes out with the next write, so that no step waits for the storage."""
        self._noted = {"timing": timing, "elapsed_s": elapsed_s, "noted_at": time.time()}

    def write_timing_if_due(self) -> None:
        is_new = self._noted.get("timing") is not self._attempt.timing
        if is_new and time.monotonic() >= self._next_timing:
            self.update()
            self._next_timing = time.monotonic() + _TIMING_SECONDS

    def end(self, **fields: Any) -> None:
        self.update(ended=_now(), **fields)

    def update(self, **fields: Any) -> None:
        with self._lock:
            self._attempt = self._attempt.model_copy(update=self._noted | fields)
            content = json.dumps(self._attempt.model_dump(exclude_unset=True), indent=1)
            with self._guard():
                self._folder.write(_path(self.number), content.encode())


def record_move(
    folder: Folder,
    step: int,
    has_checkpoint: bool,
    reason: str,
    like: Attempt,
    is_roll_back: bool = False,
) -> None:
    """The run is now at `step` without having trained. It has the audits and the data of `like`."""
    kept = {"audits", "environment", "train_size", "fingerprints"} & like.model_fields_set
    attempt = Attempt(
        from_step=step,
        is_move=True,
        is_roll_back=is_roll_back,
        **{key: getattr(like, key) for key in kept},
    )
    ending = {"checkpoint": step if has_checkpoint else None, "status": "stopped", "step": step}
    AttemptWriter(folder, contextlib.nullcontext, attempt.model_copy(update=ending)).end(
        reason=reason
    )


def _path(number: int) -> str:
    return f"{ATTEMPTS}/{number:04d}.json"


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
