"""`unbroken replay`: one step of a run again, in this process, through the run's own Stepper."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from unbroken.batches.pieces import piece_count
from unbroken.checkpointing.shelf import Checkpoint, Shelf
from unbroken.debugging.closeup import Closeup
from unbroken.debugging.confirmation import Confirmation
from unbroken.debugging.logs import LogLines
from unbroken.debugging.provenance import any_witness, doubts_about, open_with_stored_code
from unbroken.debugging.text import say
from unbroken.errors import DamageError, InputError, UnbrokenError
from unbroken.events import Report, Warned
from unbroken.inspection.stored_run import StoredRun
from unbroken.launching.launch import shown
from unbroken.progress_bar import Track, no_progress_bar
from unbroken.randomness import CPU
from unbroken.recipes.recipe import instantiate
from unbroken.reduction.team import Team
from unbroken.rundir.directory import RunRecord
from unbroken.rundir.reading import readable
from unbroken.settings.config import resolve
from unbroken.storage import Location
from unbroken.training.arithmetic import arithmetic, local_device
from unbroken.training.compatibility import facts_here
from unbroken.training.job import Worker
from unbroken.training.progress import StepResult
from unbroken.training.state import Data, State
from unbroken.training.step import Stepper
from unbroken.wording import counted, printable_lines

_FINITE_BUT_DIVERGED = (
    "This step is finite, but the evaluation after it was not. That ran the updated weights in "
    "eval mode, on the run's first batches."
)
_UNKNOWN = (
    "the code or the data has changed since, or the recipe does not keep the promises, "
    "which `unbroken check` tests"
)


def replay(
    location: Location,
    step: int,
    changes: Mapping[str, Any],
    report: Report,
    *,
    anomaly: bool = False,
    debug_piece: int | None = None,
    stored_code: bool = False,
    track: Track = no_progress_bar,
) -> None:
    """Show `step`, which counts from 1. Raises UnbrokenError at the end if the log was not met."""
    # The data may lie elsewhere on this machine. Its size and fingerprint are checked below.
    open_run = open_with_stored_code if stored_code else StoredRun.open
    run = open_run(location, {k: v for k, v in changes.items() if k != "data"})
    config = resolve(run.recipe_type.Options, run.config.values(), changes)
    settings = config.settings
    if not 1 <= step <= settings.max_steps:
        raise InputError(f"There is no step {step}: the run's are 1 to {settings.max_steps}.")
    with readable(run.folder):
        checkpoint = _checkpoint_before(step, run, report)
        witness = checkpoint.manifest if checkpoint else any_witness(run)
        log = LogLines(run.folder)
    was_on_cpu = witness and witness.details["environment"]["device"] == "cpu"
    device = CPU if was_on_cpu else local_device()

    with arithmetic(settings, device):
        recipe = instantiate(run.recipe_type, config, device)
        data, team = Data(recipe), Team(0, 1, device)
        _require_piece(debug_piece, data, step, settings.microbatches)
        doubts = doubts_about(run, witness, facts_here(data, device), stored_code)
        state, origin = State(recipe, team), "the initial weights"
        if checkpoint:
            state.load(checkpoint.parts)
            origin = f"the checkpoint of step {state.progress.step}"
        confirmation = Confirmation(log, state.progress, step)
        del checkpoint, log  # both may be large

        say(report, f"Replaying {shown(run.folder)} from {origin} ({device}).")
        for doubt in doubts:
            report(Warned(printable_lines(f"The bits may not be the run's: {doubt}.")))
        if confirmation.logged_until < step:
            report(Warned(f"The log ends before step {step}. The run may not have come so far."))
        worker = Worker(0, 1, device, report, lambda: None)
        stepper = Stepper(state, data, team, worker, confirmation.last_step)
        with contextlib.closing(stepper):
            replayed = _Replay(state, data, stepper, confirmation, report, track)
            replayed.show(step, anomaly, debug_piece)

    if confirmation.mismatch:
        finding = f"The replay is not the run: {confirmation.mismatch}."
        raise UnbrokenError(
            printable_lines(f"{finding} Likely cause: {'; '.join(doubts) or _UNKNOWN}.")
        )


@dataclass(frozen=True)
class _Replay:
    state: State
    data: Data
    stepper: Stepper
    confirmation: Confirmation
    report: Report
    track: Track

    def show(self, step: int, anomaly: bool, debug_piece: int | None) -> None:
        self._run_to(step - 1)
        if debug_piece is not None and self.confirmation.rows:
            self._tell_confirmed()
        examples = [r.indices.tolist() for r in self.stepper.requests(range(step - 1, step))]
        closeup = Closeup(self.state, examples, self.report, anomaly, debug_piece)
        # Compiled code runs no hooks and has no lines to stop at, and eager code has other bits.
        eager = self.state.recipe.settings.compile and (anomaly or debug_piece is not None)
        with torch.compiler.set_stance("force_eager") if eager else contextlib.nullcontext():
            result = self._advance(closeup, confirm=not eager)
        epoch, batch = divmod(step - 1, self.data.order.steps_per_epoch)
        heading = f"Step {step} (epoch {epoch + 1}, batch {batch + 1})"
        say(self.report, "", heading, *closeup.describe(result), "")
        if step == self.confirmation.diverged_at and not result.skipped:
            say(self.report, _FINITE_BUT_DIVERGED)

        if eager:
            say(self.report, f"Step {step} ran without torch.compile, so its last bits may differ.")
        elif not self.confirmation.mismatch:
            self._run_to(self.confirmation.last_step)
        self._tell_confirmed(step)

    def _run_to(self, last: int) -> None:
        steps = range(self.state.progress.step + 1, last + 1)
        if not steps:
            return
        with self.track(f"Replaying to step {last}", len(steps)) as advance:
            for step in steps:
                was_met = not self.confirmation.mismatch
                self._advance()
                if was_met and (mismatch := self.confirmation.mismatch) and step < last:
                    self.report(
                        Warned(printable_lines(f"The replay has left the run: {mismatch}."))
                    )
                advance(1)

    def _advance(self, closeup: Closeup | None = None, confirm: bool = True) -> StepResult:
        progress = self.state.progress
        result, _ = self.stepper.step(closeup)
        progress.advance(result, self.data.order.batch_length(progress.step))
        self.state.recipe.step = progress.step
        if confirm:
            self.confirmation.add(result)
        return result

    def _tell_confirmed(self, step: int = 0) -> None:
        until, rows = self.confirmation.confirmed_until, counted(self.confirmation.rows, "row")
        if self.confirmation.mismatch:
            return
        if until is None:
            say(self.report, "Not confirmed: the log has no loss for the replayed steps.")
            return
        extent = f"{rows}, up to step {until}." + f" None covers step {step}." * (until < step)
        say(self.report, f"The logged values are met bit for bit: {extent}")


def _checkpoint_before(step: int, run: StoredRun, report: Report) -> Checkpoint | None:
    """The nearest whole one, or None where the initial weights can be built again."""
    shelf = Shelf(run.folder)
    for earlier in reversed([found for found in shelf.folders() if found < step]):
        try:
            if checkpoint := shelf.unless_pruned(shelf.load, earlier):
                return checkpoint
        except DamageError as error:
            report(Warned(printable_lines(f"Damaged checkpoint: {error}. Starting further back.")))
    if RunRecord.require(run.folder).lineage:
        later = next((found for found in shelf.steps() if found >= step), None)
        advice = "" if later is None else f" The first step that can be replayed is {later + 1}."
        raise InputError(
            f"The run began with another's weights, and has no whole checkpoint before step {step}."
            + advice
        )
    return None


def _require_piece(piece: int | None, data: Data, step: int, microbatches: int) -> None:
    count = piece_count(data.order.batch_length(step - 1), data.order.batch_size, microbatches)
    if piece is not None and not 0 <= piece < count:
        known = f"microbatches 0 to {count - 1}" if count > 1 else "only microbatch 0"
        raise InputError(f"There is no microbatch {piece}: step {step} has {known}.")
