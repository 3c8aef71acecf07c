"""`unbroken sweep`: finds or creates the folder, runs the trials left, and writes the results."""

import contextlib
import dataclasses
import inspect
import re
import sys
from pathlib import Path
from typing import Any

from unbroken import __version__
from unbroken.errors import InputError, UnbrokenError
from unbroken.events import EventSink, Info, Warned, ignore
from unbroken.launching.on_ray.capacity import check_this_machine
from unbroken.launching.on_ray.connection import will_embed
from unbroken.launching.plan import using_storage
from unbroken.launching.signals import StopFlag
from unbroken.recipes.reference import recipe_names, source_digest
from unbroken.run import ownership
from unbroken.run.claims import forget_claims
from unbroken.run.layout import next_numbered, require_durable, require_vacant, set_aside
from unbroken.run.sealed import DamagedRecordError
from unbroken.settings.changes import Change, is_free
from unbroken.storage import open_folder
from unbroken.storage.folder import Folder
from unbroken.sweeps.checks import check_plan, ema_warning
from unbroken.sweeps.damage import deleted_trials
from unbroken.sweeps.display import SweepDisplay
from unbroken.sweeps.driver import run_trials
from unbroken.sweeps.formatting import print_table, show_rounded
from unbroken.sweeps.plan import SweepPlan
from unbroken.sweeps.records import (
    RESULTS,
    SWEEP_RECORD,
    SweepRecord,
    TrialStore,
    best_result,
    read_trials,
)
from unbroken.sweeps.recovery import match_trials, restore_ledger
from unbroken.sweeps.results import SweepResult, print_summary, rank_trials, write_results
from unbroken.sweeps.trial_manager import NO_METRIC, TrialManager

# A run may change these on resume, but a sweep may not, because they change the score.
_VALIDATION_KEYS = ("val_seed", "val_batch_size")


def list_trials(plan: SweepPlan) -> SweepResult:
    """The dry run."""
    display = SweepDisplay(plan)
    check_plan(plan, can_load_data=will_embed(None))
    _print_plan(plan, display)
    if plan.space.search == "optuna":
        print_table(["key", "from"], [[axis.key, axis.describe()] for axis in plan.axes])
    else:
        keys = [axis.key for axis in plan.axes]
        numbered = enumerate(plan.trainings, start=1)
        rows = ([str(n), *(show_rounded(values[k]) for k in keys)] for n, values in numbered)
        print_table(["trial", *keys], rows)
    return SweepResult(None, [result.row(None) for result in rank_trials(plan, {})], None)


def run_sweep(plan: SweepPlan, folder: Folder | None, address: str | None) -> SweepResult:
    check_plan(plan, can_load_data=will_embed(address))
    if will_embed(address):
        check_this_machine(plan.space.workers, plan.space.hardware)
    suffix = re.sub(r"[^\w.-]", "-", plan.space.name).removeprefix("sweep").strip("-")
    name = f"sweep-{suffix}" if suffix else "sweep"
    stop_flag = StopFlag(plan.space.time_budget)
    with contextlib.ExitStack() as stack:
        with using_storage(folder or "./runs"):
            folder = folder or find_unfinished(plan, name) or next_numbered(name)
            plan = _match_stored(folder, plan)
            launch = stack.enter_context(ownership.own(folder))
            _match_stored(folder, plan)  # another command may have written there meanwhile
            display = stack.enter_context(contextlib.closing(SweepDisplay(plan)))
            _renew_record(folder, plan, display)
            store = TrialStore(folder, ownership.Fence(folder, launch).guard, display)
            restore_ledger(folder, plan, store, display)
            for warning in deleted_trials(folder, store.trials().values()):
                display(Warned(warning))
        stack.enter_context(stop_flag.listening())
        display.store = store
        display(Info(f"Sweep directory: {folder.show_relative()}"))
        _print_plan(plan, display)
        manager = TrialManager(plan, folder, store, stop_flag, display.trial_ended)
        if store.trials():
            display(Info(f"Resuming the sweep. Trainings left: {len(manager.pending)}."))
        try:
            if manager.pending:
                folder.delete(RESULTS)  # it is stale now, and `status` reads its absence as a kill
                run_trials(manager, launch, address, display)
        except UnbrokenError:
            with ownership.as_owner(folder, launch):
                if store.trials():
                    write_results(plan, folder, rank_trials(plan, store.trials()))
                else:  # the cluster refused before any trial started, so undo the sweep
                    folder.delete(SWEEP_RECORD)
                    forget_claims(folder)
                    if not folder.list():
                        folder.delete_folder("")
            raise
        display.close()
        results = rank_trials(plan, store.trials())
        outcome = write_results(plan, folder, results)
    print_summary(plan, folder, results, display)
    stop = stop_flag()
    if stop == NO_METRIC:
        raise InputError(f"The recipe has no metric {plan.space.metric!r}. Set `metric:`.")
    if stop:
        display(Info(f"Stopped ({stop.reason}). Run the same command to resume."))
        if stop.signal:
            raise SystemExit(128 + stop.signal)
    elif not best_result(results):
        raise UnbrokenError("No trial has finished.")
    return outcome


def _print_plan(plan: SweepPlan, display: SweepDisplay) -> None:
    trainings, variants = len(plan.trainings), plan.ema_variants
    display(Info(f"Results: {trainings * len(variants)}. Trainings: {trainings}."))
    if plan.ema_axis:
        values = ", ".join(show_rounded(ema[plan.ema_axis.key]) for ema in variants.values())
        display(Info(f"Each training keeps {plan.ema_axis.key} = {values}."))
    if plan.rungs():
        display(Info(f"ASHA judges at steps {', '.join(map(str, plan.rungs()))}."))
    if warning := ema_warning(plan):
        display(Warned(warning))


def _identity(plan: SweepPlan) -> dict[str, Any]:
    """Everything that decides the trials and their ranking, so not `samples` or the hardware."""
    space, config = plan.space, plan.config(plan.trainings[0])
    swept = {axis.key for axis in plan.axes}
    settings = {
        k: v
        for k, v in config.values().items()
        if (k in _VALIDATION_KEYS or not is_free(k, config.options, [v])) and k not in swept
    }
    return {
        "recipe": plan.recipe.class_name,
        **space.model_dump(include={"metric", "mode", "search", "search_seed", "asha"}),
        "axes": [axis.key for axis in plan.all_axes],
        **{f"space.{axis.key}": axis.describe() for axis in plan.all_axes},
        **{f"settings.{key}": value for key, value in settings.items()},
    }


def _recipe_digest(plan: SweepPlan) -> str | None:
    """A digest of the file that defines the recipe."""
    try:
        source = plan.recipe.source or inspect.getsource(sys.modules[plan.recipe.load().__module__])
    except (OSError, TypeError, KeyError):
        return None
    return source_digest(source)


def _recipe_has_changed(folder: Folder, plan: SweepPlan) -> bool:
    record = SweepRecord.read(folder)
    if record is None:
        return False
    # A release may edit a built-in's file, but keeps its bits. Within a release, the user did it.
    built_ins = [f"train_fns.{name}" for name in recipe_names()]
    if record.release != __version__ and plan.recipe.load().__module__ in built_ins:
        return False
    return record.code != _recipe_digest(plan)


def _renew_record(folder: Folder, plan: SweepPlan, report: EventSink) -> None:
    try:
        if _recipe_has_changed(folder, plan):
            report(Warned("The recipe's file has changed. Earlier trials keep their scores."))
    except DamagedRecordError:
        if unreadable := folder.read_if_present(SWEEP_RECORD):
            set_aside(folder, SWEEP_RECORD, [unreadable])
        report(Warned(f"{folder.show(SWEEP_RECORD)} was damaged or missing, and is written again."))
    write_sweep_record(folder, plan)


def write_sweep_record(folder: Folder, plan: SweepPlan) -> None:
    SweepRecord(_identity(plan), _recipe_digest(plan), plan.trial_count, __version__).write(folder)


def _match_stored(folder: Folder, plan: SweepPlan) -> SweepPlan:
    """Adapt the plan to the sweep stored in `folder`, if any. Refuse a different sweep."""
    require_durable(folder)
    try:
        record = SweepRecord.read(folder)
    except DamagedRecordError:
        return match_trials(folder, plan)
    if record is None:
        require_vacant(folder, "sweep")
        return plan
    stored = record.identity
    if "settings.microbatches" in stored:  # its default is the worker count, which may change
        fixed = {"microbatches": stored["settings.microbatches"]} | plan.fixed
        plan = dataclasses.replace(plan, fixed=fixed)
    now = _identity(plan)
    # A setting that is newer than the record is checked by each trial's own run.
    if changes := [Change(k, old, now.get(k)) for k, old in stored.items() if now.get(k) != old]:
        advice = f"Choose another --run-dir. If {SWEEP_RECORD} is what has changed, delete it."
        lines = [f"{folder} holds another sweep:", *map(str, changes)]
        raise InputError("\n  ".join(lines) + f"\n{advice}")
    return plan


def find_unfinished(plan: SweepPlan, name: str) -> Folder | None:
    """The newest `runs/NNN-name` that holds this sweep, with the same code and work left."""
    for path in sorted(Path("runs").glob(f"[0-9]*-{name}/"), reverse=True):
        folder = open_folder(path)
        try:
            _match_stored(folder, plan)
            left = plan.trials_to_run(read_trials(folder, ignore))
            is_unfinished = left or RESULTS not in folder.list()
            if is_unfinished and SweepRecord.read(folder) and not _recipe_has_changed(folder, plan):
                return folder
        except DamagedRecordError:
            raise  # its trials fit, but only the user can tell that it is this sweep
        except InputError:
            continue
    return None
