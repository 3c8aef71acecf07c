"""A plan's part for a run that exists: where it goes on from, and what `--change` adds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from unbroken.checkpointing.manifest import Manifest
from unbroken.errors import DamageError, InputError
from unbroken.recipes.reads import settings_read
from unbroken.recipes.recipe import Recipe, overrides
from unbroken.run.record import RunRecord
from unbroken.run.run import RunReader
from unbroken.settings.changes import is_free
from unbroken.settings.config import Config, resolve, with_stored_keys
from unbroken.settings.course import Position, extension_step
from unbroken.settings.schema import EXCLUSIVE_KEYS
from unbroken.wording import listed

Entries = dict[str, dict[str, Any]]  # `changes`, as a run stores it


@dataclass(frozen=True)
class ResumeFlags:
    change: bool = False
    from_step: int | None = None

    def signature(self, given: Mapping[str, Any]) -> str | None:
        """Identifies a --change, which must not be made twice if a scheduler repeats it."""
        values = sorted((key, repr(value)) for key, value in given.items())
        return repr([self.from_step, values]) if self.change else None


@dataclass(frozen=True)
class ResumePoint:
    config: Config
    start: Manifest | None  # the checkpoint that the run goes on from
    rolls_back: bool
    planned_changes: Entries | None  # stored in run.json

    @property
    def position(self) -> Position:
        return self.start.position if self.start else Position()


def split_given(
    given: Mapping[str, Any], stored: Config, flags: ResumeFlags
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values that replace the run's own, and those that go into `changes`."""
    given = with_stored_keys(given, type(stored.options))
    if not flags.change:
        return given, {}
    if not given:
        raise InputError("--change needs a KEY=VALUE, as in lr=1e-4.")
    known, skips = stored.values(), stored.key("skip_steps")
    whole_run = ("max_steps", stored.key("duration"), stored.key("changes"), skips)
    entry = {
        key: value
        for key, value in given.items()
        if key not in whole_run and not (key in known and is_free(key, stored.options, [value]))
    }
    if given.get(skips):  # it adds to the list
        more = resolve(type(stored.options), known, {skips: given[skips]}).settings.skip_steps
        given[skips] = [*(stored.settings.skip_steps or ()), *(more or ())]
    return {key: value for key, value in given.items() if key not in entry}, entry


def find_resume_point(
    run: RunReader,
    record: RunRecord,
    config: Config,
    entry: Mapping[str, Any],
    from_step: int | None,
    with_length: Callable[[Config], Config],
) -> ResumePoint:
    """Choose the checkpoint to go on from, and add `entry` to `changes` at its step.

    The caller refuses a result that would alter the finished steps.
    """
    config = with_length(config)
    key, newest = config.key("changes"), run.checkpoints.newest_manifest()
    stored: Entries = record.settings.get(key) or {}
    planned = stored if record.planned_changes is None else record.planned_changes
    if (entries := config.values()[key] or {}) != stored:
        planned = entries
    if from_step is not None:  # drop what --change has added since that step
        later = {at: values for at, values in planned.items() if int(at) >= from_step}
        entries = {at: values for at, values in entries.items() if int(at) < from_step} | later
    elif newest:
        from_step = _decay_to_undo(run, record, config, newest)
    step = (newest.step if newest else 0) if from_step is None else from_step
    if entry and (with_entry := _with_entry(config, entries, step, entry)) != entries:
        if step >= config.settings.max_steps:
            raise InputError(
                f"The run has done its {step} steps, so a change would affect none. "
                "Raise max_steps too, or go back with --from-step."
            )
        entries = with_entry
    config = with_length(resolve(type(config.options), config.values(), {key: entries}))
    now = config.values()[key] or {}
    if from_step is None:
        return ResumePoint(config, newest, False, None if planned == now else planned)
    return ResumePoint(
        config, _checkpoint_at(run, record, step), True, None if planned == now else planned
    )


def _with_entry(config: Config, entries: Entries, step: int, entry: Mapping[str, Any]) -> Entries:
    """Add `entry` at `step`, without the values that already hold there."""
    given = {config.key("changes"): entries}
    before = resolve(type(config.options), config.values(), given).at(step).values()
    own = entries.get(str(step), {})
    entry = {key: value for key, value in entry.items() if before.get(key, ...) != value}
    replaced = {k for keys in EXCLUSIVE_KEYS if any(map(entry.get, keys)) for k in keys}
    kept = {key: value for key, value in own.items() if key not in replaced}
    return entries | {str(step): kept | entry} if entry else entries


def _decay_to_undo(
    run: RunReader, record: RunRecord, config: Config, newest: Manifest
) -> int | None:
    """The step from which a `wsd` run that has begun to decay goes on, if it is made longer."""
    stored = resolve(type(config.options), {}, record.settings)
    if config.settings.max_steps <= stored.settings.max_steps:
        return None
    step = extension_step(stored)
    return step if step in run.checkpoints.steps() and (step or 0) < newest.step else None


def _checkpoint_at(run: RunReader, record: RunRecord, step: int) -> Manifest | None:
    """None for step 0 of a run without --init-from, which is built again from its seed."""
    first = record.lineage["first_step"] if record.lineage else 0  # a fork may hold an earlier best
    steps = [each for each in run.checkpoints.steps() if each >= first]
    if step in steps:
        try:
            return run.checkpoints.verify(step)
        except DamageError as error:
            raise InputError(f"The run cannot go on from step {step}: {error}.") from None
    choices = steps if record.lineage else sorted({0, *steps})
    if step in choices:
        return None
    earlier = max((choice for choice in choices if choice < step), default=None)
    hint = (
        f" To change a value at step {step} all the same, give --from-step {earlier} and "
        f"'changes={{{step}: {{KEY: VALUE}}}}', with the entries that the run has."
    )
    near = sorted(sorted(choices, key=lambda choice: abs(choice - step))[:8])
    raise InputError(
        f"The run has no checkpoint at step {step}. It can go on from {listed(near, 8) or 'none'}."
        + ("" if earlier is None else hint)
    )


def has_history(run: RunReader, record: RunRecord) -> bool:
    """False if each earlier command was killed or refused before it had anything to keep."""
    if any(step or record.lineage for step in run.checkpoints.folders()):
        return True
    ended = (attempt for attempt in run.attempts() if attempt.ended)
    return any(each.status != "failed" or each.reason != InputError.__name__ for each in ended)


def refuse_change_from_zero(recipe_type: type[Recipe], config: Config) -> None:
    """A change scales the rates of a recipe's own optimizer, which cannot work if they are 0."""
    if not any(overrides(recipe_type, hook) for hook in ("build_optimizer", "build_phases")):
        return
    for key in ("lr", "weight_decay"):
        first, *later = (getattr(settings, key) for settings in config.every_settings())
        if not first and any(later):
            raise InputError(
                f"{key} cannot change from 0, since the recipe builds its own optimizer, and "
                "nothing shows which of its groups the new value is for. Start with a tiny value."
            )


def check_new_length(recipe_type: type[Recipe], start: Manifest) -> None:
    """For a run that goes on from `start` with another max_steps."""
    if settings_read(start.run_details.settings_read, recipe_type).get("max_steps"):
        raise InputError(
            f"max_steps cannot change, since {recipe_type.__name__} has read it: the steps so far "
            "might have been others. Fork the run with --init-from RUN --keep-progress, or give "
            "the recipe an option of its own for the length of its schedule."
        )
