"""Deciding what `--init-from` means for a plan, before anything is written."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from unbroken.checkpointing.shelf import Shelf
from unbroken.errors import InputError
from unbroken.events import Report
from unbroken.exchange.lineage import Init, Lineage
from unbroken.exchange.source import Source
from unbroken.launching.on_ray.connection import will_embed
from unbroken.launching.plan import Plan, plan_train
from unbroken.launching.request import Request
from unbroken.randomness import CPU
from unbroken.recipes.recipe import instantiate
from unbroken.recipes.reference import find_recipe
from unbroken.reduction.team import Team
from unbroken.rundir.attempts import last_attempt
from unbroken.training.arithmetic import arithmetic
from unbroken.training.inheritance import Inheritance
from unbroken.training.state import Data, State, build_model, trainable_names


def with_lineage(plan: Plan, init: Init | None, request: Request, report: Report) -> Plan:
    """A new run's source is chosen here, once. A run that has a checkpoint never looks at it."""
    if plan.folder and plan.record:
        _require_same(plan, init)
        if not plan.lineage or Shelf(plan.folder).steps() or last_attempt(plan.folder):
            return plan
        lineage, source = plan.lineage, plan.lineage.reopen(outline=True)
    elif init:
        source = init.open(report)
        lineage = Lineage.of(init, source)
    else:
        return plan

    first, max_steps = lineage.first_step, plan.config.settings.max_steps
    if first >= max_steps:
        raise InputError(
            f"The source is at step {first}, which leaves nothing to do with max_steps={max_steps}."
            " Raise max_steps, or leave out --keep-progress to count from 0."
        )
    if request.stop_at is not None and request.stop_at < first:
        raise InputError(f"The source is at step {first}, past --stop-at {request.stop_at}.")
    if not request.local and will_embed(request.address):
        _rehearse(plan, lineage.init, source)
    return dataclasses.replace(plan, lineage=lineage)


def trained_by(recipe_name: str, given: Mapping[str, Any]) -> list[str]:
    """The names of the parameters that a recipe trains, in their order."""
    plan = plan_train(find_recipe(recipe_name), given, None, None)
    with arithmetic(plan.config.settings, CPU):
        recipe = instantiate(plan.recipe.load(), plan.config, CPU)
        Data(recipe)  # a recipe may size its model by its data
        return trainable_names(build_model(recipe))


def _require_same(plan: Plan, init: Init | None) -> None:
    if init != (stored := plan.lineage and plan.lineage.init):
        raise InputError(
            f"The run in {plan.folder} was started with {stored or 'no --init-from'}, and this "
            f"command has {init or 'none'}. Use `resume`, or choose another --run-dir."
        )


def _rehearse(plan: Plan, init: Init, source: Source) -> None:
    """Find what does not fit before Ray starts. A cluster's driver may lack the data for this."""
    with arithmetic(plan.config.settings, CPU):
        recipe = instantiate(plan.recipe.load(), plan.config, CPU)
        data = Data(recipe)
        state = State(recipe, Team(0, 1, CPU))
        Inheritance(source, init, state, data.order, lambda _: None).parts()
