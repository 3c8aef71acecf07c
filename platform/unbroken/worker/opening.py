"""How workers open a run: all read and check its newest whole checkpoint, and only then write."""

import contextlib
import functools
import itertools
import time
from collections.abc import Sequence
from typing import Any

from unbroken.checkpointing.commit import Guard
from unbroken.checkpointing.frozen import FrozenWeights
from unbroken.checkpointing.manifest import Manifest, Provenance
from unbroken.checkpointing.metrics import is_out_of_patience
from unbroken.checkpointing.reader import CHECKPOINTS, Checkpoint
from unbroken.checkpointing.staging import Staging
from unbroken.checkpointing.writer import CheckpointWriter, Retention
from unbroken.errors import DamageError, InputError, UnbrokenError
from unbroken.interop.init_from.commit import (
    commit_first_checkpoint,
    contribute_first_shard,
    load_source,
)
from unbroken.interop.init_from.lineage import Lineage
from unbroken.interop.init_from.scores import copy_best_checkpoints
from unbroken.monitoring.events import EventSink, Info, Started, Warned, ignore
from unbroken.parallel.group import WorkerGroup
from unbroken.run.attempts import Attempt, Audits, MachineFault
from unbroken.run.ownership import Fence, require_launch
from unbroken.run.run import RunReader
from unbroken.run.stored_code import code_path
from unbroken.training.corrected import corrected_scores, has_outdated_score
from unbroken.training.provenance import (
    check_checkpoint,
    check_workers,
    corrections_since,
    machine_change,
    provenance_of,
)
from unbroken.training.state import State
from unbroken.training.trial import Trial
from unbroken.training.undo import require_undone
from unbroken.wording import printable
from unbroken.worker.audit.witness import Deviation, check_witness
from unbroken.worker.cadence import Cadence
from unbroken.worker.frozen import frozen_weights, saving_advice
from unbroken.worker.job import Job
from unbroken.worker.run_writer import RunWriter
from unbroken.worker.saver import ReplicatedSaver, Saver, ShardedSaver
from unbroken.worker.shard_writer import ShardWriter
from unbroken.worker.standby import Standby


class Opening:
    """Every worker calls `read`, `check` and `write`. A refusal leaves the run as it was."""

    def __init__(
        self,
        job: Job,
        state: State,
        group: WorkerGroup,
        cleanup: contextlib.ExitStack,
        report: EventSink,
    ) -> None:
        self.job, self.run, self.state, self.group = job, RunReader(job.location), state, group
        self.cleanup, self.report = cleanup, report
        self._provenances = group.gather(provenance_of(state.setup))
        self.unlike_workers = check_workers(self._provenances)
        self._writes = not (job.revision or job.is_dry)  # in a try-out, nobody does
        self._leads = self._writes and not group.rank
        # The others only ever write a file that is named by its content, so they need no guard.
        self._guard: Guard = contextlib.nullcontext
        if self._leads:  # before it reads, so that no earlier writer adds a checkpoint after that
            self._guard = Fence(self.run.folder, job.ticket).guard
        elif self._writes:
            require_launch(self.run.folder, job.ticket)  # so that no write recreates a moved run
        self._checkpoints = CheckpointWriter(self.run.checkpoints, self._guard)
        self._frozen = frozen_weights(state, self.run.folder, self._guard)
        self._earlier: Any = group.from_rank_0(None if group.rank else self.run.last_attempt())
        self._resumed: Manifest | None = None
        self._faults: list[MachineFault] = []
        self._findings = [self.unlike_workers] if self.unlike_workers else []  # why it is not exact

    def read(self) -> None:
        """Restore the state. After --init-from, a new run makes its first checkpoint for that."""
        job, state, group = self.job, self.state, self.group
        checkpoint = self._choose()
        goes_back = job.revision and job.revision.roll_back
        if not checkpoint and self._earlier and not (goes_back or job.is_dry):
            self._require_none_lost()
        if not checkpoint and job.lineage and self._writes:
            self._commit_first(job.lineage)
            checkpoint = self._choose()  # read it back, as a resume will
        elif not checkpoint and job.lineage:
            load_source(job.lineage, state, ignore if group.rank else self.report)
        elif not checkpoint:
            state.setup.meta_init.require_values()
        if checkpoint:
            self._findings += check_checkpoint(checkpoint.manifest, state.setup, job.inexact)
            self._resumed = _load(checkpoint, state)
        else:  # a recipe state that cannot be saved should fail now, not at the first save
            Staging().copy({"state_dict()": state.setup.recipe.state_dict()})
        is_standby = group.rank == group.size - 1 and not state.is_sharded
        if self._leads or (self._writes and is_standby):
            self._frozen.begin(checkpoint)

    def check(self, trial: Trial, nodes: Sequence[str]) -> None:
        """Compute the checkpoint's witness again, and refuse what differs by more than rounding."""
        if not self._resumed:
            return
        witness, step = self.state.witness, self.state.step
        has_loss = witness and witness.step == step and witness.results
        if (
            step
            and not has_loss
            and self._earlier.code not in (None, code_path(self.job.recipe.code))
        ):
            self._findings.append("the code is new, and the checkpoint has no loss to check it by")
        if step and self.job.recipe.doubt:
            self._findings.append(self.job.recipe.doubt)
        if not witness:
            return
        if self._earlier.audits.tensor:  # the loss is known to differ from one try to the next
            witness = witness.model_copy(update={"results": {}})
        stored = self._resumed.run_details
        moved = machine_change(stored, self._provenances[0]) or self.unlike_workers
        devices = {each.environment["device"] for each in (stored, *self._provenances)}
        found, faulty = check_witness(witness, self.state, self.group, trial, devices, bool(moved))
        require_undone(self.state, self.group)
        self.group.clock.restart()  # the first step still gets the time that a first one may take
        if faulty:
            workers = {rank: nodes[rank] for rank in faulty}
            self._faults.append(MachineFault(step=step + 1, tensor="the witness", workers=workers))
        if not found:
            return
        if found.is_beyond_rounding and not self.job.inexact:
            raise InputError(
                f"The run does not compute what it did at step {witness.step}: {found.what}.\n"
                f"Likely cause: {self._cause(found, moved, trial)}\n"
                "Undo that, or start a new run with --init-from. To go on all the same, and record "
                "that the run is not exact, add --inexact."
            )
        size = "beyond" if found.is_beyond_rounding else "within"
        self._findings.append(f"the witness differs {size} rounding ({found.what})")
        self.state.witness = None  # which later checkpoints must not inherit

    def write(self) -> tuple[Saver, Audits]:
        """Returns this worker's saver, and the audits' verdicts so far."""
        if not self._writes:
            return ReplicatedSaver(self.state, self.group, self._resumed), self._earlier.audits
        return self._lead() if self._leads else self._follow()

    def _cause(self, found: Deviation, moved: str, trial: Trial) -> str:
        if found.cause:
            causes = [found.cause]
        else:
            causes = ["the loss, the model or something that they read has changed"]
            causes += ["before_step() keeps state that state_dict() omits"] * trial.has_before_step
        causes += [f"the machine is another ({moved})" if moved else "a library was upgraded"]
        causes += [f"the recipe depends on {note}" for note in self.job.change_notes[:1]]
        return f"{', or '.join(causes)}."

    def _lead(self) -> tuple[Saver, Audits]:
        job, state, group, resumed = self.job, self.state, self.group, self._resumed
        earlier, here = self._earlier, self._provenances[0]
        if not earlier and (advice := saving_advice(state)):
            self.report(Info(advice))
        self._frozen.remove_unfinished()
        self._checkpoints.go_on_from(resumed, self.report)
        if job.lineage and not earlier:
            copy_best_checkpoints(job.lineage, state.setup, self._checkpoints, self.report)
        scores = corrected_scores(resumed.run_details, state.setup) if resumed else []
        for change in scores:
            self.report(Info(f"New scores cannot be compared with the earlier ones ({change})."))
        attempt = _attempt(
            resumed,
            group.size,
            here,
            earlier,
            changes=(*job.change_notes, *scores),
            code=code_path(job.recipe.code),
        )
        audits, since = attempt.audits, f"from step {state.step + 1} on"
        if resumed and (found := corrections_since(resumed, state)):
            audits = audits.not_exact(note := f"{since}, {' and '.join(found)}")
            self.report(Info(f"The run's arithmetic changes: {note}."))
        if self._findings:
            audits = audits.not_exact(note := f"{since}, {' and '.join(self._findings)}")
            self.report(Warned(f"Training goes on, but is not exact: {printable(note)}."))
        audits = audits.model_copy(update={"faults": (*audits.faults, *self._faults)})
        attempt = attempt.model_copy(update={"audits": audits})
        if earlier:
            lost = earlier.cost_of_restart(job.launched_at, attempt.elapsed_s)
            attempt = attempt.model_copy(update={"lost_s": round(lost, 3)})
        writer = self._run_writer(self._guard, self._checkpoints, self._frozen, resumed, attempt)
        group.gather((writer.attempt.number, audits))
        device = attempt.environment["device"]
        self.report(Started(state.step, state.setup.settings.max_steps, group.size, device))
        saver = ShardedSaver if state.is_sharded else ReplicatedSaver
        return saver(state, group, resumed, writer), audits

    def _follow(self) -> tuple[Saver, Audits]:
        state, group, resumed = self.state, self.group, self._resumed
        from_rank_0: Any = group.gather(None)[0]
        attempt, audits = from_rank_0
        if state.is_sharded:
            shard_writer = ShardWriter(self.run, state, group.rank, resumed, self.report)
            self.cleanup.enter_context(shard_writer)
            return ShardedSaver(state, group, resumed, shard_writer=shard_writer), audits
        if group.rank < group.size - 1:
            return ReplicatedSaver(state, group, resumed), audits
        take_over = functools.partial(self._take_over, self._frozen)
        standby = Standby(self.run, state, self._frozen, resumed, attempt, take_over)
        return ReplicatedSaver(state, group, resumed, standby=standby), audits

    def _choose(self) -> Checkpoint | None:
        """The newest checkpoint of which every worker can read what it needs."""
        if (revision := self.job.revision) and revision.roll_back:
            step = revision.roll_back.step
            return self._read_together(step) if step in self.run.checkpoints.steps() else None
        if self.group.rank:
            return self._read_as_told()

        def propose(step: int) -> Checkpoint:
            self.run.checkpoints.manifest(step)  # if it has none, nobody else need try
            self.group.gather(step)
            return self._read_together(step)

        checkpoint = self.run.checkpoints.load_newest_intact(self.report, load=propose)
        self.group.gather(None)  # which ends the others' loop in `_read_as_told`
        return checkpoint

    def _require_none_lost(self) -> None:
        if (step := self._earlier.checkpoint) is not None:
            raise UnbrokenError(
                f"The run had a checkpoint at step {step}, but {self.run.folder.show(CHECKPOINTS)} "
                "holds none now. Restore it, or train in a new --run-dir."
            )
        if self._leads:
            self.report(Info("The run has no checkpoint yet, so it starts again from step 0."))

    def _commit_first(self, lineage: Lineage) -> None:
        state, group, report = self.state, self.group, self.report
        if self._leads:
            self._checkpoints.go_on_from(None, report)
        group.gather(None)  # or that could clear away another worker's shard
        if self._leads:
            commit_first_checkpoint(lineage, state, group, self._checkpoints, self._frozen, report)
        elif state.is_sharded:
            contribute_first_shard(lineage, state, group, self.run)

    def _read_as_told(self) -> Checkpoint | None:
        """The other workers' side of `_choose`."""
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


def _load(checkpoint: Checkpoint, state: State) -> Manifest:
    state.load_details(checkpoint.manifest.run_details)
    state.load_state_dict(checkpoint.parts)
    details = checkpoint.manifest.run_details
    has_ended = is_out_of_patience(details.plateau, state.setup.settings)
    counts_afresh = has_outdated_score(details, state.setup) and not has_ended
    state.plateau = None if counts_afresh else details.plateau
    state.witness = checkpoint.manifest.run_details.witness
    return checkpoint.manifest


def _attempt(
    resumed: Manifest | None, workers: int, here: Provenance, earlier: Attempt, **more: Any
) -> Attempt:
    step = resumed.step if resumed else None
    more |= {"workers": workers, "audits": earlier.audits, **dict(here)}
    more |= {"elapsed_s": resumed.run_details.elapsed_s if resumed else 0, "noted_at": time.time()}
    return Attempt(checkpoint=step, from_step=step or 0, **more)
