"""Keeping the work that is done: the loop's rows and saves, and the rescue after a lost worker."""

import contextlib
import functools
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from unbroken.checkpointing.frozen import without_weights
from unbroken.checkpointing.joint_save import JointSave
from unbroken.checkpointing.manifest import Manifest
from unbroken.errors import WorkerLostError
from unbroken.monitoring.activity import Activity
from unbroken.monitoring.events import EventSink, Info, Outcome, Stop
from unbroken.monitoring.timing import Timing
from unbroken.parallel.group import WorkerGroup
from unbroken.run.log_format import Row
from unbroken.samples import Samples
from unbroken.training.state import State
from unbroken.training.step import Stepper
from unbroken.worker.recorder import Recorder
from unbroken.worker.shard_writer import ShardWriter
from unbroken.worker.standby import Standby

_ALONE_SECONDS = 60.0  # a step that would take one worker longer is not worth the others' wait


class Keeper:
    """Every worker has one. Rank 0's holds the Recorder, and the last rank's the Standby.

    In a sharded run no worker can save alone. All but rank 0 then hold a ShardWriter.
    """

    def __init__(
        self,
        state: State,
        group: WorkerGroup,
        stepper: Stepper,
        store: Recorder | Standby | ShardWriter | None,
        resumed: Manifest | None,
        report: EventSink,
    ) -> None:
        self._state, self._group, self._stepper = state, group, stepper
        self._store, self._report = None if isinstance(store, ShardWriter) else store, report
        self._shard_writer = store if isinstance(store, ShardWriter) else None
        self._recorder = store if isinstance(store, Recorder) else None
        self._saved = (resumed.step, resumed.run_details.observed) if resumed else (-1, True)
        self._observed_step = self._saved[0] if self._saved[1] else -1
        self._collectives_at_start = group.recipes_collectives()
        self._metrics: Mapping[str, float] = {}  # of that step, if it was validated

    @property
    def is_observed(self) -> bool:
        """Whether the current step has been logged, validated and previewed, as due."""
        return self._observed_step == self._state.step

    def note_observed(self, metrics: Mapping[str, float]) -> None:
        self._observed_step, self._metrics = self._state.step, metrics

    def record(self, row: Row) -> None:
        if self._store:
            self._store.record(row | {"elapsed_s": self._store.elapsed()})

    def record_preview(self, samples: Samples) -> None:
        if self._store:
            self._store.record_preview(self._state.step, samples)

    def note_timing(self, timing: Timing) -> None:
        if self._recorder:
            self._recorder.attempt.note(timing, self._recorder.elapsed())

    def check(self) -> None:
        """Raise what went wrong in the background."""
        if writer := self._recorder or self._shard_writer:
            writer.check()

    def save(self, observed: bool, before: Callable[[], None]) -> None:
        """All workers call this alike. `before` may still object, by raising."""
        if (self._state.step, observed) <= self._saved:
            return
        self._group.clock.enter(Activity.SAVE)
        before()
        save = self._save_shards if self._state.is_sharded else self._save_whole
        save(self._metrics if observed else {}, observed)
        self._saved = self._state.step, observed

    def _save_whole(self, metrics: Mapping[str, float], observed: bool) -> None:
        stored = self._group.gather(self._recorder and self._recorder.make_room())[0]
        if stored and isinstance(self._store, Standby):
            self._store.forget(stored)
        if self._store:
            self._store.save(metrics, observed)

    def _save_shards(self, metrics: Mapping[str, float], observed: bool) -> None:
        state, group, recorder = self._state, self._group, self._recorder
        plan = recorder and (secrets.token_hex(8), recorder.unchanged_frozen())
        token, frozen = self._finish_shards(is_last=False, from_rank_0=plan)
        joint = JointSave(token, group.rank, group.size)
        parts = without_weights(state.own_parts(), frozen)
        if recorder:
            recorder.save_jointly(parts, metrics, observed, joint)
        elif self._shard_writer:
            self._shard_writer.save(state.step, parts, joint)

    def _finish_shards(self, is_last: bool, from_rank_0: Any = None) -> Any:
        """End the save that is under way, and pass rank 0's message on to all.

        Rank 0 must not wait for its own thread before this. That thread waits for the others'
        receipts, and only a collective shows that one of them has failed or died.
        """
        is_written = not self._shard_writer or self._shard_writer.finish(is_last)
        everyone = self._group.gather((is_written, from_rank_0))
        if self._recorder:
            self._recorder.note_shards(all(written for written, _ in everyone))
        return everyone[0][1]

    def save_alone(self) -> None:
        """After an error that the other workers know nothing of."""
        if self._recorder and not (self._state.is_sharded or self._may_hold_rubbish()):
            self._group.clock.enter(Activity.SAVE)
            self._recorder.save({}, observed=False)

    def close(self, outcome: Outcome) -> None:
        """Return once everything is durable."""
        self._group.clock.enter(Activity.SAVE)
        if self._state.is_sharded:
            self._finish_shards(is_last=True)
        if self._recorder:
            self._recorder.close(outcome.status, outcome.step, outcome.reason)
        # The standby stays until then, in case rank 0 is lost in its last save.
        with contextlib.suppress(*([] if isinstance(self._store, Standby) else [WorkerLostError])):
            self._group.gather(None)

    def may_finish_alone(self) -> bool:
        """Asked when a worker is lost in the middle of a step."""
        if self._state.is_sharded:
            return False
        reading, microbatches = self._group.clock.read(), self._state.settings.microbatches
        seconds = reading.microbatch_seconds / max(reading.microbatches, 1) * microbatches
        is_possible = not (self._recipe_needs_others() or self._stepper.changes_state)
        return is_possible and seconds < _ALONE_SECONDS and self._rescuer is not None

    def rescue(self, cause: str, stop: Stop | None, is_sound: bool) -> None:
        """After a lost worker or a hang: commit the last finished step, if that falls to us."""
        state, stepper = self._state, self._stepper
        self._group.clock.is_interrupted = False
        self._group.clock.enter(Activity.SAVE)
        if not (recorder := self._rescuer):
            return
        is_whole = not (stepper.is_midway or stepper.changes_state or self._may_hold_rubbish())
        if state.is_sharded:
            recorder.note_lost_worker()
        elif is_sound and is_whole and state.step:
            recorder.save(self._metrics if self.is_observed else {}, self.is_observed)
        status, reason = ("stopped", stop.reason) if stop else ("failed", cause)
        step = recorder.close(status, state.step, reason)
        if state.is_sharded:
            back = "its start" if step is None else f"its checkpoint of step {step}"
            self._report(Info(f"A worker's shard is lost with it, so the run goes back to {back}."))
        elif step is not None:
            self._report(Info(f"Step {step} is saved."))

    def _recipe_needs_others(self) -> bool:
        """It may call collectives anywhere, as a distributed optimizer does in its step."""
        return self._group.recipes_collectives() > self._collectives_at_start

    def _may_hold_rubbish(self) -> bool:
        """Nothing checks the results of a recipe's own collectives after NCCL is aborted."""
        return self._group.clock.is_cut_off and self._recipe_needs_others()

    @functools.cached_property
    def _rescuer(self) -> Recorder | None:
        """Rank 0 if it lives, and else its standby."""
        if self._recorder:
            self._recorder.attempt.update(is_rescuing=True)
            return self._recorder
        if isinstance(self._store, Standby) and self._state.recipe_is_replicated:
            return self._store.take_over()
        return None
