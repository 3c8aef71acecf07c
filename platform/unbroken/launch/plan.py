"""Deciding what a command means for a run directory, before anything is written.

The one exception: a plan first finishes what a killed command had committed.
"""

import contextlib
import dataclasses
import functools
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unbroken.checkpointing.manifest import Manifest
from unbroken.checkpointing.metrics import is_out_of_patience
from unbroken.datasets.rules import NEWEST_VERSION
from unbroken.determinism.numerics import numerics
from unbroken.determinism.randomness import CPU
from unbroken.errors import InputError, os_errors_as_input
from unbroken.interop.init_from.lineage import InitOptions, Lineage
from unbroken.interop.init_from.transfer import StateTransfer
from unbroken.interop.source import Source
from unbroken.launch.given import given_to_resume
from unbroken.launch.leaks import refuse_leaks
from unbroken.launch.length import Lengths, require_one_length
from unbroken.launch.on_ray.connection import will_embed
from unbroken.launch.options import LaunchOptions
from unbroken.launch.resuming import (
    Entries,
    ResumeFlags,
    check_new_length,
    find_resume_point,
    has_history,
    refuse_change_from_zero,
    split_given,
)
from unbroken.migrations.defaults import are_stored_settings, former_defaults_in
from unbroken.monitoring.events import EventSink, ignore
from unbroken.parallel.group import WorkerGroup
from unbroken.recipes.defaults import defaults_of
from unbroken.recipes.prompts import check_preview_prompts
from unbroken.recipes.reference import RecipeReference
from unbroken.recipes.setup import Setup
from unbroken.run.choosing_code import require_same_class
from unbroken.run.citation import cited_steps
from unbroken.run.damage import CONFIG_MEND, examine_logs, has_stale_log_copy
from unbroken.run.discard import is_refused_untrained
from unbroken.run.layout import CONFIG, RECORD, require_durable, require_vacant
from unbroken.run.record import RunRecord, read_config
from unbroken.run.revision import settle
from unbroken.run.run import RunReader
from unbroken.run.stored_code import damage_to_code, script_in
from unbroken.settings.bounds import check_counts
from unbroken.settings.changes import Change, changes_between, is_free, refused_on_resume
from unbroken.settings.config import Config, is_changeable, resolve, with_stored_keys
from unbroken.settings.schema import Options
from unbroken.settings.secret_options import left_out, refuse_credentials, split_secrets
from unbroken.settings.text import show_value
from unbroken.storage.folder import Folder
from unbroken.storage.location import Location
from unbroken.training.state import State
from unbroken.wording import listed
from unbroken.worker.job import Job


@dataclass(frozen=True)
class Plan:
    folder: Folder | None  # None means the next numbered folder in runs/
    recipe: RecipeReference
    config: Config
    record: RunRecord | None = None  # None for a new run
    differences: tuple[Change, ...] = ()  # from the stored settings
    warnings: tuple[str, ...] = ()
    lineage: Lineage | None = None
    mends: bool = False  # whether it writes a lost or damaged file again, even in a finished run
    saved_step: int = 0  # the newest checkpoint's, when the plan was made
    roll_back_to: int | None = None
    planned_changes: Entries | None = None  # the entries of `changes` that --change did not add
    last_change: str | None = None
    kept_steps: tuple[int, ...] = ()  # which a sweep cites, or where its other trials branch off
    sweep_metric: str | None = None
    first_trial: Location | None = None
    chosen: frozenset[str] = frozenset()  # the keys that the user or the recipe gave a value
    given: frozenset[str] = frozenset()  # the settings that must take effect
    is_first_start: bool = True  # of a new run, or repeats one that was killed before it saved
    replaces: RunRecord | None = None  # of a refused run in the folder, which this one corrects

    def __post_init__(self) -> None:
        self.config.require_secrets()
        check_counts(self.config.settings, self.record.settings if self.record else {})
        refuse_change_from_zero(self.recipe.load(), self.config)

    @property
    def is_cut_by_workers(self) -> bool:
        is_default = self.is_first_start and "microbatches" not in self.chosen
        return is_default and self.config.settings.microbatches > 1

    def job(self, folder: Folder, ticket: str) -> Job:
        return Job(
            folder.location,
            ticket,
            self.recipe,
            self.config.values(),
            lineage=self.lineage,
            kept_steps=self.kept_steps,
            sweep_metric=self.sweep_metric,
            first_trial=self.first_trial,
            given=self.given,
            is_cut_by_workers=self.is_cut_by_workers,
        )


def using_storage(place: object) -> contextlib.AbstractContextManager[None]:
    """Storage that fails before a run has started counts as bad input."""
    return os_errors_as_input(f"Cannot use {place} for the run")


def plan_train(
    recipe: RecipeReference,
    given: Mapping[str, Any],
    folder: Folder | None,
    workers: int | None,
    is_trial: bool = False,
    lengths: Lengths | None = None,
) -> Plan:
    recipe_type, lengths = recipe.load(), lengths or Lengths()
    given = with_stored_keys(given, recipe_type.Options)
    config = resolve(recipe_type.Options, defaults_of(recipe_type), given)
    require_one_length(given, config)
    check_preview_prompts(recipe_type, config.settings)
    with using_storage(folder):
        if folder:
            require_durable(folder)
            settle(folder)
        record = folder and RunReader(folder).read_record(recipe)
        if folder and not record:
            require_vacant(folder)
        replaces = None
        if folder and record and not is_trial and is_refused_untrained(RunReader(folder)):
            replaces, record = record, None
    if not is_trial:  # a sweep asks for all its trials, and knows what it has stored
        refuse_leaks(config, recipe.code, folder, record or None)
    if "microbatches" not in given and (record or "microbatches" not in recipe_type.defaults):
        # The default is one per worker for a new run, and the stored count for an existing one.
        for_new_run = min(workers or 1, config.settings.batch_size)
        count = record.settings["microbatches"] if record else for_new_run
        config = resolve(recipe_type.Options, config.values(), {"microbatches": count})
    chosen = frozenset({*given, *recipe_type.defaults})
    config = _with_defaults(config, {config.key("data_rules"): NEWEST_VERSION}, chosen)
    if record or are_stored_settings(given):
        former = former_defaults_in(record.settings if record else given, config.key)
        config = _with_defaults(config, former, chosen)
    if not (folder and record):
        return Plan(
            folder, recipe, lengths.applied(recipe, config), chosen=chosen, replaces=replaces
        )

    require_same_class(folder, record, recipe, " Choose another --run-dir.")
    config = resolve(recipe_type.Options, config.values(), _added_by_resumes(record, config, given))
    # `train` does not read config.yaml, so without this check it would silently undo an edit there.
    edited = _with_edits(folder, record, recipe_type.Options)
    for edit in changes_between(record.settings, edited):
        if config.values()[edit.key] not in (edit.new, given.get(edit.key, edit.new)):
            raise InputError(
                f"{folder.show(CONFIG)} was edited ({edit}), and `train` does not read it. "
                "Use `resume`, or give that setting too. If nobody edited it, delete the file."
            )
    plan = _plan_existing_run(folder, record, recipe, config, ResumeFlags(), {}, lengths)
    with using_storage(folder):
        is_first_start = not (plan.differences or has_history(RunReader(folder), record))
    return dataclasses.replace(plan, chosen=chosen, is_first_start=is_first_start)


def _with_defaults(config: Config, defaults: Mapping[str, Any], chosen: frozenset[str]) -> Config:
    left = {key: value for key, value in defaults.items() if key not in chosen}
    return resolve(type(config.options), config.values(), left) if left else config


def _added_by_resumes(
    record: RunRecord, config: Config, given: Mapping[str, Any]
) -> dict[str, Any]:
    """What resumes have added to the run, which repeating its `train` command must not undo."""
    changes, skips = config.key("changes"), config.key("skip_steps")
    has_more = {*(config.settings.skip_steps or ())} < {*(record.settings.get(skips) or ())}
    added = {skips: record.settings[skips]} if has_more else {}
    secrets = left_out(record.settings, config.values())
    added |= {key: value for key, value in secrets.items() if key not in given}
    is_as_planned = (config.values()[changes] or {}) == record.planned_changes
    if record.settings.get(changes) and (is_as_planned or changes not in given):
        added[changes] = record.settings[changes]
    has_same_metric = config.settings.keep_best_metric == record.settings.get("keep_best_metric")
    if has_same_metric and not config.settings.keep_best_mode:
        added["keep_best_mode"] = record.settings.get("keep_best_mode")
    return added


def plan_resume(
    folder: Folder,
    given: Mapping[str, Any],
    flags: ResumeFlags,
    recipe: RecipeReference,
    lengths: Lengths | None = None,
) -> Plan:
    require_durable(folder)
    with using_storage(folder):
        settle(folder)
    record = RunReader(folder).record
    require_same_class(folder, record, recipe)
    edited = _with_edits(folder, record, recipe.load().Options)
    secret, given = split_secrets(given, recipe.load().Options)  # no part of a --change
    edited = resolve(recipe.load().Options, edited.values(), secret)
    refuse_credentials(given, record.settings)
    signature, warnings = flags.signature(given), []
    given, entry = split_given(given, edited, flags)
    if signature and signature == record.last_change:
        given.pop(edited.key("changes"), None)
        entry, flags = {}, ResumeFlags(change=True)
        warnings.append("This --change was the run's last one already, so it is not made again.")
    config = resolve(recipe.load().Options, edited.values(), given)
    require_one_length(given, config)
    refuse_leaks(config, recipe.code, folder, record)
    check_preview_prompts(recipe.load(), config.settings)
    plan = _plan_existing_run(folder, record, recipe, config, flags, entry, lengths or Lengths())
    plan = dataclasses.replace(plan, given=given_to_resume(record.settings, plan.config))
    is_idle = not (plan.differences or plan.roll_back_to is not None)
    if flags.change and is_idle and signature != record.last_change:
        warnings.append("The run has these values already, so --change changes nothing.")
    # Even then, a repeat must not undo what is planned for later steps.
    is_planned = any(step > plan.saved_step for step, _ in plan.config.stages)
    if flags != ResumeFlags() and (is_planned or not is_idle):
        plan = dataclasses.replace(plan, last_change=signature)
    return dataclasses.replace(plan, warnings=(*warnings, *plan.warnings))


def _with_edits(folder: Folder, record: RunRecord, options_type: type[Options]) -> Config:
    """The stored settings, and over them whatever config.yaml says now."""
    resolve(options_type, {}, record.settings)  # what fails here is not the fault of config.yaml
    try:
        with using_storage(folder):
            edits = read_config(folder)
    except InputError as error:
        raise InputError(f"{error} {CONFIG_MEND}") from None
    try:
        edited = resolve(options_type, record.settings, edits)
        if edited.settings.duration and edited.settings.max_steps != record.settings["max_steps"]:
            raise InputError(f"{edited.key('duration')} decides max_steps, unless it is null.")
        return edited
    except InputError as error:
        raise InputError(f"{folder.show(CONFIG)}: {error} {CONFIG_MEND}") from None


def _plan_existing_run(
    folder: Folder,
    record: RunRecord,
    recipe: RecipeReference,
    config: Config,
    flags: ResumeFlags,
    entry: Mapping[str, Any],
    lengths: Lengths,
) -> Plan:
    run = RunReader(folder)
    with_length = functools.partial(lengths.applied, recipe, stored=record.settings)
    with using_storage(folder):
        newest, in_config = run.checkpoints.newest_manifest(), read_config(folder)
        point = find_resume_point(run, record, config, entry, flags.from_step, with_length)
        cited = cited_steps(folder)
    config, done = point.config, point.position
    if refused := refused_on_resume(record.settings, config, done, may_shorten=flags.change):
        lines = [f"These settings would change the run in {folder}:", *(f"  {c}" for c in refused)]
        lines += _refusal_advice(refused, config, done.step)
        if edited := [c.key for c in refused if in_config.get(c.key, c.old) != c.old]:
            lines.append(f"{folder.show(CONFIG)} has changed {listed(edited)}. {CONFIG_MEND}")
        lines.append(_fork_advice(folder, record, recipe, config, newest.step if newest else None))
        raise InputError("\n".join(lines))
    warnings = []
    if point.start and config.settings.max_steps != record.settings["max_steps"]:
        check_new_length(recipe.load(), point.start)
    if record.is_rebuilt:
        warnings.append(f"{folder.show(RECORD)} was damaged or missing, and is written again.")
    changes = changes_between(record.settings, config)
    mends = record.is_rebuilt or not record.settings.keys() <= in_config.keys()
    with using_storage(folder):
        mends = mends or bool(damage_to_code(folder, record.code))
        changes += _unrecorded_changes(run, newest, record, config) if newest else []
        # A finished run starts no worker, so its logs are examined here.
        if newest and is_last(newest, config) and not (mends or changes or point.rolls_back):
            of_log, of_table = examine_logs(run)
            mends = bool(of_table) or has_stale_log_copy(run)
            warnings += [] if mends else of_log
    rewrites_changes = any(change.key == config.key("changes") for change in changes)
    lineage = Lineage.from_stored(record.lineage) if record.lineage else None
    plan = Plan(folder, recipe, config, record, tuple(changes), tuple(warnings), lineage, mends)
    return dataclasses.replace(
        plan,
        saved_step=newest.step if newest else 0,
        kept_steps=cited,
        roll_back_to=point.position.step if point.rolls_back else None,
        planned_changes=point.planned_changes,
        last_change=None if rewrites_changes else record.last_change,
        is_first_start=False,
    )


def is_last(manifest: Manifest, config: Config) -> bool:
    """Whether the run ends at this checkpoint."""
    has_stopped_early = is_out_of_patience(manifest.run_details.plateau, config.settings)
    return has_stopped_early or manifest.step == config.settings.max_steps


def _refusal_advice(refused: list[Change], config: Config, step: int) -> list[str]:
    keys, advice = [change.key for change in refused], []
    if "max_steps" in keys:
        advice.append(
            "max_steps can only be raised, or lowered with --change, and only while no learning "
            "rate so far has depended on it. --stop-at ends a run early."
        )
    if "max_steps" in keys and config.settings.duration and config.key("duration") not in keys:
        advice.append(
            f"The run's duration is {config.settings.duration}. To keep its number of steps "
            f"instead, add {config.key('duration')}=null."
        )
    if {config.key("changes"), config.key("skip_steps")} & {*keys}:
        advice.append(f"That alters the {step} steps that are done. --from-step goes back first.")
    if all(is_changeable(key, type(config.options)) for key in keys):
        advice.append(f"`resume` with --change makes new values hold from step {step} on.")
    return advice


def _unrecorded_changes(
    run: RunReader, newest: Manifest, record: RunRecord, config: Config
) -> list[Change]:
    """Changes that an earlier command wrote to run.json, but died before an attempt noted them."""
    saved = newest.run_details.settings
    changes = [
        Change(key, saved[key], new)
        for key, new in config.values().items()
        if saved.get(key, new) != new == record.settings.get(key) and is_free(key, config.options)
    ]
    since = (a for a in (run.attempts() if changes else ()) if (a.from_step or 0) >= newest.step)
    recorded = {key for attempt in since for key in attempt.changed_keys}
    return [change for change in changes if change.key not in recorded]


def _fork_advice(
    folder: Folder, record: RunRecord, recipe: RecipeReference, config: Config, step: int | None
) -> str:
    """A command that trains a new run with `config`. `step` is that of the newest checkpoint."""
    target = recipe.target
    if recipe.kind == "file" and record.code and not Path(target).exists():
        target = folder.show(script_in(record.code, recipe.code))
    by_kind = {"name": target, "object": "RECIPE"}  # a class without a file has no name to type
    words = ["unbroken", "train", by_kind.get(recipe.kind, f"{target}:{recipe.class_name}")]
    derived = "max_steps" if config.settings.duration else None
    changes = (c for c in changes_between(record.settings, config) if c.key != derived)
    words += [f"{c.key}={show_value(c.new)}" for c in changes]
    command = shlex.join([*words, "--config", folder.uri(CONFIG)])
    if step is None:
        advice = "start a new run, since this one has no checkpoint to fork"
        if record.lineage:
            command += f" {Lineage.from_stored(record.lineage).init}"
    elif step < config.settings.max_steps:
        advice = f"fork the run at step {step}"
        command += f" {InitOptions(str(folder), keep_progress=True)}"
    else:
        advice = f"start a new run from the weights of step {step}, as max_steps leaves no steps"
        command += f" {InitOptions(str(folder))}"
    return f"Leave the settings as they were, or {advice}:\n{command}"


def with_lineage(
    plan: Plan, init: InitOptions | None, options: LaunchOptions, report: EventSink
) -> Plan:
    """Choose and check the --init-from source. A run that has trained never opens it again."""
    if plan.folder and plan.record:
        if not plan.record.is_rebuilt:  # the command that mends a record needs no --init-from
            _require_same_init(plan, init)
        run = RunReader(plan.folder)
        if not plan.lineage or run.checkpoints.steps() or run.last_attempt():
            return plan
        lineage, source = plan.lineage, plan.lineage.reopen(shapes_only=True)
    elif init:
        source = init.open(report)
        lineage = Lineage.of(init, source)
        details = source.native.manifest.details if source.native else None
        if details and init.keep_progress:
            former = former_defaults_in(details.settings, plan.config.key)
            plan = dataclasses.replace(
                plan, config=_with_defaults(plan.config, former, plan.chosen)
            )
    else:
        return plan

    first, max_steps = lineage.first_step, plan.config.settings.max_steps
    if first >= max_steps:
        raise InputError(
            f"The source is at step {first}, which leaves nothing to do with max_steps={max_steps}."
            " Raise max_steps, or leave out --keep-progress to count from 0."
        )
    if options.stop_at is not None and options.stop_at < first:
        raise InputError(f"The source is at step {first}, past --stop-at {options.stop_at}.")
    fits_the_driver = plan.config.settings.sharding != "model"
    if fits_the_driver and not options.local and will_embed(options.address):
        _try_transfer(plan, lineage.init, source)
    return dataclasses.replace(plan, lineage=lineage)


def _require_same_init(plan: Plan, init: InitOptions | None) -> None:
    if init != (stored := plan.lineage and plan.lineage.init):
        raise InputError(
            f"The run in {plan.folder} was started with {stored or 'no --init-from'}, and this "
            f"command has {init or 'none'}. Use `resume`, or choose another --run-dir."
        )


def _try_transfer(plan: Plan, init: InitOptions, source: Source) -> None:
    """Find mismatched weights before Ray starts. Not on a cluster: its driver may lack the data."""
    with numerics(plan.config.settings, CPU):
        state = State(Setup(plan.recipe.load(), plan.config, CPU), WorkerGroup.single(CPU))
        StateTransfer(source, init, state, ignore).parts()
