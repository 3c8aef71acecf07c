"""Turning a search space into a list of trainings. This needs no cluster and writes no file."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from ray import cloudpickle
from ray.tune.search.variant_generator import generate_variants

from unbroken import limits
from unbroken.errors import InputError
from unbroken.launching.plan import plan_train
from unbroken.metrics import Metric
from unbroken.randomness import generators_preserved, seed_generators
from unbroken.recipes.reference import RecipeReference, find_recipe
from unbroken.settings.config import Config, with_stored_keys
from unbroken.settings.schedules import EMA_SETTINGS
from unbroken.sweeps.axes import Axis
from unbroken.sweeps.records import EmaVariants, Trial, ema_variants, metrics_of
from unbroken.sweeps.space import Space

Values = dict[str, Any]  # the swept keys of one training

_DEFAULT_SAMPLES = 10
_DEFAULT_EMA_SAMPLES = 8
_DRAWS_PER_EMA = 51
_SPARE_DRAWS = 200


@dataclass(frozen=True)
class SweepPlan:
    space: Space
    recipe: RecipeReference
    pickled_recipe: bytes  # pickled before any check can leave state in the recipe's class
    fixed: dict[str, Any]  # the settings of every trial, with the EMA axis as a list
    axes: list[Axis]  # without the EMA axis, whose values share a training
    ema_axis: Axis | None
    trainings: list[Values]  # under Optuna, these are random draws that are only checked

    def trial_settings(self, values: Values) -> dict[str, Any]:
        """All the settings that one trial is given. They make it validate at ASHA's rungs."""
        given = self.fixed | values
        if self.space.asha:
            settings = self._resolve(values).settings
            rungs = [rung for rung in self.rungs() if rung < settings.max_steps]
            every = settings.val_every_updates or math.inf
            extra = {*(settings.val_extra_steps or ()), *(rung for rung in rungs if rung % every)}
            given["val_extra_steps"] = sorted(extra) or None
        return given

    def config(self, values: Values) -> Config:
        return self._resolve(self.trial_settings(values))

    def _resolve(self, values: Values) -> Config:
        return plan_train(self.recipe, self.fixed | values, None, self.space.workers).config

    def canonical(self, values: Values) -> Values:
        """The values as a run stores them, so that 1e3 and 1000 count as one training."""
        resolved = self._resolve(values).values()
        return {key: resolved[key] for key in values}

    @functools.cached_property
    def max_steps(self) -> int:
        """The largest max_steps of any trial."""
        for axis in self.axes:
            if axis.key == "max_steps" and axis.bounds and math.isfinite(axis.bounds[1]):
                return int(axis.bounds[1])
        swept = any(axis.key == "max_steps" for axis in self.axes)
        trainings = self.trainings if swept else self.trainings[:1]
        return max(self._resolve(values).settings.max_steps for values in trainings)

    def rungs(self) -> list[int]:
        """The steps at which ASHA judges a trial. By default there are two."""
        if self.space.asha is None:
            return []
        factor = self.space.asha.reduction_factor
        rungs = [self.space.asha.grace_steps or math.ceil(self.max_steps / factor**2)]
        while rungs[-1] < self.max_steps:
            rungs.append(rungs[-1] * factor)
        return rungs[:-1]

    @functools.cached_property
    def ema_variants(self) -> EmaVariants:
        settings = self._resolve(self.trainings[0]).settings
        return ema_variants(settings, self.ema_axis.key if self.ema_axis else None)

    def score(self, metrics: Mapping[str, float | None]) -> float | None:
        """The metric of a trial's best EMA, which is the score that ASHA and Optuna see."""
        scores = (metrics_of(metrics, name).get(self.space.metric) for name in self.ema_variants)
        finite = [score for score in scores if score is not None]
        return (min if self.space.mode == "min" else max)(finite, default=None)

    @property
    def sample_count(self) -> int:
        is_random = self.space.search != "grid" or any(axis.sampler for axis in self.axes)
        return (self.space.samples or _DEFAULT_SAMPLES) if is_random and self.axes else 1

    @property
    def trial_count(self) -> int:
        return self.sample_count if self.space.search == "optuna" else len(self.trainings)

    def trials_to_run(self, trials: Mapping[int, Trial]) -> list[int]:
        numbers = sorted({*range(1, self.trial_count + 1), *trials})
        return [n for n in numbers if n not in trials or not trials[n].is_settled]

    @property
    def ranks_emas(self) -> bool:
        return Metric.parse(self.space.metric).weights == "ema"

    @property
    def all_axes(self) -> list[Axis]:
        return [*self.axes, self.ema_axis] if self.ema_axis else self.axes


def plan_sweep(space: Space, overrides: Mapping[str, Any]) -> SweepPlan:
    recipe = find_recipe(space.recipe)
    written, fixed, overrides = (
        with_stored_keys(values, recipe.load().Options)
        for values in (space.space, space.settings, overrides)
    )
    for key in written.keys() & fixed.keys():
        raise InputError(f"{key} is under both `settings:` and `space:`. Keep one.")
    for key, value in overrides.items():
        if key in written and _is_axis(value, written[key]):
            written[key] = value
        else:
            written.pop(key, None)
            fixed[key] = value
    if not space.space:
        raise InputError("`space:` is empty, so there is nothing to sweep.")
    if not any(key in written for key in EMA_SETTINGS):
        for key in EMA_SETTINGS[:2]:  # a list of EMAs is an axis wherever it is written
            if isinstance(fixed.get(key), list | tuple):
                written[key] = fixed.pop(key)

    axes = [Axis.parse(key, value) for key, value in written.items()]
    ema_axes = [axis for axis in axes if axis.key in EMA_SETTINGS]
    axes = [axis for axis in axes if axis.key not in EMA_SETTINGS]
    if len(ema_axes) > 1:
        raise InputError(f"Sweep either {ema_axes[0].key} or {ema_axes[1].key}, not both.")
    ema_axis = ema_axes[0] if ema_axes else None
    if ema_axis:
        fixed[ema_axis.key] = _ema_values(ema_axis, space, axes)

    plan = SweepPlan(space, recipe, cloudpickle.dumps(recipe.portable()), fixed, axes, ema_axis, [])
    plan = dataclasses.replace(plan, trainings=_draw(plan))
    for axis in axes:  # a sampler may reach a bad value only late in the sweep
        for value in axis.extremes():
            plan.canonical(plan.trainings[0] | {axis.key: value})
    if space.asha and not plan.rungs():
        raise InputError(f"asha: grace_steps must be below max_steps, which is {plan.max_steps}.")
    return _with_common_val_batch_size(plan)


def _is_axis(override: Any, written: Any) -> bool:
    """Whether an override replaces an axis. For a key like `betas`, a flat list is one value."""

    def is_nested(value: Any) -> bool:
        return isinstance(value, list | tuple) and any(isinstance(v, list | tuple) for v in value)

    is_flat = isinstance(override, list | tuple) and not is_nested(override)
    return isinstance(override, dict) or is_nested(override) or (is_flat and not is_nested(written))


def _with_common_val_batch_size(plan: SweepPlan) -> SweepPlan:
    """Validation noise is keyed by batch, so trials are comparable only at one val_batch_size."""
    if not any(axis.key in ("batch_size", "microbatches") for axis in plan.axes):
        return plan
    trials = [plan.config(values).settings for values in plan.trainings]
    if trials[0].val_batch_size:
        return plan
    smallest = min(settings.batch_size // settings.microbatches for settings in trials)
    return dataclasses.replace(plan, fixed=plan.fixed | {"val_batch_size": smallest})


def _draw(plan: SweepPlan) -> list[Values]:
    """Each grid point, `samples` times over. Raising `samples` only appends trainings."""
    space, axes = plan.space, plan.axes
    as_grid = space.search == "grid"
    grid = [len(axis.values or ()) for axis in axes if as_grid and not axis.sampler]
    wanted = plan.sample_count * math.prod(grid)
    amount = f"of {wanted:,} trainings" if wanted < 10**12 else "this large"
    limits.TRAININGS.check(wanted, f"A sweep {amount}")
    domains = {axis.key: axis.for_tune(as_grid) for axis in axes}
    distinct: dict[str, Values] = {}
    # Repeated draws are replaced, up to a limit, since a small space may run out of new values.
    with contextlib.closing(_sample(domains, space.search_seed)) as draws:
        for values in map(plan.canonical, itertools.islice(draws, 2 * wanted + _SPARE_DRAWS)):
            distinct[repr(values)] = values
            if len(distinct) == wanted:
                break
    return list(distinct.values())


def _sample(domains: dict[str, Any], seed: int) -> Generator[Values, None, None]:
    generator = np.random.RandomState(seed)
    with generators_preserved():  # `tune.sample_from` functions draw from the global generators
        seed_generators(seed, "search")
        while True:
            try:
                variants = list(generate_variants(domains, False, generator))
            except ValueError as error:
                raise InputError(f"A sampler failed: {error.__context__ or error!r}.") from None
            yield from (values for _, values in variants)


def _ema_values(axis: Axis, space: Space, axes: list[Axis]) -> list[Any]:
    """Every trial keeps the same EMAs, so that they can be compared across trials."""
    if axis.values is not None:
        if None in axis.values:
            raise InputError(
                f"space: {axis.key} cannot hold null. Every trial has raw weights too."
            )
        return axis.values
    only_sampled_axis = not any(other.sampler for other in axes) and space.search == "grid"
    count = space.ema_samples or (only_sampled_axis and space.samples) or _DEFAULT_EMA_SAMPLES
    count = min(count, 64)
    # Take evenly spaced quantiles of many draws, because a few plain draws would leave wide gaps.
    with contextlib.closing(_sample({axis.key: axis.sampler}, space.search_seed)) as draws:
        drawn = itertools.islice(draws, _DRAWS_PER_EMA * count)
        ordered = sorted(float(values[axis.key]) for values in drawn)
    return list(dict.fromkeys(ordered[_DRAWS_PER_EMA // 2 :: _DRAWS_PER_EMA]))
