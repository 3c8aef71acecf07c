"""`unbroken replay`: one step of a run again, in this process, through the run's own Stepper."""

import contextlib
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from unbroken.batches.pieces import piece_count
from unbroken.checkpointing.manifest import Manifest
from unbroken.checkpointing.shelf import Checkpoint, Shelf
from unbroken.debugging.closeup import Closeup
from unbroken.debugging.confirmation import Confirmation
from unbroken.debugging.diff import differences
from unbroken.debugging.logs import LogLines
from unbroken.debugging.shelves import readable, was_pruned
from unbroken.debugging.text import say
from unbroken.errors import DamageError, InputError, UnbrokenError
from unbroken.events import Event, Report, Started, Stepped, Warned
from unbroken.inspection.stored_run import StoredRun
from unbroken.launching.display import Display
from unbroken.launching.launch import shown
from unbroken.launching.plan import newest_manifest
from unbroken.randomness import CPU
from unbroken.recipes.recipe import instantiate
from unbroken.reduction.team import Team
from unbroken.rundir.directory import CODE, RunRecord, code_path
from unbroken.settings.config import resolve
from unbroken.storage import Location
from unbroken.training.arithmetic import arithmetic, local_device
from unbroken.training.compatibility import Facts, check_checkpoint, facts_here
from unbroken.training.job import Worker
from unbroken.training.progress import StepResult
from unbroken.training.state import Data, State
from unbroken.training.step import Stepper
from unbroken.wording import counted, printable_lines

_QUIET_SECONDS = 1.0
_FINITE_BUT_DIVERGED = (
    "This step is finite, but the evaluation after it was not. That ran the updated weights in "
    "eval mode, on the run's first batches."
)
_UNKNOWN = (
    "the code or the data has changed since, or the recipe does not keep the promises, "
    "which `unbroken check` tests"
)


class ReplayDisplay(Display):
    """A replay says for itself where it starts, and a short one needs no progress bar."""

    def _show(self, event: Event) -> None:
        if isinstance(event, Started):
            self._max_steps, self._first = event.max_steps, None
            self._next_draw = time.monotonic() + _QUIET_SECONDS
        else:
            super()._show(event)


def replay(
    location: Location,
    step: int,
    changes: Mapping[str, Any],
    report: Report,
    *,
    anomaly: bool = False,
    debug_piece: int | None = None,
) -> None:
    """Show `step`, which counts from 1. Raises UnbrokenError at the end if the log was not met."""
    # The data may lie elsewhere on this machine. Its size and fingerprint are checked below.
    run = StoredRun.open(location, {k: v for k, v in changes.items() if k != "data"})
    config = resolve(run.recipe_type.Options, run.config.values(), changes)
    settings = config.settings
    if not 1 <= step <= settings.max_steps:
        raise InputError(f"There is no step {step}: the run's are 1 to {settings.max_steps}.")
    with readable(run.folder):
        checkpoint = _checkpoint_before(step, run, report)
        witness = checkpoint.manifest if checkpoint else newest_manifest(run.folder)
        log = LogLines(run.folder)
    was_on_cpu = witness and witness.details["environment"]["device"] == "cpu"
    device = CPU if was_on_cpu else local_device()

    with arithmetic(settings, device):
        recipe = instantiate(run.recipe_type, config, device)
        data, team = Data(recipe), Team(0, 1, device)
        _require_piece(debug_piece, data, step, settings.microbatches)
        doubts = _doubts(run, witness, facts_here(data, device))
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
            _Replay(state, data, stepper, confirmation, report).show(step, anomaly, debug_piece)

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
        self.report(Started(self.state.progress.step, last, 1, ""))
        while self.state.progress.step < last:
            was_met = not self.confirmation.mismatch
            loss = self._advance().values["loss"]
            if was_met and self.confirmation.mismatch and self.state.progress.step < last:
                self.report(Warned(f"The replay has left the run: {self.confirmation.mismatch}."))
            self.report(Stepped(self.state.progress.step, loss))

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
        say(self.report, f"The logged losses are met bit for bit: {extent}")


def _checkpoint_before(step: int, run: StoredRun, report: Report) -> Checkpoint | None:
    """The nearest whole one, or None where the initial weights can be built again."""
    shelf = Shelf(run.folder)
    for earlier in reversed([found for found in shelf.folders() if found < step]):
        try:
            return shelf.load(earlier)
        except DamageError as error:
            if not was_pruned(shelf, earlier):
                report(
                    Warned(printable_lines(f"Damaged checkpoint: {error}. Starting further back."))
                )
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


def _doubts(run: StoredRun, witness: Manifest | None, here: Facts) -> list[str]:
    """Known reasons why the bits might differ from the run's. Other data is an error."""
    doubts = []
    if witness:
        check_checkpoint(witness, run.config, here, lambda _: None)
        unlike = differences(witness.details["environment"], here["environment"])
        doubts += [f"{key} was {old}, and is {new} here" for key, (old, new) in unlike.items()]
    recipe, _ = RunRecord.require(run.folder).find_recipe(run.folder)
    versions = [f"{CODE}/{name}" for name in sorted(run.folder.list(CODE)) if name[0] != "."]
    if recipe.source and (others := [path for path in versions if path != code_path(recipe)]):
        doubts.append(f"{recipe.target} has been edited (the run was trained with {others[0]})")
    if not run.config.settings.deterministic:
        doubts.append("the run has deterministic=false")
    return doubts
