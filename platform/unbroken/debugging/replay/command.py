"""`unbroken replay`: restore a checkpoint, and step to the wanted step with training's Stepper."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from unbroken.checkpointing.manifest import Manifest, Provenance
from unbroken.checkpointing.reader import Checkpoint
from unbroken.debugging.replay.log_check import LogCheck
from unbroken.debugging.replay.profile import check_trace_name, profiling
from unbroken.debugging.replay.step_probe import StepProbe
from unbroken.debugging.text import differences, say, warn
from unbroken.determinism.numerics import local_device, numerics
from unbroken.determinism.randomness import CPU
from unbroken.errors import DamageError, InputError, UnbrokenError
from unbroken.monitoring.events import EventSink
from unbroken.monitoring.progress_bar import Track, no_progress_bar
from unbroken.parallel.group import WorkerGroup
from unbroken.recipes.importer import own_imports
from unbroken.recipes.reference import RecipeReference
from unbroken.recipes.setup import Setup
from unbroken.run.choosing_code import recipe_to_read
from unbroken.run.layout import CODE
from unbroken.run.run import RunReader
from unbroken.run.stored_code import code_of_step, folder_of, is_same_code
from unbroken.settings.config import resolve
from unbroken.storage.folder import read_errors_as_input
from unbroken.storage.location import LocationLike
from unbroken.training.provenance import (
    corrections_since,
    provenance_of,
    require_same_data,
    require_same_settings,
)
from unbroken.training.state import State
from unbroken.training.step import Stepper
from unbroken.wording import counted, printable_lines

_FINITE_BUT_DIVERGED = (
    "This step is finite, but the evaluation after it was not. The evaluation ran the updated "
    "weights in eval mode, on the run's first batches."
)
_OTHER_CAUSES = (
    "the data or a library has changed since, or the recipe does not keep the promises, "
    "which `unbroken check` tests"
)


@own_imports()
def replay(
    location: LocationLike,
    step: int,
    changes: Mapping[str, Any],
    report: EventSink,
    *,
    anomaly: bool = False,
    debug_microbatch: int | None = None,
    trace: str | None = None,
    new_code: bool = False,
    track: Track = no_progress_bar,
) -> None:
    """Show `step`, which counts from 1. Then raise UnbrokenError if the log does not match.

    With `trace`, the step is profiled into that file instead of being shown.
    """
    if trace:
        check_trace_name(trace)
    run = RunReader(location)
    recipe = recipe_to_read(run, None, new_code, report, step)
    recipe_type = recipe.load()
    config = run.config(recipe_type.Options, changes)
    settings = config.settings
    if not 1 <= step <= settings.max_steps:
        raise InputError(f"There is no step {step}: the run has steps 1 to {settings.max_steps}.")
    with read_errors_as_input(run.folder):
        checkpoint = _checkpoint_before(step, run, report)
        manifest = checkpoint.manifest if checkpoint else run.checkpoints.newest_manifest()
        recorded, log = _recorded_provenance(run, manifest), run.read_log()
    device = CPU if recorded and recorded.environment["device"] == "cpu" else local_device()

    with numerics(settings, device):
        setup, group = Setup(recipe_type, config, device), WorkerGroup.single(device)
        _require_microbatch(debug_microbatch, setup, step)
        if manifest:  # against the stored settings, since `changes` may point to a copy of the data
            require_same_settings(manifest, resolve(recipe_type.Options, {}, run.record.settings))
        if recorded:
            require_same_data(recorded, provenance_of(setup), manifest.step if manifest else 0)
        caveats = _caveats(setup, recorded)
        caveats += _other_code(run, recipe, checkpoint.manifest.step + 1 if checkpoint else 1, step)
        state, origin = State(setup, group), "the initial weights"
        if manifest:
            caveats += (f"now {each}" for each in corrections_since(manifest, state))
            state.load_details(manifest.run_details)
        if checkpoint:
            state.load_state_dict(checkpoint.parts)
            origin = f"the checkpoint of step {state.step}"
        log_check = LogCheck(log, state.progress, step)
        del checkpoint, log  # both may be large

        say(report, f"Replaying {run.folder.show_relative()} from {origin} ({device}).")
        for caveat in caveats:
            warn(report, f"The bits may differ from the run's: {caveat}.")
        if log_check.logged_until < step:
            warn(report, f"The log ends before step {step}. The run may not have got that far.")
        with contextlib.closing(Stepper(state, group, log_check.last_step, report)) as stepper:
            replayed = _Replay(state, stepper, log_check, report, track)
            if trace:
                replayed.profile(step, trace)
            else:
                replayed.show(step, anomaly, debug_microbatch)

    if log_check.mismatch:
        finding = f"The replay differs from the run: {log_check.mismatch}."
        cause = "; ".join(caveats) or _OTHER_CAUSES
        raise UnbrokenError(printable_lines(f"{finding} Likely cause: {cause}."))


@dataclass(frozen=True)
class _Replay:
    state: State
    stepper: Stepper
    log_check: LogCheck
    report: EventSink
    track: Track

    def show(self, step: int, anomaly: bool, debug_microbatch: int | None) -> None:
        self._run_to(step - 1)
        if debug_microbatch is not None and self.log_check.rows:
            self._report_confirmation()
        examples = [r.indices.tolist() for r in self.stepper.feed.requests(step - 1)]
        probe = StepProbe(self.state, examples, self.report, anomaly, debug_microbatch)
        # Hooks and pdb need eager mode, whose bits may differ from the compiled run's log.
        eager = self.state.setup.settings.compile and (anomaly or debug_microbatch is not None)
        with torch.compiler.set_stance("force_eager") if eager else contextlib.nullcontext():
            result = self.stepper.step(probe)
        if not eager:
            self.log_check.add(result)
        epoch, batch = self.state.setup.data.order.position(step - 1)
        heading = f"Step {step} (epoch {epoch + 1}, batch {batch + 1})"
        say(self.report, "", heading, *probe.describe(), "")
        if step == self.log_check.diverged_at and not result.skipped:
            say(self.report, _FINITE_BUT_DIVERGED)

        if eager:
            say(self.report, f"Step {step} ran without torch.compile, so its last bits may differ.")
        elif not self.log_check.mismatch:
            self._run_to(self.log_check.last_step)
        self._report_confirmation(step)

    def profile(self, step: int, trace: str) -> None:
        if self.state.step == step - 1:
            warn(self.report, f"Step {step} is this process's first, so it includes the start-up.")
        self._run_to(step - 1)
        with profiling(self.state.setup.device, trace, self.report):
            result = self.stepper.step()
        self.log_check.add(result)
        if not self.log_check.mismatch:
            self._run_to(self.log_check.last_step)
        self._report_confirmation(step)

    def _run_to(self, last: int) -> None:
        steps = range(self.state.step + 1, last + 1)
        if not steps:
            return
        with self.track(f"Replaying to step {last}", len(steps)) as advance:
            for step in steps:
                matched_so_far = not self.log_check.mismatch
                self.log_check.add(self.stepper.step())
                if matched_so_far and (mismatch := self.log_check.mismatch) and step < last:
                    warn(self.report, f"The replay no longer matches the run: {mismatch}.")
                advance(1)

    def _report_confirmation(self, step: int = 0) -> None:
        until, rows = self.log_check.confirmed_until, counted(self.log_check.rows, "row")
        if self.log_check.mismatch:
            return
        if until is None:
            say(self.report, "Not confirmed: the log has no loss for the replayed steps.")
            return
        text = f"The logged values match bit for bit: {rows}, up to step {until}."
        say(self.report, f"{text} None covers step {step}." if until < step else text)


def _checkpoint_before(step: int, run: RunReader, report: EventSink) -> Checkpoint | None:
    """The nearest undamaged checkpoint, or None to start from freshly built initial weights."""
    reader = run.checkpoints
    for earlier in reversed([found for found in reader.folders() if found < step]):
        try:
            if checkpoint := reader.unless_pruned(reader.load, earlier):
                return checkpoint
        except DamageError as error:
            warn(report, f"Damaged checkpoint: {error}. Starting further back.")
    if run.record.lineage:
        later = next((found for found in reader.steps() if found >= step), None)
        advice = "" if later is None else f" The first step that can be replayed is {later + 1}."
        raise InputError(
            "The run started from existing weights, and has no whole checkpoint "
            f"before step {step}.{advice}"
        )
    return None


def _require_microbatch(microbatch: int | None, setup: Setup, step: int) -> None:
    count = len(setup.data.order.cut(step - 1)[0])
    if microbatch is not None and not 0 <= microbatch < count:
        known = f"microbatches 0 to {count - 1}" if count > 1 else "only microbatch 0"
        raise InputError(f"There is no microbatch {microbatch}: step {step} has {known}.")


def _recorded_provenance(run: RunReader, manifest: Manifest | None) -> Provenance | None:
    """The run's data and machine. Before its first checkpoint, only attempts record them."""
    if manifest:
        return manifest.details
    return next(filter(None, (attempt.provenance for attempt in reversed(run.attempts()))), None)


def _caveats(setup: Setup, recorded: Provenance | None) -> list[str]:
    """The known reasons why the replay may not give the run's bits."""
    changed = differences(recorded.machine, provenance_of(setup).machine) if recorded else {}
    found = [f"{key} was {old}, and is {new} here" for key, (old, new) in changed.items()]
    if not setup.settings.deterministic:
        found.append("the run has deterministic=false")
    return found


def _other_code(run: RunReader, recipe: RecipeReference, first: int, last: int) -> list[str]:
    """A caveat if these steps were trained with other code than the replay has."""
    attempts, stored = run.attempts(), run.folder.list(CODE).items()
    paths = {code_of_step(attempts, step) for step in (first, last)}
    if None in paths:  # the run does not say, so it may be any version
        paths = {
            f"{CODE}/{name}" for name, entry in stored if not (entry.is_folder or name[0] == ".")
        }
    others = sorted(folder_of(path) for path in paths if path and not is_same_code(path, recipe))
    return [f"the steps may have been trained with {' or '.join(others)}"] if others else []
