"""Reading a `checkpoints/` folder. Nothing here writes, so the run may be live."""

import contextlib
import re
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from unbroken.checkpointing.commit import commit_strategy
from unbroken.checkpointing.manifest import (
    INDEX,
    MANIFEST,
    SHARD,
    SUFFIX,
    FileRecord,
    Manifest,
    best_first,
)
from unbroken.checkpointing.parts import read_committed, read_part, read_verified, verify_streaming
from unbroken.checkpointing.rows import Selection
from unbroken.checkpointing.weight_sets import weights_in
from unbroken.errors import DamageError, InputError
from unbroken.migrations.checkpoints import upgrade_progress
from unbroken.monitoring.events import EventSink, Warned
from unbroken.storage import open_parent
from unbroken.storage.folder import Folder, Stamp

T = TypeVar("T")
_Read = Callable[[Folder, str, FileRecord], Any]

CHECKPOINTS = "checkpoints"
FROZEN = "frozen"
_ABOUT_FROZEN = (
    "it holds the frozen weights, which save_frozen=once keeps out of the checkpoints: "
    f"copy it there from the run's {FROZEN}/ folder, or from a backup"
)
_NAME = re.compile(r"step-(\d{8}|[1-9]\d{8,})")


@dataclass(frozen=True)
class Checkpoint:
    manifest: Manifest
    parts: dict[str, Any]  # by name. Each set of weights includes the frozen ones.
    frozen: dict[str, Any] | None = None  # the file of frozen weights, if it went into those


def frozen_path(record: FileRecord) -> str:
    return f"{FROZEN}/{record.xxh3_128}{SUFFIX}"


class CheckpointReader:
    """Reads the sub-folder `name`, which holds a `step-N` folder for each checkpoint."""

    def __init__(self, run_folder: Folder, name: str = CHECKPOINTS) -> None:
        self.folder = run_folder
        self.name = name
        # Checkpoints share their frozen weights, which need not be read again for each of them.
        self._frozen_in_use = weakref.WeakValueDictionary[str, Any]()
        self._frozen_verified: set[tuple[str, Stamp | None]] = set()

    def path(self, step: int) -> str:
        return f"{self.name}/step-{step:08d}"

    def folders(self) -> list[int]:
        """The steps that have a folder, whether committed or not, oldest first."""
        listed = self.folder.list(self.name).items()
        matches = (_NAME.fullmatch(name) for name, entry in listed if entry.is_folder)
        return sorted(int(match[1]) for match in matches if match)

    def is_unfinished(self, step: int) -> bool:
        """Whether a killed save or deletion left this folder."""
        return commit_strategy(self.folder).is_unfinished(self.folder.list(self.path(step)))

    def steps(self) -> list[int]:
        """The steps that were committed, oldest first. Some may have been damaged since."""
        steps = self.folders()
        unfinished = self.folder.each(self.is_unfinished, steps)
        return [step for step, is_left in zip(steps, unfinished, strict=True) if not is_left]

    def was_pruned(self, step: int) -> bool:
        """Whether pruning explains a failed read. It unlists a checkpoint before deleting files."""
        return step not in self.folders() or self.is_unfinished(step)

    def unless_pruned(self, read: Callable[[int], T], step: int) -> T | None:
        """`read(step)`, or None if a live run has pruned that step meanwhile."""
        # Twice, because on an object store a read can fail while the manifest is being replaced.
        with contextlib.suppress(DamageError):
            return read(step)
        try:
            return read(step)
        except DamageError:
            if self.was_pruned(step):
                return None
            raise

    def manifest(self, step: int) -> Manifest:
        path = f"{self.path(step)}/{MANIFEST}"
        manifest = _read_manifest(self.folder, path)
        if manifest.step != step:
            raise DamageError(f"{self.folder.show(path)} belongs to step {manifest.step}")
        return manifest

    def manifests(self, on_damage: Callable[[str], None] | None = None) -> dict[int, Manifest]:
        """The sound ones by step. `on_damage` is told what is wrong with each of the others."""

        def read(step: int) -> Manifest | DamageError | None:
            try:
                return self.unless_pruned(self.manifest, step)
            except DamageError as error:
                return error

        found = {}
        for result in self.folder.each(read, self.steps()):
            if isinstance(result, Manifest):
                found[result.step] = result
            elif result and on_damage:
                on_damage(str(result))
        return found

    def newest_manifest(self) -> Manifest | None:
        for step in reversed(self.folders()):
            with contextlib.suppress(DamageError):
                return self.manifest(step)
        return None

    def newest_step(self) -> int:
        """From which a resume would go on."""
        return newest.step if (newest := self.newest_manifest()) else 0

    def load(
        self, step: int, only: Collection[str] | None = None, select: Selection | None = None
    ) -> Checkpoint:
        """Verify and load all parts, or `only` those named, and of each tensor the selected rows.

        Of a sharded part, only the chunks that hold those rows are read.
        """
        from unbroken.checkpointing.unread import read_tensors  # it imports torch

        return self._load(step, only, lambda part, state: read_tensors(state, part, select))

    def load_lazily(self, step: int, only: Collection[str] | None = None) -> Checkpoint:
        """As `load`, but a tensor in the shards is an UnreadTensor, verified when it is read."""
        return self._load(step, only, lambda part, state: state)

    def _load(
        self, step: int, only: Collection[str] | None, finish: Callable[[str, Any], Any]
    ) -> Checkpoint:
        from unbroken.checkpointing.index import ShardReader
        from unbroken.checkpointing.unread import unread_state

        manifest, shards = self.manifest(step), None
        files = self._files_of(manifest, only)

        def read(part: str) -> Any:
            nonlocal shards
            state = read_part(*self._stored(manifest, files[part]))
            if files[part].endswith(INDEX):
                shards = shards or ShardReader(self.folder, self.path(step), manifest, state)
                state = unread_state(state, shards)
            return finish(part, state)

        parts, frozen = self._read_each(manifest, only, files, read, self._load_frozen)
        if manifest.details and "progress" in parts:  # a Checkpointer's parts are the user's own
            parts["progress"] = upgrade_progress(parts["progress"])
        if frozen is not None:
            for name in filter(weights_in, parts):
                rest = {key: None if key in parts[name] else frozen[key] for key in frozen}
                whole = OrderedDict(finish(name, rest) | parts[name])
                vars(whole).update(vars(parts[name]))  # the `_metadata` of a state dict
                parts[name] = whole
        return Checkpoint(manifest, parts, frozen)

    def verify(self, step: int, only: Collection[str] | None = None) -> Manifest:
        """Compare the files with their checksums, holding one at a time, or a little of a shard."""
        manifest = self.manifest(step)
        files = manifest.files if only is None else self._files_of(manifest, only).values()

        def verify_file(file: str) -> None:
            stored = self._stored(manifest, file)
            if SHARD.fullmatch(file):
                verify_streaming(*stored)
            elif only is not None and file.endswith(INDEX):  # other parts' damage does not count
                from unbroken.checkpointing.index import ShardReader, stored_tensors

                index = read_part(*stored)
                shards = ShardReader(self.folder, self.path(step), manifest, index)
                shards.verify(stored_tensors(index).values())
            else:
                read_verified(*stored)

        self._read_each(manifest, only, files, verify_file, self._verify_frozen)
        return manifest

    def frozen_file(self, record: FileRecord) -> tuple[Folder, str]:
        """Where the frozen weights that a manifest names are."""
        return self.folder, frozen_path(record)

    def _load_frozen(self, folder: Folder, path: str, record: FileRecord) -> Any:
        if (weights := self._frozen_in_use.get(path)) is None:
            weights = self._frozen_in_use[path] = read_part(folder, path, record)
        return weights

    def _verify_frozen(self, folder: Folder, path: str, record: FileRecord) -> None:
        if (version := (path, folder.stamp(path))) not in self._frozen_verified:
            read_verified(folder, path, record)
            self._frozen_verified.add(version)

    @staticmethod
    def _files_of(manifest: Manifest, only: Collection[str] | None) -> dict[str, str]:
        return {part: file for part, file in manifest.parts.items() if only is None or part in only}

    def _stored(self, manifest: Manifest, file: str) -> tuple[Folder, str, FileRecord]:
        return self.folder, f"{self.path(manifest.step)}/{file}", manifest.files[file]

    def _read_each(
        self,
        manifest: Manifest,
        only: Collection[str] | None,
        names: Iterable[str],
        read: Callable[[str], Any],
        read_frozen: _Read,
    ) -> tuple[dict[str, Any], Any]:
        """Goes on past a bad file, so that one DamageError names them all."""
        results, frozen = {}, None
        problems: list[str] = []
        for name in names:
            try:
                results[name] = read(name)
            except DamageError as error:
                problems += error.args
        if manifest.frozen and (only is None or any(map(weights_in, only))):
            try:
                frozen = read_frozen(*self.frozen_file(manifest.frozen), manifest.frozen)
            except DamageError as error:
                problems.append(f"{error} ({_ABOUT_FROZEN})")
        if problems:
            raise DamageError(*dict.fromkeys(problems))  # several parts lie in one shard
        return results, frozen

    def is_whole(self, step: int) -> bool:
        try:
            self.verify(step)
        except DamageError:
            return False
        return True

    def load_newest_intact(
        self,
        report: EventSink,
        only: Collection[str] | None = None,
        load: Callable[[int], Checkpoint] | None = None,
    ) -> Checkpoint | None:
        """The newest checkpoint that is whole, or None if none was ever committed.

        `load` takes the place of `self.load`, for workers that each read their own share.
        """
        problems = []
        for step in reversed(self.folders()):
            try:
                checkpoint = load(step) if load else self.load(step, only)
            except DamageError as error:
                if not self.is_unfinished(step) and str(error) not in problems:
                    problems.append(str(error))
                continue
            for problem in problems:
                report(Warned(f"Damaged checkpoint: {problem}. Using step {step} instead."))
            return checkpoint
        if problems:
            heading = f"Every checkpoint in {self.folder} is damaged. Nothing was deleted."
            raise DamageError("\n  ".join([heading, *problems]))
        return None

    def choose(
        self,
        which: str | int,
        report: EventSink,
        only: Collection[str] | None = None,
        lazily: bool = False,
    ) -> Checkpoint:
        """The checkpoint that a user calls `last`, `best`, or by its step. It is verified."""

        def load(step: int) -> Checkpoint:
            if lazily and self.manifest(step).shards:
                self.verify(step, only)
                return self.load_lazily(step, only)
            return self.load(step, only)

        if which not in ("last", "best"):
            steps = self.steps()
            if not (str(which).isdecimal() and int(which) in steps):
                choices = ", ".join(["last", "best", *map(str, steps)])
                raise InputError(f"There is no checkpoint {which!r}. Choose from {choices}.")
            return load(int(which))
        if which == "best" and (manifests := self.manifests()):
            return load(self._best_step(manifests))
        if not (checkpoint := self.load_newest_intact(report, load=load)):
            raise InputError(f"{self.folder} has no checkpoint yet.")
        return checkpoint

    def _best_step(self, manifests: dict[int, Manifest]) -> int:
        ranked, details = best_first(manifests.values()), manifests[max(manifests)].details
        advice = f"Choose from {', '.join(['last', *map(str, manifests)])}."
        if not ranked:
            raise InputError(f"{self.folder} has no validated checkpoint, so no best. {advice}")
        plateau = details and not details.settings.get("keep_best", 1) and details.plateau
        if plateau and plateau.best is not None and plateau.best < (ranked[0].score or 0):
            raise InputError(f"{self.folder} has pruned its best, as keep_best is off. {advice}")
        return ranked[0].step


class SingleCheckpointReader(CheckpointReader):
    """Reads one checkpoint's own folder, which may have been copied out under any name."""

    def __init__(self, folder: Folder) -> None:
        super().__init__(*open_parent(folder.location))
        self._step = _read_manifest(folder, MANIFEST).step

    def path(self, step: int) -> str:
        return self.name

    def folders(self) -> list[int]:
        return [self._step]

    def frozen_file(self, record: FileRecord) -> tuple[Folder, str]:
        """In the checkpoint's own folder, unless only the run that it lies in has the file."""
        own, run = self.folder.child(self.name), open_parent(self.folder.location)[0]
        path = frozen_path(record)
        return (run if not own.stamp(path) and run.stamp(path) else own), path


def _read_manifest(folder: Folder, path: str) -> Manifest:
    return Manifest.decode(read_committed(folder, path), folder.show(path))
