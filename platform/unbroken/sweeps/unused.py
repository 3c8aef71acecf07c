"""Refusing a new sweep with a setting or an axis that would have no effect in any trial."""

import contextlib
import dataclasses
from collections.abc import Collection

from unbroken.determinism.numerics import numerics
from unbroken.determinism.randomness import CPU
from unbroken.errors import InputError
from unbroken.migrations.defaults import are_stored_settings
from unbroken.parallel.group import WorkerGroup
from unbroken.recipes.recipe import Recipe, overrides
from unbroken.recipes.setup import Setup
from unbroken.recipes.unused import OF_THE_DATA, OF_THE_OPTIMIZER, Usage, settings_among
from unbroken.settings.config import Config
from unbroken.sweeps.plan import SweepPlan
from unbroken.training.state import State
from unbroken.training.step import Stepper

_MOST_PROBES = 8
_TINY = {"batch_size": 2, "microbatches": 1, "loader_workers": 0, "compile": False}


def require_effect(plan: SweepPlan, can_load_data: bool) -> None:
    """The recipe is tried here, once for each choice of options, only while a doubt is left."""
    recipe_type, configs = plan.recipe.load(), [*map(plan.config, plan.trainings)]
    swept = settings_among((axis.key for axis in plan.axes), configs[0])
    fixed = () if are_stored_settings(plan.fixed) else settings_among(plan.fixed, configs[0])
    has_own_optimizer = any(overrides(recipe_type, h) for h in ("build_optimizer", "build_phases"))
    read = [*(() if has_own_optimizer else OF_THE_OPTIMIZER)]
    read += () if can_load_data else OF_THE_DATA
    given = {*swept, *fixed}
    assumed = Usage(recipe_type, given, read, overrides(recipe_type, "build_scheduler"))
    doubts = {name for name in given if all(assumed.fault(name, c) for c in configs)}

    by_options: dict[str, list[Config]] = {}
    for config in configs:
        by_options.setdefault(repr(config.options), []).append(config)
    faults: dict[str, str | None] = dict.fromkeys(doubts)
    for number, alike in enumerate(by_options.values()):
        if not faults or number == _MOST_PROBES:
            return
        settings = alike[0].settings.model_copy(update=_TINY)
        tiny = dataclasses.replace(alike[0], settings=settings, stages=())
        try:
            usage = Usage(recipe_type, given, *_observed(recipe_type, tiny, faults, swept))
        except Exception:  # noqa: BLE001 (it may need a GPU or the data; if not, its trial fails)
            return
        found = {name: [usage.fault(name, config) for config in alike] for name in faults}
        faults = {name: each[0] for name, each in found.items() if all(each)}
    if faults:
        raise InputError("\n".join(str(faults[name]) for name in sorted(faults)))


def _observed(
    recipe_type: type[Recipe], config: Config, doubts: Collection[str], swept: Collection[str]
) -> tuple[Collection[str], bool]:
    """The settings that are read, and whether the recipe has a scheduler.

    It builds the data, then the state, and then takes a step, until all `doubts` are read.
    """
    with numerics(config.settings, CPU):
        setup, group = Setup(recipe_type, config, CPU), WorkerGroup.single(CPU)
        if setup.reads.found.keys() >= {*doubts}:
            return [*doubts], False
        state = State(setup, group)
        if not setup.reads.found.keys() >= {*doubts}:
            with contextlib.closing(Stepper(state, group, last_step=1)) as stepper:
                stepper.step()
    # That the optimizer happens to have one value of an axis does not make the others hold.
    read = {*setup.reads.found, *(state.settings_read().keys() - swept)}
    return read, state.schedule.is_replaced
