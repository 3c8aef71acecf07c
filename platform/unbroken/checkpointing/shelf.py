"""Reading a `checkpoints/` folder. Nothing here changes it, so it is safe beside a live run."""

import contextlib
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar

from unbroken.checkpointing import manifest as manifests
from unbroken.checkpointing.manifest import Manifest
from unbroken.checkpointing.parts import SUFFIX, read_committed, read_part, read_verified
from unbroken.checkpointing.retention import ranked
from unbroken.errors import DamageError, InputError
from unbroken.events import Report, Warned
from unbroken.storage.folder import UNFINISHED, Folder

T = TypeVar("T")

FOLDER = "checkpoints"
_NAME = re.compile(r"step-(\d{8}|[1-9]\d{8,})")


def path_of(step: int, shelf: str = FOLDER) -> str:
    return f"{shelf}/step-{step:08d}"


@dataclass(frozen=True)
class Checkpoint:
    manifest: Manifest
    parts: dict[str, Any]  # by file name, without the suffix


def read_manifest(folder: Folder, path: str) -> Manifest:
    """That of the checkpoint in the sub-folder `path`, on a shelf or not."""
    name = f"{path}/{manifests.NAME}"
    return Manifest.decode(read_committed(folder, name), folder.show(name))


def load_parts(
    folder: Folder, path: str, manifest: Manifest, only: Collection[str] | None
) -> Checkpoint:
    parts, problems = {}, []
    for file, record in manifest.files.items():
        name = file.removesuffix(SUFFIX)
        if only is None or name in only:
            try:
                parts[name] = read_part(folder, f"{path}/{file}", record)
            except DamageError as error:
                problems.append(str(error))
    if problems:
        raise DamageError("; ".join(problems))
    return Checkpoint(manifest, parts)


class Shelf:
    def __init__(self, run_folder: Folder, name: str = FOLDER) -> None:
        self.folder = run_folder
        self.name = name

    def path(self, step: int) -> str:
        return path_of(step, self.name)

    def folders(self) -> list[int]:
        """The steps that have a folder, committed or not, oldest first."""
        listed = self.folder.list(self.name).items()
        matches = (_NAME.fullmatch(name) for name, entry in listed if entry.is_folder)
        return sorted(int(match[1]) for match in matches if match)

    def is_unfinished(self, step: int) -> bool:
        """Whether a killed save or deletion left this. Without its marker, it would be damage."""
        names = self.folder.list(self.path(step))
        if not names:
            return not self.folder.moves_atomically  # object stores can keep a folder's name alone
        return UNFINISHED in names and manifests.NAME not in names

    def steps(self) -> list[int]:
        """The steps that were committed, oldest first. Some may have been damaged since."""
        return [step for step in self.folders() if not self.is_unfinished(step)]

    def was_pruned(self, step: int) -> bool:
        """Ask after a failed read. Pruning unlists a checkpoint before it deletes any file."""
        return step not in self.folders() or self.is_unfinished(step)

    def unless_pruned(self, read: Callable[[int], T], step: int) -> T | None:
        """`read(step)` beside a live run, so that a DamageError means damage."""
        with contextlib.suppress(DamageError):  # on an object store, it can straddle a new manifest
            return read(step)
        try:
            return read(step)
        except DamageError:
            if self.was_pruned(step):
                return None
            raise

    def manifest(self, step: int) -> Manifest:
        manifest = read_manifest(self.folder, self.path(step))
        if manifest.step != step:
            shown = self.folder.show(f"{self.path(step)}/{manifests.NAME}")
            raise DamageError(f"{shown} belongs to step {manifest.step}")
        return manifest

    def load(self, step: int, only: Collection[str] | None = None) -> Checkpoint:
        """Verify and load all parts, or `only` those named. A DamageError names each bad file."""
        return load_parts(self.folder, self.path(step), self.manifest(step), only)

    def verify(self, step: int) -> None:
        for file, record in self.manifest(step).files.items():
            read_verified(self.folder, f"{self.path(step)}/{file}", record)

    def is_whole(self, step: int) -> bool:
        try:
            self.verify(step)
        except DamageError:
            return False
        return True

    def load_newest(self, report: Report, only: Collection[str] | None = None) -> Checkpoint | None:
        """The newest checkpoint that is whole, or None if none was ever committed."""
        problems = []
        for step in reversed(self.folders()):
            try:
                checkpoint = self.load(step, only)
            except DamageError as error:
                if not self.is_unfinished(step):
                    problems.append(str(error))
                continue
            for problem in problems:
                report(Warned(f"Damaged checkpoint: {problem}. Using step {step} instead."))
            return checkpoint
        if problems:
            heading = f"Every checkpoint in {self.folder} is damaged. Nothing was deleted."
            raise DamageError("\n  ".join([heading, *problems]))
        return None

    def best_step(self) -> int | None:
        """Of the checkpoints that were validated and whose manifest is sound."""
        scores = {}
        for step in self.steps():
            with contextlib.suppress(DamageError):
                scores[step] = self.manifest(step).score
        return next(iter(ranked(scores)), None)

    def choose(
        self, which: str | int, report: Report, only: Collection[str] | None = None
    ) -> Checkpoint:
        """The checkpoint that a user calls `last`, `best`, or by its step."""
        if which not in ("last", "best"):
            steps = self.steps()
            if not (str(which).isdecimal() and int(which) in steps):
                choices = ", ".join(["last", "best", *map(str, steps)])
                raise InputError(f"There is no checkpoint {which!r}. Choose from {choices}.")
            return self.load(int(which), only)
        if which == "best" and (best := self.best_step()) is not None:
            return self.load(best, only)
        if not (checkpoint := self.load_newest(report, only)):
            raise InputError(f"{self.folder} has no checkpoint yet.")
        if which == "best":
            report(Warned(f"{self.folder} has no validated checkpoint, so its last is used."))
        return checkpoint
