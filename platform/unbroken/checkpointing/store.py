"""Changing a `checkpoints/` folder so that a kill at any moment leaves each one whole or absent.

On a disk, a checkpoint is built under a temporary name and renamed into place. An object store
cannot rename, so there it is built in place beside a marker, and its manifest is the commit.
"""

import contextlib
import itertools
import math
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from unbroken.checkpointing import manifest as manifests
from unbroken.checkpointing.manifest import Manifest
from unbroken.checkpointing.parts import SUFFIX, write_part
from unbroken.checkpointing.retention import FORMER_BEST, Retention
from unbroken.checkpointing.shelf import FOLDER, Checkpoint, Shelf
from unbroken.errors import SupersededError, UnbrokenError
from unbroken.events import Report, Warned
from unbroken.storage.folder import UNFINISHED, Folder

# Entered around each change that others can see. It raises if this is no longer the run's writer.
Guard = Callable[[], contextlib.AbstractContextManager[None]]


class Store:
    def __init__(
        self, run_folder: Folder, guard: Guard, name: str = FOLDER, lasting: int | None = None
    ) -> None:
        """The checkpoint of step `lasting` is never pruned."""
        self._lasting = lasting
        self._folder = run_folder
        self._guard = guard
        self._shelf = Shelf(run_folder, name)
        self._known: dict[int, Manifest] = {}

    def recover(self, report: Report) -> Checkpoint | None:
        """Load the newest whole checkpoint, set newer ones aside, and clear what kills left."""
        checkpoint = self._shelf.load_newest(report)
        newest = -1
        if checkpoint:
            newest = checkpoint.manifest.step
            self._known[newest] = checkpoint.manifest
        self.clear_litter()
        for step in self._shelf.folders():
            if step > newest:
                report(Warned(f"Step {step} is set aside as {self._set_aside(step)}."))
            elif step == newest:
                with self._guard():
                    self._folder.clear_unfinished(self._shelf.path(step))
        return checkpoint

    def clear_litter(self) -> None:
        with self._guard():
            self._folder.clear_unfinished(self._shelf.name)
        for step in self._shelf.folders():
            if self._shelf.is_unfinished(step):
                self._remove(step)

    def commit(
        self, step: int, parts: Mapping[str, Any], score: float | None, details: dict[str, Any]
    ) -> None:
        """Store a checkpoint. If `step` has one already, only its score and details change."""
        rankable = score is not None and math.isfinite(score)
        notes = {"score": score if rankable else None, "details": details}
        if step in self._known:
            manifest = self._known[step].model_copy(update=notes)
            with self._guard():
                self._folder.write(f"{self._shelf.path(step)}/{manifests.NAME}", manifest.encode())
        else:
            manifest = self._create(step, parts, notes)
        self._known[step] = manifest

    def manifests(self) -> dict[int, Manifest]:
        """Those that can be read, by step."""
        found = {}
        for step in self._shelf.folders():
            with contextlib.suppress(UnbrokenError):
                if step not in self._known:
                    self._known[step] = self._shelf.manifest(step)
                found[step] = self._known[step]
        return found

    def prune(self, retention: Retention) -> None:
        """Call only after a commit. What cannot be read is neither counted nor deleted."""
        scores = {step: manifest.score for step, manifest in self.manifests().items()}
        for step in retention.expired(scores):
            if step != self._lasting and not self._known[step].details.get(FORMER_BEST):
                del self._known[step]
                self._remove(step)

    def _create(self, step: int, parts: Mapping[str, Any], notes: dict[str, Any]) -> Manifest:
        final = self._shelf.path(step)
        if self._folder.list(final):  # an earlier try failed after all but its last operation
            self._remove(step)
        in_place = not self._folder.moves_atomically
        draft = final if in_place else self._scratch_path()
        try:
            if in_place:
                with self._guard():
                    self._folder.write(f"{draft}/{UNFINISHED}", b"")
            files = {}
            for name, state in parts.items():
                with self._guard() if in_place else contextlib.nullcontext():
                    files[name + SUFFIX] = write_part(
                        self._folder, f"{draft}/{name}{SUFFIX}", state
                    )
            manifest = Manifest(step=step, files=files, **notes)
            with self._guard():
                self._folder.write(f"{draft}/{manifests.NAME}", manifest.encode())
                if in_place:
                    self._folder.delete(f"{draft}/{UNFINISHED}")
                else:
                    self._folder.move(draft, final)
        except (OSError, SupersededError):
            # A full disk gets its space back now. An object store waits for the next try or start.
            if not in_place:
                with contextlib.suppress(OSError):
                    self._folder.delete_folder(draft)
            raise
        return manifest

    def _remove(self, step: int) -> None:
        """First make it stop being a checkpoint, in one operation; then delete its files."""
        path = self._shelf.path(step)
        with self._guard():
            if self._folder.moves_atomically:
                path = self._scratch_path()
                self._folder.move(self._shelf.path(step), path)
            else:
                self._folder.write(f"{path}/{UNFINISHED}", b"")
                self._folder.delete(f"{path}/{manifests.NAME}")
                for name in self._folder.list(path).keys() - {UNFINISHED}:
                    self._folder.delete(f"{path}/{name}")
        self._folder.delete_folder(path)

    def _set_aside(self, step: int) -> str:
        taken = self._folder.list(self._shelf.name)
        names = (f"damaged-{step:08d}" + (f"-{n}" if n > 1 else "") for n in itertools.count(1))
        target = f"{self._shelf.name}/{next(name for name in names if name not in taken)}"
        with self._guard():
            self._folder.move(self._shelf.path(step), target)
        return self._folder.show(target)

    def _scratch_path(self) -> str:
        return f"{self._shelf.name}/{UNFINISHED}-{secrets.token_hex(4)}"
