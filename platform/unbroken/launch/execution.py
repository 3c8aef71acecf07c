"""Carrying out a plan: own the run directory, run the workers, and say how it ended."""

import contextlib
import dataclasses
import math
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NoReturn

import unbroken
from unbroken.checkpointing.metrics import require_direction
from unbroken.errors import DivergedError, InputError, UnbrokenError
from unbroken.launch.dry_run import dry_run
from unbroken.launch.effect import require_effect
from unbroken.launch.launcher import Launcher, run_as_driver
from unbroken.launch.options import LaunchOptions
from unbroken.launch.owner import own_until_stopped
from unbroken.launch.plan import Plan, is_last, using_storage
from unbroken.launch.signals import StopFlag
from unbroken.monitoring.events import Event, EventSink, Info, Outcome, Started, Stepped, Warned
from unbroken.run.discard import delete_own_files, discard, is_refused_untrained
from unbroken.run.layout import RECORD, absent_folders, next_numbered, remove_if_empty
from unbroken.run.ownership import as_owner, own
from unbroken.run.previews import stored_previews
from unbroken.run.record import record_files
from unbroken.run.revision import JOURNAL, Revision
from unbroken.run.rollback import RollBack, is_under_way
from unbroken.run.run import RunReader
from unbroken.run.stop_request import ASKED
from unbroken.run.stored_code import code_notes
from unbroken.settings.changes import is_free
from unbroken.storage import open_folder
from unbroken.storage.folder import Folder
from unbroken.tracking.following import following
from unbroken.tracking.tracker import require_installed
from unbroken.worker.job import Job
from unbroken.worker.training_function import run_job

_FIRST_STEPS = 10  # a new run that is refused later than this keeps its logs


@dataclass(frozen=True)
class Result:
    """How `train` or `resume` ended. `metrics` are those of `step`, if it was validated.

    `dry_run` holds what a dry run printed: `settings`, `data`, `workers`, `weights`,
    `trainable_weights`, and in bytes `peak_memory`, `peak_gpu_memory` and `checkpoint_size`.
    """

    run_dir: str
    status: Literal["finished", "stopped", "dry run"]
    step: int
    metrics: dict[str, float]
    dry_run: dict[str, Any] | None = None

    def _repr_html_(self) -> str | None:
        return None if self.dry_run else unbroken.open_run(self.run_dir)._repr_html_()


def launch(
    make_plan: Callable[[int], Plan],
    options: LaunchOptions,
    report: EventSink,
    run_dir: Folder | None,
    is_dry: bool = False,
) -> Result:
    """`train` and `resume`: plan, execute while listening for stop signals, and say how it ended.

    `make_plan` takes the number of workers, which is a new run's default for `microbatches`.
    """

    def command(launcher: Launcher, workers: int) -> Result:
        plan = make_plan(workers)
        require_direction(plan.config.settings, plan.record.settings if plan.record else {})
        require_effect(plan)
        require_installed(plan.config.settings.trackers or ())
        stop_flag = StopFlag(options.stop_after)
        with stop_flag.listening():
            if is_dry:
                facts = dry_run(plan, launcher, report, stop_flag)
                return Result(str(run_dir or ""), "dry run", plan.saved_step, {}, facts)
            folder, outcome = execute_plan(plan, launcher, options.stop_at, report, stop_flag)
        return _report_outcome(outcome, folder, launcher.options, report)

    return run_as_driver(command, options, run_dir, report)


def execute_plan(
    plan: Plan,
    launcher: Launcher,
    stop_at: int | None,
    report: EventSink,
    stop_flag: StopFlag,
    is_trial: bool = False,
) -> tuple[Folder, Outcome]:
    """Execute the plan. A launch that writes nothing leaves no empty folders behind.

    A trial is not announced or sent to trackers here, since its sweep does both.
    """
    absent = absent_folders(plan.folder or open_folder("runs"))
    with using_storage(plan.folder or "./runs"):
        folder = plan.folder or next_numbered(plan.recipe.name)
        outcome = _already_done(plan, folder, stop_at)
    if outcome and not is_trial:
        for warning in plan.warnings:
            report(Warned(warning))
        report(Info("The run is finished already."))
    elif not is_trial:
        report(Info(f"Run directory: {folder.show_relative()}"))
    trackers = () if is_trial else plan.config.settings.trackers or ()

    def start_workers(job: Job, report: EventSink) -> Outcome:
        def report_and_follow(event: Event) -> None:
            if isinstance(event, Started):  # the command is committed, and not refused
                send_to_trackers(folder, True)
            report(event)

        job = dataclasses.replace(job, inexact=launcher.options.inexact)
        return launcher.train(run_job, job, plan.config, report_and_follow, stop_flag)

    try:
        with following(trackers, folder, report, stop_flag) as send_to_trackers:
            if outcome:
                send_to_trackers(folder, False)  # as a run that has ended
                return folder, outcome
            tries_out = not is_trial  # a sweep's legs are many, and it has checked them itself
            return folder, _own_and_run(
                plan,
                folder,
                stop_at,
                report,
                start_workers,
                tries_out,
                None if is_trial else stop_flag,
            )
    finally:
        remove_if_empty(absent if plan.folder else [Path(folder.location), *absent])


def _already_done(plan: Plan, folder: Folder, stop_at: int | None) -> Outcome | None:
    """The outcome of a run that has nothing left to do, so that no workers need to start."""
    run = RunReader(folder)
    newest = run.checkpoints.newest_manifest() if plan.record else None
    if plan.roll_back_to is not None and stop_at is not None and stop_at < plan.roll_back_to:
        raise InputError(f"Step {plan.roll_back_to} is past --stop-at {stop_at}.")
    if newest is None or (plan.roll_back_to is not None and RollBack.to(run, plan.roll_back_to)):
        return None
    is_past = stop_at is not None and stop_at < newest.step
    if is_last(newest, plan.config):
        is_done = not (plan.differences or plan.mends) and run.last_attempt().status == "finished"
        if is_done and run.checkpoints.is_whole(newest.step):
            metrics = newest.run_details.metrics.items()
            finite_or_nan = {name: math.nan if value is None else value for name, value in metrics}
            return Outcome("finished", newest.step, metrics=finite_or_nan)
    elif is_past and run.checkpoints.is_whole(newest.step):
        raise InputError(f"The run is at step {newest.step}, past --stop-at {stop_at}.")
    return None


@contextlib.contextmanager
def owning(plan: Plan, folder: Folder, stop_flag: StopFlag | None = None) -> Iterator[str]:
    """Own the run, which must still be as the plan found it. Yields the launch's ticket."""
    with contextlib.ExitStack() as stack:
        with using_storage(folder):
            ownership = own_until_stopped(folder, stop_flag) if stop_flag else own(folder)
            ticket, run = stack.enter_context(ownership), RunReader(folder)
            affects_weights = not all(
                is_free(change.key, plan.config.options) for change in plan.differences
            )
            has_moved = affects_weights and run.checkpoints.newest_step() != plan.saved_step
            has_moved |= bool(plan.replaces) and not is_refused_untrained(run)
            expected = plan.record or plan.replaces
            if has_moved or folder.stamp(JOURNAL) or run.read_record(plan.recipe) != expected:
                raise InputError(f"Another command has just changed {folder}. Try again.")
        yield ticket


def revision_of(plan: Plan, folder: Folder) -> Revision:
    lineage = plan.lineage.stored() if plan.lineage else None
    history = {"planned_changes": plan.planned_changes, "last_change": plan.last_change}
    files = record_files(plan.recipe, plan.config.values(), lineage, **history)
    is_rebuilt = bool(plan.record and plan.record.is_rebuilt)
    with using_storage(folder):
        return Revision.of(folder, files, plan.roll_back_to, is_rebuilt)


def record_plan(plan: Plan, folder: Folder, ticket: str, report: EventSink) -> None:
    """Commit it without a try-out."""
    with using_storage(folder):
        revision_of(plan, folder).commit(folder, ticket, report)


def _own_and_run(
    plan: Plan,
    folder: Folder,
    stop_at: int | None,
    report: EventSink,
    start_workers: Callable[[Job, EventSink], Outcome],
    tries_out: bool,
    stop_flag: StopFlag | None,
) -> Outcome:
    steps, changes = 0, tuple(map(str, plan.differences))
    changes += code_notes(plan.record.code if plan.record else None, plan.recipe)
    unsaid = [Info(f"Changed {change}") for change in changes]

    def report_and_note_steps(event: Event) -> None:
        nonlocal steps
        if isinstance(event, Stepped):
            steps = max(steps, event.step - (plan.lineage.first_step if plan.lineage else 0))
        while unsaid and isinstance(event, Started):  # by then they are committed
            report(unsaid.pop(0))
        report(event)

    with owning(plan, folder, stop_flag) as ticket:
        try:
            for warning in plan.warnings:
                report(Warned(warning))
            if plan.replaces:
                with using_storage(folder):
                    delete_own_files(folder)
            revision = _unless_repeated(revision_of(plan, folder), folder, stop_at, report)
            # A new run is discarded if it is refused, so only one that has begun needs a try-out.
            tries_out &= revision.alters_the_run and _has_begun(plan, folder)
            if not tries_out:
                with using_storage(folder):
                    revision.commit(folder, ticket, report)
            job = replace(
                plan.job(folder, ticket),
                stop_at=stop_at,
                change_notes=changes,
                revision=revision if tries_out else None,
            )
            outcome = start_workers(job, report_and_note_steps)
        except Exception as error:
            is_early = steps <= (_FIRST_STEPS if isinstance(error, InputError) else 0)
            if plan.is_first_start and is_early:
                _discard_unless_trained(plan, folder, ticket)
            raise
        if tries_out and revision.is_due(folder):
            _end_undone(outcome, report)
        return outcome


def _unless_repeated(
    revision: Revision, folder: Folder, stop_at: int | None, report: EventSink
) -> Revision:
    """A --from-step that was interrupted goes on when it is repeated, as a scheduler does."""
    if not revision.roll_back or RECORD in revision.files:
        return revision
    run, step = RunReader(folder), revision.roll_back.step
    with using_storage(folder):
        is_past = stop_at is not None and stop_at < run.checkpoints.newest_step()
        if is_past or not is_under_way(run, step):
            return revision
    report(Info(f"The run has gone back to step {step} already, and was interrupted. It goes on."))
    return dataclasses.replace(revision, roll_back=None)


def _has_begun(plan: Plan, folder: Folder) -> bool:
    """After --init-from, a run begins with the checkpoint that its workers make."""
    return bool(plan.record and (not plan.lineage or RunReader(folder).checkpoints.steps()))


def _discard_unless_trained(plan: Plan, folder: Folder, ticket: str) -> None:
    """So that nothing blocks the corrected command."""
    first = plan.lineage.first_step if plan.lineage else 0
    with contextlib.suppress(OSError, UnbrokenError), as_owner(folder, ticket):
        if max(RunReader(folder).checkpoints.steps(), default=0) <= first:
            discard(folder, plan.recipe.code)


def _end_undone(outcome: Outcome, report: EventSink) -> NoReturn:
    text = f"Stopped ({outcome.reason}) before anything was changed. Repeat the command."
    if not outcome.signal:
        raise UnbrokenError(text)
    report(Info(text))
    raise SystemExit(128 + outcome.signal)


def _report_outcome(
    outcome: Outcome, folder: Folder, options: LaunchOptions, report: EventSink
) -> Result:
    place = folder.show_relative()
    if outcome.status == "diverged":
        raise DivergedError(
            f"The run diverged: {outcome.reason}. Its logs and checkpoints are in {place}. "
            f"To see why:\nunbroken replay {shlex.quote(place)} --step {outcome.first_bad_step}"
        )
    if outcome.status == "finished":
        why = f" ({outcome.reason})" if outcome.reason else ""
        report(Info(f"Finished at step {outcome.step}{why}. Results are in {place}"))
        if previews := stored_previews(folder):
            report(Info(f"Samples: {folder.show_relative(previews[max(previews)][0])}"))
    else:
        arguments = shlex.join([place, *options.placement_flags()])
        report(Info(f"Stopped at step {outcome.step} ({outcome.reason}). Results are in {place}"))
        report(Info(f"Resume with: unbroken resume {arguments}"))
    if outcome.signal:
        raise SystemExit(128 + outcome.signal)
    if outcome.reason == ASKED.reason:  # a script must not go on with a half-trained run
        raise SystemExit(0)
    return Result(str(folder), outcome.status, outcome.step, outcome.metrics)
