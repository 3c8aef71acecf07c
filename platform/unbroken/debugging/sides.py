"""One of the two things that `diff` compares: a run, or a checkpoint's folder."""

import contextlib
from dataclasses import dataclass
from typing import Any, Self

from unbroken.checkpointing.manifest import Manifest
from unbroken.checkpointing.shelf import Shelf
from unbroken.debugging.log_diff import RunLog
from unbroken.debugging.shelves import LoneCheckpoint, is_checkpoint, is_run
from unbroken.errors import InputError
from unbroken.launching.launch import shown
from unbroken.rundir.attempts import last_attempt
from unbroken.rundir.directory import RunRecord
from unbroken.rundir.reading import logged_step, reached_step, readable
from unbroken.storage import Location, open_folder
from unbroken.storage.folder import Folder
from unbroken.wording import listed


@dataclass(frozen=True)
class Side:
    folder: Folder
    shelf: Shelf
    steps: list[int]  # of the checkpoints that may be compared
    reached: int
    record: RunRecord | None
    attempt: dict[str, Any]  # the last

    @classmethod
    def open(cls, location: Location, step: int | None) -> Self:
        """As it stands, or as if it had stopped at `step`."""
        folder, record = open_folder(location), None
        with readable(folder):
            if not is_run(folder) and not is_checkpoint(folder):
                raise InputError(f"{folder} is neither a run nor a checkpoint's folder.")
            shelf = Shelf(folder) if is_run(folder) else LoneCheckpoint(folder)
            with contextlib.suppress(InputError):  # the bits can be compared without the record
                record = RunRecord.read(folder)
            attempt, steps = last_attempt(folder), shelf.steps()
            if step is None:
                reached = reached_step(folder, attempt, steps)
                return cls(folder, shelf, steps, reached, record, attempt)
        if step not in steps:
            others = listed(steps[::-1], 10) or "none"
            raise InputError(f"{folder} has no checkpoint of step {step}. It has {others}.")
        return cls(folder, shelf, [step], step, record, {})

    def __str__(self) -> str:
        ending = f", diverged: {self.attempt.get('reason')}" * self.has_diverged
        return f"{shown(self.folder)}, step {self.reached}{ending}"

    @property
    def is_run(self) -> bool:
        return not isinstance(self.shelf, LoneCheckpoint)

    @property
    def has_diverged(self) -> bool:
        return self.attempt.get("status") == "diverged"

    def facts(self, manifest: Manifest | None) -> dict[str, Any]:
        """Settings, data and environment. A snapshot has none, nor has a user's own loop."""
        if manifest:
            return manifest.details
        return self.attempt | ({"settings": self.record.settings} if self.record else {})

    def log(self, manifest: Manifest | None) -> RunLog:
        # The log is written in order, and before the checkpoint of a step that it covers.
        complete = [logged_step(self.folder) - 1]
        if manifest and "observed" in manifest.details:
            complete.append(manifest.step - (not manifest.details["observed"]))
        if self.attempt.get("status") in ("finished", "diverged"):
            complete.append(self.reached)
        lineage = (self.record and self.record.lineage) or {}
        first_step, settings = lineage.get("first_step"), self.facts(manifest).get("settings", {})
        return RunLog(self.folder, max(complete), first_step or -1, settings)
