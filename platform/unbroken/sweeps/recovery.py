"""Rebuilding a sweep's lost records from the runs of its trials."""

import contextlib
import dataclasses
from collections.abc import Container

from unbroken.errors import InputError
from unbroken.interop.init_from.lineage import Lineage
from unbroken.migrations.defaults import former_defaults_in
from unbroken.monitoring.events import EventSink, Warned, ignore
from unbroken.run.record import RunRecord
from unbroken.run.run import RunReader
from unbroken.settings.changes import refused_by_checkpoint
from unbroken.settings.course import Position
from unbroken.storage.folder import Folder
from unbroken.sweeps.damage import started_trials
from unbroken.sweeps.plan import SweepPlan
from unbroken.sweeps.records import (
    SWEEP_RECORD,
    Trial,
    TrialStore,
    ledger_path,
    read_trials,
    trial_path,
)
from unbroken.sweeps.scoring import recall_variants
from unbroken.sweeps.variants import Values


def match_trials(folder: Folder, plan: SweepPlan) -> SweepPlan:
    """Without sweep.json: adapt the plan to the stored trials, or refuse if they are another's."""
    trials = read_trials(folder, ignore)
    for number in sorted({*started_trials(folder), *trials}):
        record = _record(folder, number, plan)
        if record:
            plan = plan.keeping(former_defaults_in(record.settings))
        if record and not any(axis.key == "microbatches" for axis in plan.axes):
            fixed = {"microbatches": record.settings["microbatches"]} | plan.fixed
            plan = dataclasses.replace(plan, fixed=fixed)  # its default is the worker count
        if record and record.lineage and plan.init and not plan.lineage:
            plan = dataclasses.replace(plan, lineage=Lineage.from_stored(record.lineage))
        if difference := _difference(plan, number, trials.get(number), record):
            raise InputError(
                f"{folder.show(SWEEP_RECORD)} is damaged or missing, and this command did not "
                f"make trial {number} ({difference}). Give the space and settings that began the "
                "sweep, or choose another --run-dir."
            )
    return plan


def _difference(
    plan: SweepPlan, number: int, trial: Trial | None, record: RunRecord | None
) -> object:
    if record and record.recipe["class_name"] != plan.recipe.class_name:
        return f"it is a run of {record.recipe['class_name']}"
    keys = [axis.key for axis in plan.axes]
    if trial:
        values = trial.values
    elif record:
        values = _values_of(record, plan, number)
    else:
        return None
    is_drawn = plan.space.search == "optuna" or number > len(plan.trainings)
    has_keys = {*keys} <= values.keys() <= {*keys, plan.changes_key}
    if not (has_keys and (is_drawn or values in plan.trainings)):
        return f"it has {values}"
    if trial and not trial.rungs.keys() <= {*plan.rungs()}:
        return "it was judged at other steps"
    config = plan.config(values)
    if record is None:
        return None
    if (max_steps := record.settings["max_steps"]) != config.settings.max_steps:
        return f"it has max_steps={max_steps}"
    return next(iter(refused_by_checkpoint(record.settings, config, Position(max_steps))), None)


def restore_ledger(folder: Folder, plan: SweepPlan, store: TrialStore, report: EventSink) -> None:
    """Record again each trial that has only its run, with the scores of the rungs that it passed.

    It counts as unfinished, so the sweep takes it up, and finds in its checkpoint how it ended.
    """
    for number in sorted({*started_trials(folder)} - store.trials().keys()):
        if not (record := _record(folder, number, plan)):
            continue
        run = RunReader(folder.child(trial_path(number)))
        saved = max(run.checkpoints.steps(), default=0)
        passed = {rung for rung in plan.rungs() if rung < saved}
        lines = run.read_log().after(0) if passed else ()
        rows = (line.row() for line in lines if line.event == "validation" and line.step in passed)
        rungs = {
            row["step"]: plan.best_of(recall_variants(run, row["step"], row, plan.rung_variants))
            for row in rows
            if row
        }
        store.save(Trial(number=number, values=_values_of(record, plan, number), rungs=rungs))
        report(Warned(f"{folder.show(ledger_path(number))} is written again from its trial's run."))


def values_of_runs(folder: Folder, plan: SweepPlan, but: Container[int]) -> dict[int, Values]:
    numbers = (number for number in started_trials(folder) if number not in but)
    records = {number: _record(folder, number, plan) for number in numbers}
    return {n: _values_of(record, plan, n) for n, record in records.items() if record}


def first_settings(folder: Folder, plan: SweepPlan) -> Values:
    """Those of the first trial that has a run."""
    records = (_record(folder, number, plan) for number in started_trials(folder))
    return next((dict(record.settings) for record in records if record), {})


def _values_of(record: RunRecord, plan: SweepPlan, number: int) -> Values:
    is_replacement = plan.space.search == "pbt" and number > len(plan.trainings)
    keys = [*(axis.key for axis in plan.axes), *[plan.changes_key] * is_replacement]
    return {key: record.settings[key] for key in keys if key in record.settings}


def _record(folder: Folder, number: int, plan: SweepPlan) -> RunRecord | None:
    with contextlib.suppress(InputError):  # the trial fails with that message when it runs
        return RunReader(folder.child(trial_path(number))).read_record(plan.recipe)
    return None
