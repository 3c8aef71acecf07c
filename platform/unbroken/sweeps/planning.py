"""Turning a search space into a list of trainings. This needs no cluster and writes no file."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from ray import cloudpickle

from unbroken.checkpointing.metrics import DEFAULT_RANKING, plain_mode
from unbroken.checkpointing.weight_sets import snapshot_emas
from unbroken.errors import InputError
from unbroken.launch.length import Lengths, UnreadLengths
from unbroken.recipes.reference import RecipeReference, find_recipe
from unbroken.recipes.whole_batch import is_whole_batch
from unbroken.settings.config import is_changeable, resolve, setting_keys, with_stored_keys
from unbroken.settings.schedules import EMA_SETTINGS, ema_profiles
from unbroken.settings.schema import Options, is_declared_free
from unbroken.settings.secret_options import secret_keys
from unbroken.sweeps.axes import Axis, accepts
from unbroken.sweeps.draws import draw_free, draw_trainings, ema_values, paired_axes
from unbroken.sweeps.plan import SweepPlan
from unbroken.sweeps.ranking import SEED
from unbroken.sweeps.space import Space
from unbroken.sweeps.variants import EMA_KEYS, WIDTH, identify

_TRACKED_WIDTHS = [0.05, 0.1]  # as in Karras et al. 2024
# The settings that change a validation's scores, and nothing else.
SCORING_SETTINGS = (
    "val_seed",
    "val_batch_size",
    "eval_samples",
    "eval_real_images",
    "sample_batch_size",
)


def plan_sweep(
    space: Space,
    overrides: Mapping[str, Any],
    recipe: RecipeReference | None = None,
    apart: Collection[str] = (),
    lengths: Lengths | None = None,
) -> SweepPlan:
    """The values of the free keys in `apart` get a training each, as in sweeps of 0.2."""
    recipe = recipe or find_recipe(space.recipe, [space.settings, space.space, overrides])
    options_type = recipe.load().Options
    written, fixed, overrides = (
        with_stored_keys(values, options_type)
        for values in (space.space, space.settings, overrides)
    )
    # An EMA that the loss uses as its teacher shapes the training.
    has_teacher = recipe.load().uses_ema_teacher
    ema_keys = {*([WIDTH] if has_teacher else EMA_KEYS)} - options_type.model_fields.keys()
    for key in {*written, *fixed} & ({"init_from"} - options_type.model_fields.keys()):
        raise InputError(
            f"{key} is a key of the space's own, beside `recipe:`. It cannot be swept."
        )
    for key in written.keys() & fixed.keys():
        raise InputError(f"{key} is under both `settings:` and `space:`. Keep one.")
    length_keys = {"max_steps", setting_keys(options_type)["duration"]}
    for key in length_keys - overrides.keys() if any(map(overrides.get, length_keys)) else ():
        written.pop(key, None)
        fixed.pop(key, None)
    for key, value in overrides.items():
        if (
            _is_axis(value, written[key])
            if key in written
            else _is_new_axis(key, value, options_type)
        ):
            written[key] = value
            fixed.pop(key, None)
        else:
            written.pop(key, None)
            fixed[key] = value
    for key in written.keys() & secret_keys(options_type):
        raise InputError(f"{key} holds a secret, so it cannot be swept. Give {key}=VALUE.")
    if not space.space:
        raise InputError("`space:` is empty, so there is nothing to sweep.")
    if WIDTH in fixed and WIDTH in ema_keys:  # no run has such a setting, so even one is an axis
        given = fixed.pop(WIDTH)
        written[WIDTH] = given if isinstance(given, list | tuple | dict) else [given]
    if not any(key in written for key in ema_keys):
        for key in EMA_SETTINGS[:2]:  # a list of EMAs is an axis wherever it is written
            if key in ema_keys and isinstance(fixed.get(key), list | tuple):
                written[key] = fixed.pop(key)

    paired = {key for pair in space.paired for key in pair}
    axes = [Axis.parse(key, value, options_type, key in paired) for key, value in written.items()]
    ema_axes = [axis for axis in axes if axis.key in ema_keys]
    axes = [axis for axis in axes if axis.key not in ema_keys]
    if len(ema_axes) > 1:
        raise InputError(f"Sweep either {ema_axes[0].key} or {ema_axes[1].key}, not both.")
    ema_axis = ema_axes[0] if ema_axes else None
    widths: list[float] = []
    if ema_axis:
        emas = ema_values(ema_axis, space, axes)
        if ema_axis.key in ("ema_sigma_rel", WIDTH):
            checked = resolve(Options, {}, {"ema_sigma_rel": emas}).settings
            widths = [ema.value for ema in snapshot_emas(checked).values()]
        if ema_axis.key != WIDTH:
            fixed[ema_axis.key] = emas
        elif not recipe.load().defaults.get("ema_sigma_rel"):
            fixed.setdefault("ema_sigma_rel", _TRACKED_WIDTHS)

    groups = paired_axes(space, axes, pinned=overrides.keys() & fixed.keys())
    free_groups = _free_groups(groups, options_type, apart)
    free_axes, free = (
        [axis for group in free_groups for axis in group],
        draw_free(free_groups, space, axes),
    )
    axes, groups = (
        [a for a in axes if a not in free_axes],
        [g for g in groups if g not in free_groups],
    )
    pickled = cloudpickle.dumps(recipe.portable())
    plan = SweepPlan(
        space,
        overrides,
        recipe,
        pickled,
        fixed | free[0],
        axes,
        ema_axis,
        [],
        groups,
        free_axes,
        free,
        widths,
        lengths or Lengths(),
    )
    seeds = _replicate_seeds(plan)
    trainings = draw_trainings(groups, space, plan.sample_count, plan.canonical)
    if seeds:
        trainings = [values | {SEED: seed} for values in trainings for seed in seeds]
        plan = dataclasses.replace(plan, axes=[*axes, Axis(SEED, seeds)])
    plan = dataclasses.replace(plan, trainings=trainings)
    if free_axes and _scores_may_end_training(plan):
        return plan_sweep(space, overrides, recipe, [*apart, *free[0]], plan.lengths)
    if free_axes:
        whole = (plan.canonical(trainings[0] | values) for values in free)
        stored = ({key: values[key] for key in free[0]} for values in whole)
        plan = dataclasses.replace(plan, free=[*{identify(v): v for v in stored}.values()])
    for axis in axes:  # a sampler may reach a bad value only late in the sweep
        for value in axis.extremes():
            plan.canonical(plan.trainings[0] | {axis.key: value})
    if isinstance(lengths, UnreadLengths) and plan.has_duration:
        return plan  # what is left to check needs the steps
    if space.asha and not plan.rungs():
        raise InputError(f"asha: grace_steps must be below max_steps, which is {plan.max_steps}.")
    if space.search == "pbt":
        _check_population(plan)
    if ema_axis:
        _require_steady_emas(plan)
    return _with_common_val_batch_size(_with_plain_mode(_with_default_metric(plan)))


def _free_groups(
    groups: list[list[Axis]], options_type: type[Options], apart: Collection[str]
) -> list[list[Axis]]:
    """The axes that cannot change training, and are not paired with one that can."""

    def is_free(key: str) -> bool:
        if key in options_type.model_fields:
            return is_declared_free(options_type, key)
        return key in SCORING_SETTINGS

    found = [group for group in groups if all(is_free(a.key) and a.key not in apart for a in group)]
    # A `sample_from` function may read any other axis, so it is drawn with them.
    return [] if any(axis.is_computed for group in found for axis in group) else found


def _scores_may_end_training(plan: SweepPlan) -> bool:
    """Early stopping by a score that the free values change makes them shape the training."""
    is_noise_swept = any(axis.key in ("val_seed", "val_batch_size") for axis in plan.free_axes)
    return any(
        each.early_stop_patience
        and (is_noise_swept or each.keep_best_metric not in (None, *DEFAULT_RANKING))
        for each in (plan.resolve(values).settings for values in plan.trainings)
    )


def _with_default_metric(plan: SweepPlan) -> SweepPlan:
    """Trials that keep no EMA are ranked by the loss of their raw weights."""
    has_ema = ema_profiles(plan.resolve(plan.trainings[0]).settings)
    if has_ema or "metric" in plan.space.model_fields_set:
        return plan
    return dataclasses.replace(plan, space=plan.space.model_copy(update={"metric": "val_loss"}))


def _with_plain_mode(plan: SweepPlan) -> SweepPlan:
    """Fill in `mode`, if the metric's name or the trials' keep_best_mode tells it."""
    space, settings = plan.space, plan.config(plan.trainings[0]).settings
    mode = plain_mode(space.metric)
    if not mode and plan.ranks_by(settings.keep_best_metric):
        mode = settings.keep_best_mode
    if "mode" in space.model_fields_set or not mode:
        return plan
    return dataclasses.replace(plan, space=space.model_copy(update={"mode": mode}))


def _replicate_seeds(plan: SweepPlan) -> list[int]:
    """They count up from the seed that the trials would have had."""
    if not (count := plan.space.replicates):
        return []
    if any(axis.key == SEED for axis in plan.axes):
        raise InputError("Give `replicates:` or a seed axis, not both.")
    recipe_type = plan.recipe.load()
    first = plan.fixed.get(SEED, recipe_type.defaults.get(SEED, 0))
    first = resolve(Options, {}, {SEED: first}).settings.seed
    return list(range(first, first + count))


def _check_population(plan: SweepPlan) -> None:
    keys = [axis.key for axis in plan.axes]
    for key in {plan.length_key, plan.changes_key} & {*keys}:
        raise InputError(f"`search: pbt` cannot sweep {key}.")
    steps = {plan.resolve(values).settings.max_steps for values in plan.trainings}
    if plan.has_duration and ("batch_size" in keys or len(steps) > 1):
        raise InputError("`search: pbt` needs trials of equally many steps. Give max_steps.")
    if not any(is_changeable(key, plan.recipe.load().Options) for key in keys):
        raise InputError("`search: pbt` needs an axis that can change in mid-run, such as lr.")
    if len(plan.trainings) < 2:
        raise InputError("`search: pbt` needs at least two different trials.")
    if not plan.rungs():
        raise InputError(f"pbt: interval_steps must be below max_steps, which is {plan.max_steps}.")


def _require_steady_emas(plan: SweepPlan) -> None:
    has_axis = any(axis.key == plan.changes_key for axis in plan.axes)
    for values in plan.trainings if has_axis else plan.trainings[:1]:
        changes = plan.config(values).settings.changes or {}
        for key in {key for entry in changes.values() for key in entry} & {*EMA_SETTINGS}:
            raise InputError(f"`changes` cannot set {key} while a list of EMAs is swept.")


def _is_axis(override: Any, written: Any) -> bool:
    """Whether an override replaces an axis. For a key like `betas`, a flat list is one value."""

    def is_nested(value: Any) -> bool:
        return isinstance(value, list | tuple) and any(isinstance(v, list | tuple) for v in value)

    is_flat = isinstance(override, list | tuple) and not is_nested(override)
    return isinstance(override, dict) or is_nested(override) or (is_flat and not is_nested(written))


def _is_new_axis(key: str, override: Any, options_type: type[Options]) -> bool:
    """Whether an override is a list of values for a key that the space does not sweep."""
    if not isinstance(override, list | tuple) or accepts(options_type, key, override):
        return False
    return bool(override) and all(accepts(options_type, key, value) for value in override)


def _with_common_val_batch_size(plan: SweepPlan) -> SweepPlan:
    """Validation noise is keyed by batch, so trials are comparable only at one val_batch_size."""
    if not any(axis.key in ("batch_size", "microbatches") for axis in plan.axes):
        return plan
    trials = [plan.config(values).settings for values in plan.trainings]
    if trials[0].val_batch_size:
        return plan
    is_whole = is_whole_batch(plan.recipe.load().loss)
    smallest = min(each.batch_size // (1 if is_whole else each.microbatches) for each in trials)
    fixed = plan.fixed | {"val_batch_size": smallest}
    return dataclasses.replace(plan, fixed=fixed, has_chosen_val_batch_size=True)
