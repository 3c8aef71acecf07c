"""`unbroken sweep`: finds or creates the folder, runs the trials left, and writes the results."""

import contextlib
import dataclasses
import re
from pathlib import Path

from unbroken import __version__
from unbroken.errors import InputError, UnbrokenError
from unbroken.launch.on_ray.capacity import check_this_machine
from unbroken.launch.on_ray.connection import will_embed
from unbroken.launch.options import LaunchOptions
from unbroken.launch.owner import own_until_stopped
from unbroken.launch.plan import Plan, using_storage, with_lineage
from unbroken.launch.signals import StopFlag
from unbroken.migrations.defaults import former_defaults_in
from unbroken.monitoring.events import EventSink, Info, Warned, ignore
from unbroken.run import ownership
from unbroken.run.claims import forget_claims
from unbroken.run.layout import next_numbered, set_aside
from unbroken.run.revision import finish_revision, settle
from unbroken.run.sealed import DamagedRecordError
from unbroken.run.stop_request import ASKED
from unbroken.run.winner import write_winners
from unbroken.storage import open_folder
from unbroken.storage.folder import Folder
from unbroken.sweeps.checks import check_plan, check_widths
from unbroken.sweeps.choosing_code import recipe_digest, recipe_has_changed
from unbroken.sweeps.damage import deleted_trials
from unbroken.sweeps.direction import with_sound_ranking
from unbroken.sweeps.display import SweepDisplay
from unbroken.sweeps.driver import on_cluster, run_trials
from unbroken.sweeps.growth import identity, match_stored, refuse_new_credentials
from unbroken.sweeps.listing import print_plan, print_trials
from unbroken.sweeps.outdated_scores import require_one_definition
from unbroken.sweeps.plan import SweepPlan
from unbroken.sweeps.records import (
    RESULTS,
    SWEEP_RECORD,
    SweepRecord,
    Trial,
    TrialStore,
    holds_a_sweep,
    read_trials,
    trial_path,
)
from unbroken.sweeps.recovery import restore_ledger
from unbroken.sweeps.results import (
    SweepResult,
    print_summary,
    rank_trials,
    write_results,
    write_winner_of,
)
from unbroken.sweeps.revising import has_only_false_starts, revision_of_sweep
from unbroken.sweeps.trial_manager import NO_METRIC, TrialManager
from unbroken.sweeps.unused import require_effect
from unbroken.tracking.following import following
from unbroken.tracking.tracker import require_installed
from unbroken.wording import counted


def list_trials(plan: SweepPlan, folder: Folder | None) -> SweepResult:
    """The dry run. With the folder of a stored sweep, the trials have their numbers from there."""
    display = SweepDisplay(plan)
    check_plan(plan, can_load_data=will_embed(None))
    with using_storage(folder):
        plan = match_stored(folder, plan) if folder and holds_a_sweep(folder) else plan
        refuse_new_credentials(folder, plan)
        check_widths(plan)
        plan = with_sound_ranking(plan, folder)
        if not (folder and holds_a_sweep(folder)):
            require_effect(plan, can_load_data=will_embed(None))
    plan = _with_lineage(plan, None, display)
    print_plan(plan, display)
    print_trials(plan)
    return SweepResult(None, [result.row(None) for result in rank_trials(plan, {}).results], None)


def run_sweep(plan: SweepPlan, folder: Folder | None, address: str | None) -> SweepResult:
    check_plan(plan, can_load_data=will_embed(address))
    require_installed(trackers := plan.config(plan.trainings[0]).settings.trackers or ())
    if will_embed(address):
        check_this_machine(plan.space.workers, plan.space.hardware)
    suffix = re.sub(r"[^\w.-]", "-", plan.space.name).removeprefix("sweep").strip("-")
    name = f"sweep-{suffix}" if suffix else "sweep"
    stop_flag = StopFlag(plan.space.time_budget)
    with contextlib.ExitStack() as stack:
        with using_storage(folder or "./runs"):
            if folder := folder or find_unfinished(plan, name):
                settle(folder)
            stored = None if folder and has_only_false_starts(folder) else folder
            plan = with_sound_ranking(match_stored(stored, plan) if stored else plan, stored)
            refuse_new_credentials(stored, plan)
            check_widths(plan)
            if stored and holds_a_sweep(stored):
                require_one_definition(plan, stored, can_load_data=will_embed(address))
            else:
                require_effect(plan, can_load_data=will_embed(address))
            plan = _with_lineage(plan, address, SweepDisplay(plan))
            folder = folder or next_numbered(name)
            launch = stack.enter_context(own_until_stopped(folder, stop_flag))
            finish_revision(folder, launch)  # another command may have written there meanwhile
            starts_over = has_only_false_starts(folder)
            plan = plan if starts_over else match_stored(folder, plan)
            display = stack.enter_context(contextlib.closing(SweepDisplay(plan)))
            revision = revision_of_sweep(folder, plan, sweep_record(plan), starts_over)
            if _changes_trials(folder, plan) and not will_embed(address):  # the cluster may refuse
                stack.enter_context(on_cluster(plan, address, display))
            _note_old_record(folder, plan, display)
            revision.commit(folder, launch, display)
            store = TrialStore(folder, ownership.Fence(folder, launch).guard, display)
            restore_ledger(folder, plan, store, display)
            for warning in deleted_trials(folder, store.trials().values()):
                display(Warned(warning))
        stack.enter_context(stop_flag.listening())
        display.store = store
        display(Info(f"Sweep directory: {folder.show_relative()}"))
        print_plan(plan, display)
        follow = stack.enter_context(following(trackers, folder, display, stop_flag))

        def on_change(trial: Trial) -> None:
            is_live = trial.status == "unfinished"
            follow(folder.child(trial_path(trial.number)), is_live and not trial.waits_at)
            if not is_live:
                write_winner_of(trial, plan, folder)
                display.trial_ended(trial)

        for number in store.trials():  # a tracker may lack the last steps of earlier commands
            follow(folder.child(trial_path(number)), False)
        manager = TrialManager(plan, folder, store, stop_flag, on_change)
        if store.trials():
            display(Info(f"Resuming the sweep. Trainings left: {manager.trainings_left}."))
        if count := manager.trials_left - manager.trainings_left:
            display(Info(f"Ended trials to score with the new values: {count}."))
        try:
            if manager.trials_left:
                folder.delete(RESULTS)  # it is stale now, and `status` reads its absence as a kill
                write_winners(folder, [])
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
        ranking = rank_trials(plan, store.trials())
        outcome = write_results(plan, folder, ranking)
    print_summary(plan, folder, ranking, display)
    stop = stop_flag()
    if stop == NO_METRIC:
        raise InputError(f"The recipe has no metric {plan.space.metric!r}. Set `metric:`.")
    if stop:
        display(Info(f"Stopped ({stop.reason}). Run the same command to resume."))
        if stop.signal:
            raise SystemExit(128 + stop.signal)
        if stop == ASKED:
            raise SystemExit(0)
    elif unscored := [
        n for n, t in store.trials().items() if t.status == "finished" and t.lacks(plan.variants)
    ]:
        raise UnbrokenError(
            f"The results lack scores of {counted(len(unscored), 'finished trial')}. "
            "Mend the fault above and run the command again, or take the new values out."
        )
    elif not ranking.best:
        raise UnbrokenError("No trial has finished.")
    return outcome


def _with_lineage(plan: SweepPlan, address: str | None, report: EventSink) -> SweepPlan:
    """Choose the checkpoint of `init_from` once, since its run may go on saving newer ones."""
    if plan.lineage or not plan.init:
        return plan
    shortest = min(plan.trainings, key=lambda values: plan.resolve(values).settings.max_steps)
    first = Plan(None, plan.recipe, plan.config(shortest))
    fork = with_lineage(first, plan.init, LaunchOptions(address=address), report)
    plan = plan.keeping(former_defaults_in(fork.config.values(), fork.config.key))
    return dataclasses.replace(plan, lineage=fork.lineage)


def _changes_trials(folder: Folder, plan: SweepPlan) -> bool:
    with contextlib.suppress(DamagedRecordError):
        if old := SweepRecord.read(folder):
            return dataclasses.replace(sweep_record(plan), release=old.release) != old
    return False


def _note_old_record(folder: Folder, plan: SweepPlan, report: EventSink) -> None:
    try:
        if recipe_has_changed(folder, plan.recipe):
            report(Warned("The recipe's code has changed. Earlier trials keep their scores."))
    except DamagedRecordError:
        if unreadable := folder.read_if_present(SWEEP_RECORD):
            set_aside(folder, SWEEP_RECORD, [unreadable])
        report(Warned(f"{folder.show(SWEEP_RECORD)} was damaged or missing, and is written again."))


def sweep_record(plan: SweepPlan) -> SweepRecord:
    return SweepRecord(
        identity=identity(plan),
        code=recipe_digest(plan.recipe),
        trainings=plan.trial_count,
        release=__version__,
        first_rung=plan.first_rung or plan.first_rung_for(plan.max_steps),
        lineage=plan.lineage.stored() if plan.lineage else None,
        kept_defaults=plan.kept_defaults,
        free=plan.free,
        widths=plan.widths,
    )


def find_unfinished(plan: SweepPlan, name: str) -> Folder | None:
    """The newest `runs/NNN-name` that holds this sweep, with the same code and work left."""
    for path in sorted(Path("runs").glob(f"[0-9]*-{name}/"), reverse=True):
        folder = open_folder(path)
        try:
            left = match_stored(folder, plan, may_grow=False).trials_to_run(
                read_trials(folder, ignore)
            )
            is_unfinished = left or RESULTS not in folder.list()
            if (
                is_unfinished
                and SweepRecord.read(folder)
                and not recipe_has_changed(folder, plan.recipe)
            ):
                return folder
        except DamagedRecordError:
            raise  # its trials fit, but only the user can tell that it is this sweep
        except InputError:
            continue
    return None
