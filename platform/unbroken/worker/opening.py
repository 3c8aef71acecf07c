"""How workers open a run. Rank 0 becomes its writer and picks the checkpoint, and all load that."""

import contextlib
import functools
import itertools
import time
from dataclasses import dataclass
from typing import Any

from unbroken.checkpointing.commit import Guard
from unbroken.checkpointing.frozen import FrozenWeights
from unbroken.checkpointing.manifest import Manifest, Provenance
from unbroken.checkpointing.reader import CHECKPOINTS, Checkpoint
from unbroken.checkpointing.staging import Staging
from unbroken.checkpointing.writer import CheckpointWriter, Retention
from unbroken.errors import DamageError, UnbrokenError
from unbroken.interop.init_from.commit import (
    commit_first_checkpoint,
    contribute_first_shard,
    load_source,
)
from unbroken.interop.init_from.scores import copy_best_checkpoints
from unbroken.monitoring.events import EventSink, Info, Started, ignore
from unbroken.parallel.group import WorkerGroup
from unbroken.run.attempts import Attempt, Audits
from unbroken.run.ownership import Fence, require_launch
from unbroken.run.run import RunReader
from unbroken.run.stored_code import code_path
from unbroken.training.provenance import (
    check_checkpoint,
    check_workers,
    corrections_since,
    provenance_of,
)
from unbroken.training.state import State
from unbroken.worker.cadence import Cadence
from unbroken.worker.frozen import frozen_weights, saving_advice
from unbroken.worker.job import Job
from unbroken.worker.run_writer import RunWriter
from unbroken.worker.saver import ReplicatedSaver, Saver, ShardedSaver
from unbroken.worker.shard_writer import ShardWriter
from unbroken.worker.standby import Standby


def open_for_training(
    job: Job, state: State, group: WorkerGroup, cleanup: contextlib.ExitStack, report: EventSink
) -> tuple[Saver, Audits]:
    """Restore the state. Returns this worker's saver, and the audits' verdicts so far."""
    opener = _Opener(job, RunReader(job.location), state, group, cleanup, report)
    provenances = group.gather(provenance_of(state.setup))
    if job.revision or job.is_dry:
        return opener.try_out(provenances)
    return opener.follow() if group.rank else opener.lead(provenances)


@dataclass
class _Opener:
    job: Job
    run: RunReader
    state: State
    group: WorkerGroup
    cleanup: contextlib.ExitStack
    report: EventSink

    def lead(self, provenances: list[Provenance]) -> tuple[Saver, Audits]:
        run, state, group = self.run, self.state, self.group
        check_workers(provenances, self.report)
        guard = Fence(run.folder, self.job.ticket).guard
        checkpoints, earlier = CheckpointWriter(run.checkpoints, guard), run.last_attempt()
        if not earlier and (advice := saving_advice(state)):
            self.report(Info(advice))
        frozen = frozen_weights(state, run.folder, guard)
        frozen.remove_unfinished()
        resumed = self._restore(checkpoints, frozen, earlier)
        noted = {"changes": self.job.change_notes, "code": code_path(self.job.recipe.code)}
        attempt = _attempt(resumed, group.size, provenances[0], earlier, **noted)
        if resumed and (found := corrections_since(resumed, state)):
            note = f"from step {resumed.step + 1} on, {' and '.join(found)}"
            self.report(Info(f"The run's arithmetic changes: {note}."))
            attempt = attempt.model_copy(update={"audits": _not_exact(attempt.audits, note)})
        if earlier:
            lost = earlier.cost_of_restart(self.job.launched_at, attempt.elapsed_s)
            attempt = attempt.model_copy(update={"lost_s": round(lost, 3)})
        run_writer = self._run_writer(guard, checkpoints, frozen, resumed, attempt)
        group.gather((run_writer.attempt.number, attempt.audits))
        device = attempt.environment["device"]
        self.report(Started(state.step, state.setup.settings.max_steps, group.size, device))
        saver = ShardedSaver if state.is_sharded else ReplicatedSaver
        return saver(state, group, resumed, run_writer), attempt.audits

    def follow(self) -> tuple[Saver, Audits]:
        state, group = self.state, self.group
        require_launch(self.run.folder, self.job.ticket)  # so that no write recreates a moved run
        # It only ever writes a file that is named by its content, so it needs no guard.
        frozen = frozen_weights(state, self.run.folder, contextlib.nullcontext)
        checkpoint = self._read_as_told()
        if not checkpoint and self.job.lineage:
            if state.is_sharded:
                contribute_first_shard(self.job.lineage, state, group, self.run)
            checkpoint = self._read_as_told()
        from_rank_0: Any = group.gather(None)[0]
        attempt, audits = from_rank_0
        resumed = _load(checkpoint, state) if checkpoint else None
        if state.is_sharded:
            shard_writer = ShardWriter(self.run, state, group.rank, resumed, self.report)
            self.cleanup.enter_context(shard_writer)
            return ShardedSaver(state, group, resumed, shard_writer=shard_writer), audits
        if group.rank < group.size - 1:
            return ReplicatedSaver(state, group, resumed), audits
        frozen.begin(checkpoint)
        take_over = functools.partial(self._take_over, frozen)
        standby = Standby(self.run, state, frozen, resumed, attempt, take_over)
        return ReplicatedSaver(state, group, resumed, standby=standby), audits

    def try_out(self, provenances: list[Provenance]) -> tuple[Saver, Audits]:
        """Load and check what `lead` and `follow` will after the revision, and write nothing."""
        state, group, revision = self.state, self.group, self.job.revision
        check_workers(provenances, self.report)
        if revision and revision.roll_back:
            step = revision.roll_back.step
            checkpoint = self._read_together(step) if step in self.run.checkpoints.steps() else None
        else:
            checkpoint = self._read_as_told() if group.rank else self._recover(None)
        if checkpoint:
            check_checkpoint(checkpoint.manifest, state.setup, self.report)
        elif self.job.lineage:
            load_source(self.job.lineage, state, ignore if group.rank else self.report)
        resumed = _load(checkpoint, state) if checkpoint else None
        return ReplicatedSaver(state, group, resumed), self.run.last_attempt().audits

    def _recover(self, checkpoints: CheckpointWriter | None) -> Checkpoint | None:
        """On rank 0: find the newest checkpoint of which every worker can read what it needs."""

        def propose(step: int) -> Checkpoint:
            self.run.checkpoints.manifest(step)  # if it has none, nobody else need try
            self.group.gather(step)
            return self._read_together(step)

        find = checkpoints.recover if checkpoints else self.run.checkpoints.load_newest_intact
        checkpoint = find(self.report, load=propose)
        self.group.gather(None)  # which ends the others' loop in `_read_as_told`
        return checkpoint

    def _read_as_told(self) -> Checkpoint | None:
        """The other workers' side of `_recover`."""
        checkpoint = None
        while (step := self.group.gather(None)[0]) is not None:
            with contextlib.suppress(DamageError):  # rank 0 names it, and proposes an older one
                checkpoint = self._read_together(step)
        return checkpoint

    def _read_together(self, step: int) -> Checkpoint:
        """This worker's share. Damage that any worker finds is raised on all."""
        checkpoint = None
        found: tuple[str, ...] = ()
        try:
            checkpoint = self.run.checkpoints.load(step, select=self.state.rows_needed)
        except DamageError as error:
            found = error.args
        if problems := dict.fromkeys(itertools.chain(*self.group.gather(found))):
            raise DamageError(*problems)
        assert checkpoint
        return checkpoint

    def _take_over(
        self, frozen: FrozenWeights, newest: Manifest | None, earlier: Attempt
    ) -> RunWriter:
        guard = Fence(self.run.folder, self.job.ticket).guard
        checkpoints = CheckpointWriter(self.run.checkpoints, guard)
        checkpoints.remove_unfinished()
        attempt = _attempt(newest, 1, provenance_of(self.state.setup), earlier, is_takeover=True)
        attempt = attempt.model_copy(update=earlier.model_dump(include={"elapsed_s", "noted_at"}))
        return self._run_writer(guard, checkpoints, frozen, newest, attempt)

    def _run_writer(
        self,
        guard: Guard,
        checkpoints: CheckpointWriter,
        frozen: FrozenWeights,
        resumed: Manifest | None,
        attempt: Attempt,
    ) -> RunWriter:
        settings, lineage = self.state.setup.config.settings, self.job.lineage
        kept = [*Cadence.of(self.state.setup, self.job.kept_steps).kept_steps]
        kept += [lineage.first_step] if lineage else []  # which no seed rebuilds
        # Where the latest change began, so that another value can be tried from there.
        kept += [step for step in settings.changes or () if resumed and step <= resumed.step][-1:]
        retention = Retention(
            settings.keep_last, settings.keep_best, settings.keep_every_updates, kept
        )
        run_writer = RunWriter(
            self.run,
            guard,
            checkpoints,
            retention,
            frozen,
            self.state,
            resumed,
            attempt,
            self.report,
        )
        return self.cleanup.enter_context(run_writer)

    def _restore(
        self, checkpoints: CheckpointWriter, frozen: FrozenWeights, earlier: Attempt
    ) -> Manifest | None:
        """Load the newest whole checkpoint into the state. After --init-from, make the first."""
        state, report = self.state, self.report
        checkpoint = self._recover(checkpoints)
        if not checkpoint and earlier:
            if earlier.checkpoint is not None:
                raise UnbrokenError(
                    f"The run had a checkpoint at step {earlier.checkpoint}, but "
                    f"{self.run.folder.show(CHECKPOINTS)} holds none now. "
                    "Restore it, or train in a new --run-dir."
                )
            report(Info("The run has no checkpoint yet, so it starts again from step 0."))
        if not checkpoint and self.job.lineage:
            commit_first_checkpoint(
                self.job.lineage, state, self.group, checkpoints, frozen, report
            )
            checkpoint = self._recover(checkpoints)  # read it back, as a resume will
        if self.job.lineage and not earlier:
            copy_best_checkpoints(self.job.lineage, state.setup, checkpoints, report)
        if checkpoint:
            check_checkpoint(checkpoint.manifest, state.setup, report)
            _load(checkpoint, state)
        else:  # a recipe state that cannot be saved should fail now, not at the first save
            Staging().copy({"state_dict()": state.setup.recipe.state_dict()})
        frozen.begin(checkpoint)
        return checkpoint.manifest if checkpoint else None


def _load(checkpoint: Checkpoint, state: State) -> Manifest:
    state.load_details(checkpoint.manifest.run_details)
    state.load_state_dict(checkpoint.parts)
    state.plateau = checkpoint.manifest.run_details.plateau
    return checkpoint.manifest


def _not_exact(audits: Audits, finding: str) -> Audits:
    """No unbroken run, of this release or of the earlier one, has the bits that the run gets."""
    if audits.finding:
        finding = audits.finding if finding in audits.finding else f"{audits.finding}; {finding}"
    return audits.model_copy(update={"exact": False, "finding": finding})


def _attempt(
    resumed: Manifest | None, workers: int, here: Provenance, earlier: Attempt, **more: Any
) -> Attempt:
    step = resumed.step if resumed else None
    more |= {"workers": workers, "audits": earlier.audits, **dict(here)}
    more |= {"elapsed_s": resumed.run_details.elapsed_s if resumed else 0, "noted_at": time.time()}
    return Attempt(checkpoint=step, from_step=step or 0, **more)
