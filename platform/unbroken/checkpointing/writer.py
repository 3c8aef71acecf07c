"""Adding checkpoints to a folder of them, pruning it, and tidying it after a kill."""

import bisect
import contextlib
import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from unbroken.checkpointing.commit import Guard, commit_strategy, receipts_beside
from unbroken.checkpointing.joint_save import JointSave
from unbroken.checkpointing.manifest import (
    MANIFEST,
    SHARD,
    SUFFIX,
    Details,
    FileRecord,
    Manifest,
    best_first,
)
from unbroken.checkpointing.reader import Checkpoint, CheckpointReader, frozen_path
from unbroken.errors import UnbrokenError
from unbroken.monitoring.events import EventSink, Warned


@dataclass(frozen=True)
class Retention:
    keep_last: int | None = 2
    keep_best: int | None = 1
    keep_every: int | None = None
    keep_steps: Collection[int] = ()

    def expired(self, manifests: Mapping[int, Manifest]) -> list[int]:
        """The steps to delete, given every checkpoint's manifest by step.

        The newest comes first, so that a kill leaves no checkpoint without the best before it.
        """
        if self.keep_last is None:
            return []
        steps, count = sorted(manifests), self.keep_best or 0
        kept = {*steps[-self.keep_last :], *self.keep_steps}
        kept.update(step for step in steps if self.keep_every and step % self.keep_every == 0)
        kept.update(m.step for m in manifests.values() if m.details and m.details.former_best)
        kept.update(m.step for m in manifests.values() if m.has_finished_a_run)
        # A roll-back, a fork or a branch may go on from any of these, and needs the best till then.
        kept |= _best_until_each(kept, manifests, count)
        kept.update(best.step for best in best_first(manifests.values())[:count])
        kept |= _best_until_each(kept, manifests, min(count, 1))
        return [step for step in reversed(steps) if step not in kept]


def _best_until_each(steps: set[int], manifests: Mapping[int, Manifest], count: int) -> set[int]:
    """The `count` best steps up to each of `steps`, as a longer run would rank them."""
    leaders: list[tuple[float, int]] = []
    found: set[int] = set()
    new_leaders: set[int] = set()
    for step, manifest in sorted(manifests.items()):
        if manifest.details and not manifest.details.only_at_end and manifest.score is not None:
            bisect.insort(leaders, (manifest.score, step))
            new_leaders.add(step)
            if len(leaders) > count:
                new_leaders.discard(leaders.pop()[1])
        if manifest.details and step in steps:
            found |= new_leaders
            new_leaders.clear()
    return found


class CheckpointWriter:
    def __init__(self, reader: CheckpointReader, guard: Guard) -> None:
        """It writes to the folder that `reader` reads."""
        self._reader = reader
        self._folder = reader.folder
        self._guard = guard
        self._strategy = commit_strategy(reader.folder)(reader.folder, guard)
        self._known: dict[int, Manifest] = {}

    def recover(self, report: EventSink) -> Checkpoint | None:
        """Load the newest whole checkpoint, set newer ones aside, and clear what kills left."""
        checkpoint = self._reader.load_newest_intact(report)
        self.go_on_from(checkpoint.manifest if checkpoint else None, report)
        return checkpoint

    def go_on_from(self, manifest: Manifest | None, report: EventSink) -> None:
        """The writes of `recover`, for a caller that has read the newest whole checkpoint."""
        newest = -1
        if manifest:
            newest = manifest.step
            self._known[newest] = manifest
        self.remove_unfinished()
        for step in self._reader.folders():
            if step > newest:
                report(Warned(f"Step {step} is set aside as {self._set_aside(step)}."))
            elif step == newest:
                self._clear_leftovers(self._known[step])

    def _clear_leftovers(self, manifest: Manifest) -> None:
        """In a bucket, the shard of a worker that was replaced may land after a commit."""
        path = self._reader.path(manifest.step)
        with self._guard():
            self._folder.clear_unfinished(path)
            for name in self._folder.list(path).keys() - manifest.files.keys():
                if SHARD.fullmatch(name):
                    self._folder.delete(f"{path}/{name}")

    def remove_unfinished(self) -> None:
        with self._guard():
            self._folder.clear_unfinished(self._reader.name)
        for step in sorted({*self._reader.folders()} - {*self._reader.steps()}):
            self._strategy.remove(self._reader.path(step))

    def commit(
        self,
        step: int,
        parts: Mapping[str, Any],
        score: float | None = None,
        details: Details | None = None,
        frozen: FileRecord | None = None,
        joint: JointSave | None = None,
    ) -> None:
        """Store a checkpoint. If `step` has one already, only its score and details change.

        `frozen` is the stored file of the weights that were left out of `parts`. In a `joint` save,
        `parts` are rank 0's share, and this waits for the other workers'.
        """
        path = self._reader.path(step)
        score = score if score is not None and math.isfinite(score) else None

        shards: dict[str, FileRecord] = {}

        def make_manifest(files: dict[str, FileRecord]) -> Manifest:
            files = files | shards
            return Manifest(step=step, files=files, score=score, details=details, frozen=frozen)

        if step in self._known:
            manifest = self._known[step].model_copy(update={"score": score, "details": details})
            with self._guard():
                self._folder.write(f"{path}/{MANIFEST}", manifest.encode())
        elif joint:
            shards, contents = joint.collect(self._folder, path, parts)
            manifest = self._strategy.create(path, contents, make_manifest, joint.token)
        else:
            contents = {name + SUFFIX: state for name, state in parts.items()}
            manifest = self._strategy.create(path, contents, make_manifest)
        self._known[step] = manifest

    def copy_from(
        self, source: CheckpointReader, step: int, manifest: Manifest | None = None
    ) -> None:
        """Store another folder's checkpoint as it is, or with a new `manifest`."""
        path = self._reader.path(step)
        self._strategy.copy(path, source.folder.child(source.path(step)), manifest)

    def copy_whole(self, source: CheckpointReader, manifest: Manifest) -> None:
        """As `copy_from`, with the file of frozen weights that the checkpoint needs."""
        if manifest.frozen and not self._folder.stamp(path := frozen_path(manifest.frozen)):
            self._folder.copy(path, source.folder, path)
        self.copy_from(source, manifest.step, manifest)

    def note_finished(self, step: int, patience: Mapping[str, Any]) -> None:
        """A lowered `patience` can finish a run at a step that was saved under the former one."""
        if (manifest := self._known.get(step)) and not manifest.has_finished_a_run:
            settings = {"settings": manifest.run_details.settings | dict(patience)}
            self.commit(step, {}, manifest.score, manifest.run_details.model_copy(update=settings))

    def tidy(self, step: int, joint: JointSave) -> None:
        """After a joint save, delete its receipts, and its shards unless they were committed."""
        path = self._reader.path(step)
        self._folder.delete_folder(receipts_beside(path, joint.token))
        if step not in self._known:
            self._strategy.discard(path, joint.token)

    def manifests(self) -> dict[int, Manifest]:
        """The readable manifests by step. Each is read from storage only once."""

        def read(step: int) -> None:
            with contextlib.suppress(UnbrokenError):
                self._known[step] = self._reader.manifest(step)

        steps = self._reader.folders()
        self._folder.each(read, [step for step in steps if step not in self._known])
        return {step: self._known[step] for step in steps if step in self._known}

    def prune(self, retention: Retention) -> None:
        """Call only after a commit. An unreadable checkpoint is neither counted nor deleted."""
        self.remove(retention.expired(self.manifests()))

    def remove(self, steps: Iterable[int]) -> None:
        for step in steps:
            self._known.pop(step, None)
            self._strategy.remove(self._reader.path(step))

    def _set_aside(self, step: int) -> str:
        taken = self._folder.list(self._reader.name)
        names = (f"damaged-{step:08d}" + (f"-{n}" if n > 1 else "") for n in itertools.count(1))
        target = f"{self._reader.name}/{next(name for name in names if name not in taken)}"
        with self._guard():
            self._folder.move(self._reader.path(step), target)
        return self._folder.show(target)
