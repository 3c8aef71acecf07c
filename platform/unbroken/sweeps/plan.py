"""A sweep's trainings, and what follows from them: each trial's settings, rungs and score."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from unbroken.checkpointing.metrics import Metric
from unbroken.interop.init_from.lineage import InitOptions, Lineage, parse_init
from unbroken.launch.length import Lengths
from unbroken.launch.plan import plan_train
from unbroken.recipes.reference import RecipeReference
from unbroken.settings import limits
from unbroken.settings.config import Config, overlaid, setting_keys
from unbroken.sweeps.axes import Axis
from unbroken.sweeps.ranking import SEED
from unbroken.sweeps.records import Trial
from unbroken.sweeps.space import Space
from unbroken.sweeps.variants import Metrics, Values, Variant, identify, variants_of

_DEFAULT_SAMPLES = 10
_DEFAULT_PBT_ROUNDS = 10


@dataclass(frozen=True)
class SweepPlan:
    space: Space
    overrides: Mapping[str, Any]
    recipe: RecipeReference
    pickled_recipe: bytes  # pickled before any check can leave state in the recipe's class
    fixed: dict[str, Any]  # the settings of every trial, with the EMA axis as a list
    axes: list[Axis]  # without the EMA axis and the free axes, whose values share a training
    ema_axis: Axis | None
    trainings: list[Values]  # under Optuna, these are random draws that are only checked
    groups: list[list[Axis]]  # the axes that are searched, with paired ones together
    free_axes: list[Axis]
    free: list[Values]  # each choice of their values. `fixed` has the one that trials train with.
    widths: list[float]  # those of an axis of power EMAs
    lengths: Lengths
    first_rung: int | None = None  # as stored, since a sweep that grows longer keeps its rungs
    lineage: Lineage | None = None  # the checkpoint that `init_from` was resolved to
    numbered: dict[int, Values] | None = None  # the trainings, if stored ones have set the numbers
    has_chosen_val_batch_size: bool = False  # since the space has none, and sweeps the batch
    inexact: bool = False  # trials go on where they cannot be exact
    kept_defaults: dict[str, Any] = dataclasses.field(default_factory=dict)

    def keeping(self, former_defaults: Mapping[str, Any]) -> Self:
        """With the defaults that a stored sweep began with. The space's and the recipe's win."""
        kept = {k: v for k, v in former_defaults.items() if k not in self.recipe.load().defaults}
        return dataclasses.replace(self, kept_defaults=kept)

    def trial_settings(self, values: Values) -> dict[str, Any]:
        """All the settings that one trial is given. They make it validate at the rungs."""
        given = self.kept_defaults | self.fixed | values
        if self.rungs():
            settings = self.resolve(values).settings
            rungs = [rung for rung in self.rungs() if rung < settings.max_steps]
            every = settings.val_every_updates or math.inf
            extra = {*(settings.val_extra_steps or ()), *(rung for rung in rungs if rung % every)}
            given["val_extra_steps"] = sorted(extra) or None
        return given

    def config(self, values: Values) -> Config:
        return self.resolve(self.trial_settings(values))

    def resolve(self, values: Values, length: Values | None = None) -> Config:
        """A `length`, as max_steps or duration, replaces the trial's own."""
        given = self.kept_defaults | self.fixed | values
        given = overlaid(given, length, self.recipe.load().Options) if length else given
        plan = plan_train(self.recipe, given, None, self.space.workers, True, self.lengths)
        return plan.config

    @functools.cached_property
    def has_duration(self) -> bool:
        """Then the trials' steps may differ along any axis, such as the batch size."""
        return self.resolve(self.trainings[0]).settings.duration is not None

    @property
    def length_key(self) -> str:
        duration = setting_keys(self.recipe.load().Options)["duration"]
        return duration if self.has_duration else "max_steps"

    @property
    def sweeps_length(self) -> bool:
        return any(axis.key == self.length_key for axis in self.axes)

    def canonical(self, values: Values) -> Values:
        """The values as a run stores them, so that 1e3 and 1000 count as one training."""
        resolved = self.resolve(values).values()
        return {key: resolved[key] for key in values}

    @functools.cached_property
    def max_steps(self) -> int:
        """The largest max_steps of any trial."""
        for axis in self.axes:
            if axis.key == "max_steps" and axis.bounds and math.isfinite(axis.bounds[1]):
                return int(axis.bounds[1])
        trainings = (
            self.trainings if self.sweeps_length or self.has_duration else self.trainings[:1]
        )
        return max(self.resolve(values).settings.max_steps for values in trainings)

    def rungs(self) -> list[int]:
        """The steps at which ASHA or PBT judges the trials."""
        if (first := self.first_rung or self.first_rung_for(self.max_steps)) is None:
            return []
        rungs = [first]
        while rungs[-1] < self.max_steps:
            limits.CHANGES.check(len(rungs), "The number of rounds")
            asha = self.space.asha
            rungs.append(rungs[-1] * asha.reduction_factor if asha else rungs[-1] + first)
        return [rung for rung in rungs[:-1] if rung > self.first_step]

    def first_rung_for(self, max_steps: int) -> int | None:
        """By default, ASHA has two rungs."""
        if asha := self.space.asha:
            return asha.grace_steps or math.ceil(max_steps / asha.reduction_factor**2)
        if self.space.search != "pbt":
            return None
        given = self.space.pbt and self.space.pbt.interval_steps
        return given or math.ceil(max_steps / _DEFAULT_PBT_ROUNDS)

    @property
    def first_step(self) -> int:
        return self.lineage.first_step if self.lineage else 0

    @property
    def init(self) -> InitOptions | None:
        return parse_init(*(getattr(self.space, f.name) for f in dataclasses.fields(InitOptions)))

    @functools.cached_property
    def changes_key(self) -> str:
        return self.resolve(self.trainings[0]).key("changes")

    @property
    def seeds(self) -> list[int]:
        """Those that each setting is trained with, or none if the seed is no list in a grid."""
        axis = next((axis for axis in self.axes if axis.key == SEED and not axis.sampler), None)
        is_alone = [axis] in self.groups and self.space.search == "grid"
        return list(axis.values or ()) if axis and (self.space.replicates or is_alone) else []

    def setting_of(self, values: Values) -> str:
        """The same for all replicates of one setting."""
        seeds = bool(self.seeds)
        return identify({key: value for key, value in values.items() if key != SEED or not seeds})

    @functools.cached_property
    def variants(self) -> list[Variant]:
        settings = self.resolve(self.trainings[0]).settings
        key = self.ema_axis.key if self.ema_axis else None
        return variants_of(settings, key, self.free, self.widths)

    @functools.cached_property
    def rung_variants(self) -> list[Variant]:
        """A rung may have too few snapshots, so the tracked EMAs stand for the rebuilt ones."""
        if tracked := [variant for variant in self.variants if not variant.is_rebuilt]:
            return tracked
        return variants_of(self.resolve(self.trainings[0]).settings, "ema_sigma_rel", self.free)

    @property
    def rebuilt_widths(self) -> list[float]:
        rebuilt = (variant.ema.values() for variant in self.variants if variant.is_rebuilt)
        return list(dict.fromkeys(width for (width,) in rebuilt))

    def score(self, trial: Trial) -> float | None:
        """The metric of a trial's best variant, which is the score that the searches see."""
        variants = self.variants if trial.status == "finished" else self.rung_variants
        return self.best_of(variant.metrics(trial.metrics, trial.scored) for variant in variants)

    def best_of(self, rows: Iterable[Metrics]) -> float | None:
        finite = [score for row in rows if (score := row.get(self.space.metric)) is not None]
        return (min if self.space.mode == "min" else max)(finite, default=None)

    @property
    def sample_count(self) -> int:
        is_random = self.space.search != "grid" or any(axis.sampler for axis in self.axes)
        return (self.space.samples or _DEFAULT_SAMPLES) if is_random and self.groups else 1

    @property
    def planned(self) -> dict[int, Trial]:
        """The trials that are known in advance."""
        listed = {} if self.space.search == "optuna" else dict(enumerate(self.trainings, 1))
        numbered = sorted((self.numbered or listed).items())
        return {number: Trial(number=number, values=values) for number, values in numbered}

    @property
    def trial_count(self) -> int:
        if self.space.search == "optuna":
            return self.sample_count * (self.space.replicates or 1)
        return len(self.numbered or self.trainings)

    def trials_to_run(self, trials: Mapping[int, Trial]) -> list[int]:
        numbers = sorted({*(self.planned or range(1, self.trial_count + 1)), *trials})
        done = {n for n, t in trials.items() if t.is_settled and not t.lacks(self.variants)}
        return [number for number in numbers if number not in done]

    @property
    def ranks_emas(self) -> bool:
        return Metric.parse(self.space.metric).weights == "ema"

    def ranks_by(self, metric: str | None) -> bool:
        """Whether the sweep ranks by that quantity too, with whichever weights."""
        return Metric.parse(metric or "").quantity == Metric.parse(self.space.metric).quantity

    @property
    def all_axes(self) -> list[Axis]:
        return [*self.axes, *self.shared_axes]

    @property
    def shared_axes(self) -> list[Axis]:
        return [self.ema_axis, *self.free_axes] if self.ema_axis else self.free_axes
