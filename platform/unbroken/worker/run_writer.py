"""Everything that rank 0 writes while it trains: the attempt, logs, previews and checkpoints."""

import contextlib
import functools
import time
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from unbroken.checkpointing.background import AsyncCheckpointWriter
from unbroken.checkpointing.commit import Guard
from unbroken.checkpointing.frozen import FrozenWeights
from unbroken.checkpointing.joint_save import JointSave
from unbroken.checkpointing.manifest import Details, FileRecord, Manifest, Witness, best_first
from unbroken.checkpointing.metrics import DEFAULT_RANKING, ranking_metric, score_of
from unbroken.checkpointing.weight_sets import snapshot_emas, weights_part
from unbroken.checkpointing.writer import CheckpointWriter, Retention
from unbroken.errors import InputError, UnbrokenError, WorkerLostError
from unbroken.monitoring.events import EventSink, Info
from unbroken.run.attempts import Attempt, AttemptWriter
from unbroken.run.log_writer import LogWriter
from unbroken.run.run import RunReader
from unbroken.settings.schema import Settings
from unbroken.training.corrected import has_outdated_score
from unbroken.training.details import changing_details, checkpoint_details
from unbroken.training.state import State
from unbroken.worker.cadence import Cadence

# How long a sharded save still waits for the other workers' shards after a failure. If a worker is
# lost, its shard has probably gone with it.
_LOST_WORKER_SECONDS, _FAILURE_SECONDS = 0.5, 60.0


def snapshot_of(parts: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    names = [*map(weights_part, snapshot_emas(settings)), "recipe"]
    return {name: parts[name] for name in names if name in parts}


def latest_save(resumed: Manifest | None) -> tuple[int, bool]:
    """Its step, and whether that step had been logged by then. Later saves compare as greater."""
    return (resumed.step, resumed.run_details.observed) if resumed else (-1, True)


class Stopwatch:
    """Calling it gives the seconds that went into the steps so far, over all attempts."""

    def __init__(self, resumed: Manifest | None) -> None:
        self._zero = time.monotonic() - (resumed.run_details.elapsed_s if resumed else 0.0)

    def __call__(self) -> float:
        return round(time.monotonic() - self._zero, 3)


class Stored(NamedTuple):
    """What is durable by now, so that a Standby can forget it."""

    step: int
    frozen: FileRecord | None


class RunWriter:
    def __init__(
        self,
        run: RunReader,
        guard: Guard,
        writer: CheckpointWriter,
        retention: Retention,
        frozen: FrozenWeights,
        state: State,
        resumed: Manifest | None,
        attempt: Attempt,
        report: EventSink,
    ) -> None:
        self._state, self._settings = state, state.setup.settings
        self._checkpoints, self._frozen, self._report = writer, frozen, report
        self._cadence = Cadence.of(state.setup)
        self.attempt = AttemptWriter(run.folder, guard, attempt)
        self._saved = latest_save(resumed)
        self.logged_until = self._saved[0] if self._saved[1] else self._saved[0] - 1
        number, write_timing = self.attempt.number, self.attempt.write_timing_if_due
        self.log = LogWriter(run.folder, guard, report, number, self.logged_until, write_timing)
        self.log.record_settings(state.setup.config.values())
        self.record, self.record_preview = self.log.record, self.log.record_preview
        if resumed:
            writer.prune(retention)  # a kill may have come between a commit and its pruning
        self._has_validated, self._scores_are_current = False, resumed is None
        self._snapshots = CheckpointWriter(run.snapshots, guard)
        if state.setup.settings.ema_sigma_rel:
            self._snapshots.remove_unfinished()
        self._background = AsyncCheckpointWriter(writer, retention, report)
        self._saved_at, self.elapsed = time.monotonic(), Stopwatch(resumed)
        self._is_closed = False
        self._joint: JointSave | None = None  # the latest save, if the run is sharded
        self._resumed_step, self._has_lost_a_worker = self._saved[0], False
        self.unchanged_frozen = frozen.unchanged
        self._details_template = checkpoint_details(
            state, is_logged=False, elapsed_s=0.0, metrics={}
        )

    def check(self) -> None:
        """Raise what went wrong in the background."""
        self._background.check()
        self.log.check()

    def save_is_overdue(self) -> bool:
        limit = self._settings.checkpoint_every_seconds
        return (
            limit is not None
            and time.monotonic() - self._saved_at >= limit
            and not self._background.busy
        )

    def end_previous_save(self) -> Stored:
        """Wait for the save that is under way. Another must follow."""
        self._background.end_previous_save()
        return Stored(self._background.committed, self._frozen.record)

    def save(self, metrics: Mapping[str, float], is_logged: bool) -> None:
        state = self._state
        changing = changing_details(state, is_logged, self.elapsed(), metrics)
        self.start_save(state.step, self._frozen.left_out_of(state.state_dict()), changing)

    def note_shards(self, all_are_written: bool) -> None:
        """Every worker has ended its part in the latest joint save."""
        if self._joint and all_are_written:
            self._joint.note_all_written()
        elif self._joint:
            self._joint.give_up_after(0.0)

    def note_lost_worker(self) -> None:
        self._has_lost_a_worker = True
        if self._joint:
            self._joint.give_up_after(_LOST_WORKER_SECONDS)

    def start_save(
        self,
        step: int,
        parts: Mapping[str, Any],
        changing: Mapping[str, Any],
        joint: JointSave | None = None,
    ) -> None:
        """Copy `parts` and return. A `joint` save is committed with the other workers' shards."""
        if (step, changing["observed"]) <= self._saved:
            return
        self._background.end_previous_save()
        self._joint = joint
        self._has_validated = self._has_validated or bool(changing["metrics"])
        commit = functools.partial(
            self._commit, step, self._details_template.model_copy(update=changing)
        )
        self._background.start(step, parts, commit, functools.partial(self._tidy, step))
        self._saved, self._saved_at = (step, changing["observed"]), time.monotonic()

    def _commit(self, step: int, details: Details, parts: Mapping[str, Any]) -> None:
        """On the background thread. A resume skips this step, so its logs and snapshot go first."""
        self.log.sync()
        if self._has_validated and not self._scores_are_current:
            self._rescore_checkpoints()
        frozen = self._frozen.store()
        if self._cadence.snapshots(step):
            snapshot = snapshot_of(parts, self._settings)
            self._snapshots.commit(step, snapshot, frozen=frozen, joint=self._joint)
        if details.metrics and not self._cadence.validates_at_any_length(step):
            details = details.model_copy(update={"only_at_end": True})
        self._checkpoints.commit(step, parts, *self._scored(details), frozen, self._joint)

    def add_witness(self, witness: Witness) -> None:
        """To the latest save, which may still be under way."""

        def write() -> None:
            manifest = self._checkpoints.manifests()[witness.step]
            details = manifest.run_details.model_copy(update={"witness": witness})
            self._checkpoints.commit(witness.step, {}, manifest.score, details)

        self._background.amend(witness.step, write)
        if self._is_closed:
            self._background.wait()

    def _tidy(self, step: int) -> None:
        """On the background thread, whether or not the commit has succeeded."""
        if self._joint:
            for writer in [self._checkpoints] + [self._snapshots] * self._cadence.snapshots(step):
                with contextlib.suppress(OSError):  # the next start removes what is left
                    writer.tidy(step, self._joint)
        self._background.prune_if_committed(step)

    def close(self, status: str, step: int, reason: str) -> int | None:
        """Once everything is durable, return the step of the last checkpoint."""
        self._background.wait()
        self.log.stop()
        newest = max(self._resumed_step, self._background.committed)
        if newest < self._saved[0] and not self._has_lost_a_worker:
            raise UnbrokenError(f"Step {self._saved[0]} could not be saved. Resume to try again.")
        checkpoint = newest if newest >= 0 else None
        if status == "finished":
            key = self._state.setup.config.key("early_stop_patience")
            self._checkpoints.note_finished(step, {key: self._settings.early_stop_patience})
        self.attempt.end(status=status, step=step, reason=reason, checkpoint=checkpoint)
        self._is_closed = True
        self.log.close()  # after the status, in case a preemption leaves no time for it
        return checkpoint

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """After a failure, save what can be saved. A second failure must not hide the first."""
        if error is None or self._is_closed:
            return
        if isinstance(error, WorkerLostError):
            self.note_lost_worker()
        elif self._joint:
            self._joint.give_up_after(_FAILURE_SECONDS)

        def record_failure() -> None:
            steps = self._checkpoints.manifests()
            newest = {"checkpoint": max(steps)} if steps else {}
            reason = type(error).__name__
            more = newest | ({"is_refused": True} if isinstance(error, InputError) else {})
            self.attempt.end(status="failed", step=self._state.step, reason=reason, **more)

        for action in (self._background.wait, self.log.stop, record_failure, self.log.close):
            with contextlib.suppress(OSError, UnbrokenError):
                action()

    def _scored(self, details: Details) -> tuple[float | None, Details]:
        named = {"score_metric": ranking_metric(self._settings, details.metrics)}
        return score_of(self._settings, details.metrics), details.model_copy(update=named)

    def _rescore_checkpoints(self) -> None:
        """Rank the old checkpoints again, since a resume may have changed the metric.

        This waits for a validation to show that the new metric exists. A former best with no
        comparable score is never pruned.
        """
        manifests = self._checkpoints.manifests()
        best = best_first(manifests.values())[: self._settings.keep_best or 0]
        for step, manifest in manifests.items():
            score, details = self._scored(manifest.run_details)
            if not self._is_comparable(details):
                score = None
            if score is None and manifest in best:
                details = details.model_copy(update={"former_best": True})
                self._report(
                    Info(f"Step {step} was best by another measure, and is kept for good.")
                )
            if score != manifest.score:
                self._checkpoints.commit(step, {}, score, details)
        self._scores_are_current = True

    def _is_comparable(self, details: Details) -> bool:
        """Whether a checkpoint's score was measured as this run would measure it now."""
        if details.score_metric in (None, *DEFAULT_RANKING):
            return True
        if has_outdated_score(details, self._state.setup):
            return False
        # Other metrics depend on the eval settings, and on the options that steer the sampler.
        values, options = self._details_template.settings, type(self._state.setup.config.options)
        keys = (key for key in values if key.startswith("eval_") or key in options.model_fields)
        return all(details.settings.get(key, values[key]) == values[key] for key in keys)
