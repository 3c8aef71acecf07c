"""Training one leg of a trial: take over the steps that a relative has done, and go on to the rung.

Resuming is exact, so neither the branching nor the stop at a rung changes a bit.
"""

import dataclasses
from typing import Any

from unbroken.checkpointing.metrics import known_mode
from unbroken.errors import DamageError, InputError
from unbroken.interop.init_from.lineage import Lineage
from unbroken.launch.execution import execute_plan, owning, record_plan
from unbroken.launch.launcher import Launcher
from unbroken.launch.plan import Plan, is_last, plan_train
from unbroken.launch.signals import StopFlag
from unbroken.monitoring.events import AT_STEP, EventSink, Warned
from unbroken.recipes.reference import RecipeReference
from unbroken.run.branch import take_steps
from unbroken.run.citation import cited_run
from unbroken.run.ownership import as_owner
from unbroken.run.run import RunReader
from unbroken.run.stored_code import is_same_code
from unbroken.settings.config import resolve
from unbroken.settings.course import shared_steps
from unbroken.storage.folder import Folder
from unbroken.sweeps.records import trial_path
from unbroken.sweeps.scoring import ScoringInterrupted, score_variants
from unbroken.sweeps.tree import settings_read_by, trial_course
from unbroken.sweeps.trial_manager import Leg


def train_leg(
    leg: Leg,
    sweep: Folder,
    recipe: RecipeReference,
    lineage: Lineage | None,
    launcher: Launcher,
    report: EventSink,
    stop_flag: StopFlag,
) -> dict[str, Any]:
    """Returns the update for the trial's record."""
    run = RunReader(sweep.child(trial_path(leg.number)))
    recipe = dataclasses.replace(recipe, loaded=recipe.load())
    if leg.ended_at:
        update: dict[str, Any] = {"status": "finished", "step": leg.ended_at}
        run = cited_run(run.folder)
    else:
        update = _train(leg, run, sweep, recipe, lineage, launcher, report, stop_flag)
    if update["status"] not in ("finished", "at rung"):
        return update
    variants = leg.variants if update["status"] == "finished" else leg.rung_variants
    try:
        scored = score_variants(
            run, recipe, leg.settings, update["step"], variants, launcher, report, stop_flag
        )
    except ScoringInterrupted:
        return {"status": "interrupted"}
    return update | {"scored": scored}


def _train(
    leg: Leg,
    run: RunReader,
    sweep: Folder,
    recipe: RecipeReference,
    lineage: Lineage | None,
    launcher: Launcher,
    report: EventSink,
    stop_flag: StopFlag,
) -> dict[str, Any]:
    def make_plan() -> Plan:
        plan = plan_train(recipe, leg.settings, run.folder, None, is_trial=True)
        return dataclasses.replace(
            plan,
            lineage=plan.lineage or lineage,
            kept_steps=leg.kept_steps,
            first_trial=sweep.child(trial_path(1)).location,
            chosen=plan.chosen if leg.has_chosen_cut else plan.chosen - {"microbatches"},
            # The driver cannot check the name if the recipe runs only on a trial's hardware.
            sweep_metric=None if known_mode(leg.metric) else leg.metric,
        )

    plan = make_plan()
    if leg.source and _branch(plan, run, sweep, *leg.source, report):
        plan = make_plan()
    newest = run.checkpoints.newest_manifest() if plan.roll_back_to is None else None
    is_there = newest and newest.step == leg.rung and newest.run_details.metrics
    status = "at rung"
    if not (newest and is_there) or is_last(newest, plan.config):
        _, outcome = execute_plan(plan, launcher, leg.rung, report, stop_flag, is_trial=True)
        if outcome.status == "diverged":
            return {"status": "diverged", "step": outcome.step, "error": outcome.reason}
        if outcome.status == "stopped" and outcome.reason != AT_STEP.reason:
            return {"status": "interrupted"}
        newest = run.checkpoints.newest_manifest()
        status = "finished" if outcome.status == "finished" else status
    assert newest
    return {"status": status, "step": newest.step, "metrics": newest.run_details.metrics}


def _branch(
    plan: Plan, run: RunReader, sweep: Folder, parent: int, step: int, report: EventSink
) -> bool:
    """Returns whether it did. If anything is amiss, the trial trains those steps itself."""
    source = RunReader(sweep.child(trial_path(parent)))
    if step <= (plan.saved_step if plan.roll_back_to is None else plan.roll_back_to):
        return False
    try:
        if not _begins_alike(plan, source, step):
            return False
    except (DamageError, InputError) as error:
        report(Warned(f"It cannot take over step {step} from trial {parent}: {error}"))
        return False
    with owning(plan, run.folder) as ticket:
        record_plan(plan, run.folder, ticket, report)
        with as_owner(run.folder, ticket):
            reason = f"took over the steps of trial {parent}"
            take_steps(run, source, step, plan.config, reason)
    return True


def _begins_alike(plan: Plan, source: RunReader, step: int) -> bool:
    """Judged by the checkpoint's own settings, since those of its run may have changed since."""
    recipe_type, ours = plan.recipe.load(), plan.config.values()
    details = source.checkpoints.verify(step).run_details
    harmless = {key: ours[key] for key in ("val_extra_steps", plan.config.key("trackers"))}
    theirs = resolve(recipe_type.Options, details.settings, harmless)
    read = settings_read_by(recipe_type, details.settings_read)
    shared = shared_steps(trial_course(plan.config, read), trial_course(theirs, read))
    return shared >= step and is_same_code(source.record.code, plan.recipe)
