"""Unbroken's checkpoints, for any named objects that have a state_dict."""

import contextlib
import re
import sys
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any, Self, TypeVar

from torch import nn

from unbroken.adapter.ddp import current_group, fix_reduction_order
from unbroken.adapter.places import Places
from unbroken.adapter.plain_values import saveable
from unbroken.checkpointing.background import AsyncCheckpointWriter
from unbroken.checkpointing.reader import Checkpoint, CheckpointReader
from unbroken.checkpointing.state_dicts import load_into, state_of
from unbroken.checkpointing.writer import CheckpointWriter, Retention
from unbroken.datasets.rules import own_loop
from unbroken.determinism.randomness import generator_states, restore_generators
from unbroken.errors import InputError, UnbrokenError, os_errors_as_input
from unbroken.monitoring.events import Event, Warned
from unbroken.run.layout import RECORD
from unbroken.run.ownership import Fence, own
from unbroken.storage import open_folder
from unbroken.storage.location import LocationLike

T = TypeVar("T")

_GENERATORS = "rng"
_PLACES = "places"  # beside each rank's generators


class Checkpointer:
    """Saves and restores `objects`, every rank's random generators, and each loader's place.

    An object has `state_dict` and `load_state_dict`, or is a tensor, or a dict or list of plain
    values. All are restored in place.

    Entering the `with` block restores the newest good checkpoint, if there is one, and sets `step`.
    Leaving it waits for the last save. Under torch.distributed every rank makes the same calls, and
    the objects that are saved are rank 0's.
    """

    step: int
    """The step that was restored or last saved. 0 for a new run."""

    def __init__(
        self,
        directory: LocationLike,
        objects: Mapping[str, Any],
        *,
        keep_last: int | None = 2,
        keep_best: int | None = 1,
        keep_every: int | None = None,
    ) -> None:
        for name in objects:
            if not re.fullmatch(r"\w[\w.-]*", name) or name == _GENERATORS:
                raise InputError(f"{name!r} cannot name a file of a checkpoint. Choose another.")
        if (keep_last is not None and keep_last < 1) or min(keep_best or 0, keep_every or 0) < 0:
            raise InputError("keep_last must be at least 1, and the other counts at least 0.")
        self._folder = open_folder(directory)
        self._reader = CheckpointReader(self._folder)
        self._objects = {name: saveable(name, obj) for name, obj in objects.items()}
        self._places = Places()
        self._retention = Retention(keep_last, keep_best, keep_every)
        self._saver: AsyncCheckpointWriter | None = None
        self._cleanup: contextlib.ExitStack | None = None
        self.step = 0

    def __enter__(self) -> Self:
        models = [obj for obj in self._objects.values() if isinstance(obj, nn.Module)]
        self._group = current_group(models)
        for model in models:
            fix_reduction_order(model, _warn)
        with contextlib.ExitStack() as cleanup:
            checkpoint = self._on_rank_0(lambda: self._own_and_recover(cleanup))
            step = self._group.gather(checkpoint.manifest.step if checkpoint else None)[0]
            if step is not None:
                self._load(checkpoint or self._reader.load(step))
            cleanup.enter_context(self._places.opened())
            self._cleanup = cleanup.pop_all()
        return self

    def save(self, step: int, score: float | None = None) -> None:
        """Copy the state, and commit it in the background. `keep_best` keeps the lowest scores.

        Saving the same step again changes only its score.
        """
        if self._cleanup is None:
            raise InputError("Use the Checkpointer in a `with` block, which restores it first.")
        if step < self.step:
            raise InputError(f"The run is at step {self.step}, so step {step} cannot be saved.")
        generators = self._group.gather(generator_states() | {_PLACES: self._places.state()})

        def stage() -> None:
            assert self._saver
            parts = {name: state_of(obj) for name, obj in self._objects.items()}
            number = None if score is None else float(score)
            self._saver.save(int(step), parts | {_GENERATORS: generators}, number)

        self._on_rank_0(stage)
        self.step = int(step)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        assert self._cleanup
        with self._cleanup:
            self._cleanup = None
            if error is None:
                self._on_rank_0(lambda: self._saver.wait() if self._saver else None)
            elif self._saver:  # the other ranks may be dead, so use no collective here
                try:
                    self._saver.wait()
                except UnbrokenError as failure:
                    _warn(Warned(str(failure)))

    def _own_and_recover(self, cleanup: contextlib.ExitStack) -> Checkpoint | None:
        with os_errors_as_input(f"Cannot use {self._folder}"):
            if self._folder.read_if_present(RECORD) is not None:
                raise InputError(f"{self._folder} is a run of `unbroken train`. Choose another.")
            fence = Fence(self._folder, cleanup.enter_context(own(self._folder)))
        writer = CheckpointWriter(self._reader, fence.guard)
        self._saver = AsyncCheckpointWriter(writer, self._retention, _warn)
        return writer.recover(_warn)

    def _load(self, checkpoint: Checkpoint) -> None:
        # Before 0.3, a Checkpointer wrote only format 1.
        own_loop.note(has_old_checkpoint=checkpoint.manifest.format_version == 1)
        parts = dict(checkpoint.parts)
        generators = parts.pop(_GENERATORS)
        if parts.keys() != self._objects.keys():
            raise InputError(
                f"Step {checkpoint.manifest.step} in {self._folder} holds {sorted(parts)}, "
                f"but the objects to restore are {sorted(self._objects)}."
            )
        for name, obj in self._objects.items():
            load_into(obj, parts[name])
        if len(generators) != self._group.size and self._group.rank == 0:
            counts = f"{len(generators)} workers and is restored on {self._group.size}"
            _warn(Warned(f"The checkpoint was saved on {counts}, so this resume is not exact."))
        if self._group.rank < len(generators):
            restore_generators(generators[self._group.rank])
        self.step = checkpoint.manifest.step
        own = generators[self._group.rank % len(generators)]
        self._places.restore(self.step, own.get(_PLACES, []))

    def _on_rank_0(self, action: Callable[[], T]) -> T | None:
        """Run `action` on rank 0. If it fails, every rank raises, and none is left waiting."""
        if self._group.rank:
            if failure := self._group.gather(None)[0]:
                raise UnbrokenError(f"On rank 0: {failure}")
            return None
        try:
            result = action()
        except Exception as error:
            self._group.gather(str(error) or repr(error))
            raise
        self._group.gather(None)
        return result


def _warn(event: Event) -> None:
    if isinstance(event, Warned):
        print(f"Warning: {event.text}", file=sys.stderr, flush=True)
