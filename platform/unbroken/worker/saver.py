"""Where the loop's log rows and checkpoints go. Every worker has a Saver, and all call it alike.

Rank 0's holds the RunWriter. What the other workers do depends on whether the state is sharded.
"""

import contextlib
import functools
import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from unbroken.checkpointing.frozen import without_weights
from unbroken.checkpointing.joint_save import JointSave
from unbroken.checkpointing.manifest import Manifest, Witness
from unbroken.errors import WorkerLostError
from unbroken.monitoring.activity import Activity
from unbroken.monitoring.events import EventSink, Info, Outcome
from unbroken.parallel.group import WorkerGroup
from unbroken.run.log_format import Row
from unbroken.samples import Samples
from unbroken.training.details import changing_details
from unbroken.training.state import State
from unbroken.worker.run_writer import RunWriter, latest_save
from unbroken.worker.shard_writer import ShardWriter
from unbroken.worker.standby import Standby


class Saver(ABC):
    def __init__(
        self, state: State, group: WorkerGroup, resumed: Manifest | None, writer: RunWriter | None
    ) -> None:
        self._state, self._group, self.writer = state, group, writer
        self._writer_or_standby: RunWriter | Standby | None = writer
        self.resumed, self._saved = resumed, latest_save(resumed)
        self._logged_step = self._saved[0] if self._saved[1] else -1
        self._metrics: Mapping[str, float] = {}  # of that step, if it was validated

    @property
    def is_logged(self) -> bool:
        """Whether the current step has been logged, validated and previewed, as due."""
        return self._logged_step == self._state.step

    def is_saved(self, is_logged: bool) -> bool:
        """A step that was saved before it was logged is saved again, which rewrites a manifest."""
        return (self._state.step, is_logged) <= self._saved

    def note_logged(self, metrics: Mapping[str, float]) -> None:
        self._logged_step, self._metrics = self._state.step, metrics

    def record(self, row: Row) -> None:
        if self._writer_or_standby:
            self._writer_or_standby.record(row | {"elapsed_s": self._writer_or_standby.elapsed()})

    def record_preview(self, samples: Samples) -> None:
        if self._writer_or_standby:
            self._writer_or_standby.record_preview(self._state.step, samples)

    def add_witness(self, witness: Witness) -> None:
        if self.writer:
            self.writer.add_witness(witness)

    def check(self) -> None:
        """Raise what went wrong in the background."""
        if self.writer:
            self.writer.check()

    def save(self, is_logged: bool) -> None:
        """Copy the state and return. Unless it `is_logged`, a resume logs this step first."""
        self._save(self._metrics if is_logged else {}, is_logged)
        self._saved = self._state.step, is_logged

    @abstractmethod
    def _save(self, metrics: Mapping[str, float], is_logged: bool) -> None: ...

    def close(self, outcome: Outcome) -> None:
        """Return once everything is durable."""
        self._group.clock.enter(Activity.SAVE)
        if self.writer:
            self.writer.close(outcome.status, outcome.step, outcome.reason)
        # The standby stays until then, in case rank 0 is lost in its last save.
        with contextlib.suppress(
            *([] if isinstance(self._writer_or_standby, Standby) else [WorkerLostError])
        ):
            self._group.gather(None)

    @abstractmethod
    def save_after_error(self) -> None:
        """Save the step if that is possible without the others, who know nothing of the error."""

    @abstractmethod
    def can_save_alone(self) -> bool:
        """After a lost worker: whether it falls to this one to save."""

    @abstractmethod
    def close_alone(self, status: str, reason: str, may_save: bool, report: EventSink) -> None:
        """After a lost worker or a hang. Saves the last step, if this worker can and may."""


class ReplicatedSaver(Saver):
    """Every worker holds the whole state. Rank 0 saves it, and the last rank is its Standby."""

    def __init__(
        self,
        state: State,
        group: WorkerGroup,
        resumed: Manifest | None,
        writer: RunWriter | None = None,
        standby: Standby | None = None,
    ) -> None:
        super().__init__(state, group, resumed, writer)
        self._standby, self._writer_or_standby = standby, writer or standby

    def _save(self, metrics: Mapping[str, float], is_logged: bool) -> None:
        # Rank 0 ends its previous save, and tells the standby what is durable.
        stored = self._group.gather(self.writer and self.writer.end_previous_save())[0]
        if self._standby and stored:
            self._standby.forget(stored)
        if self._writer_or_standby:
            self._writer_or_standby.save(metrics, is_logged)

    def save_after_error(self) -> None:
        if self.writer:
            self._group.clock.enter(Activity.SAVE)
            self.writer.save({}, is_logged=False)

    def can_save_alone(self) -> bool:
        return self._surviving_writer is not None

    def close_alone(self, status: str, reason: str, may_save: bool, report: EventSink) -> None:
        if not (writer := self._surviving_writer):
            return
        if may_save:
            writer.save(self._metrics if self.is_logged else {}, self.is_logged)
        if (step := writer.close(status, self._state.step, reason)) is not None:
            report(Info(f"Step {step} is saved."))

    @functools.cached_property
    def _surviving_writer(self) -> RunWriter | None:
        """Rank 0's if it lives, and else its standby's."""
        if self.writer:
            self.writer.attempt.update(is_rescuing=True)
            return self.writer
        if self._standby and self._state.recipe_is_replicated:
            return self._standby.take_over()
        return None


class ShardedSaver(Saver):
    """Each worker writes its own shard, and rank 0 commits them all. None can save alone."""

    def __init__(
        self,
        state: State,
        group: WorkerGroup,
        resumed: Manifest | None,
        writer: RunWriter | None = None,
        shard_writer: ShardWriter | None = None,
    ) -> None:
        super().__init__(state, group, resumed, writer)
        self._shard_writer = shard_writer

    def check(self) -> None:
        super().check()
        if self._shard_writer:
            self._shard_writer.check()

    def _save(self, metrics: Mapping[str, float], is_logged: bool) -> None:
        state, group, writer = self._state, self._group, self.writer
        plan = writer and (secrets.token_hex(8), writer.unchanged_frozen())
        token, frozen = self._finish_shards(is_last=False, from_rank_0=plan)
        joint = JointSave(token, group.rank, group.size)
        parts = without_weights(state.own_parts(), frozen)
        if writer:
            changing = changing_details(state, is_logged, writer.elapsed(), metrics)
            writer.start_save(state.step, parts, changing, joint)
        elif self._shard_writer:
            self._shard_writer.save(state.step, parts, joint)

    def _finish_shards(self, is_last: bool, from_rank_0: Any = None) -> Any:
        """End the save that is under way, and pass rank 0's message on to all.

        Rank 0 must not wait for its own thread before this. That thread waits for the others'
        receipts, and only a collective shows that one of them has failed or died.
        """
        is_written = not self._shard_writer or self._shard_writer.finish(is_last)
        everyone = self._group.gather((is_written, from_rank_0))
        if self.writer:
            self.writer.note_shards(all(written for written, _ in everyone))
        return everyone[0][1]

    def close(self, outcome: Outcome) -> None:
        self._group.clock.enter(Activity.SAVE)
        self._finish_shards(is_last=True)
        super().close(outcome)

    def save_after_error(self) -> None:
        """It is not possible."""

    def can_save_alone(self) -> bool:
        return False

    def close_alone(self, status: str, reason: str, may_save: bool, report: EventSink) -> None:
        if not self.writer:
            return
        self.writer.attempt.update(is_rescuing=True)
        self.writer.note_lost_worker()
        step = self.writer.close(status, self._state.step, reason)
        back = "its start" if step is None else f"its checkpoint of step {step}"
        report(Info(f"A worker's shard is lost with it, so the run goes back to {back}."))
