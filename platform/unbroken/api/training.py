"""`train`, `resume` and `sweep` as functions. The keyword arguments are the commands' flags."""

import contextlib
import dataclasses
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unbroken.interop.init_from.lineage import parse_init
from unbroken.launch.display import Display
from unbroken.launch.execution import Result, launch
from unbroken.launch.given import given_to_train
from unbroken.launch.length import Lengths
from unbroken.launch.options import (
    DEFAULT_MAX_FAILURES,
    Hardware,
    LaunchOptions,
    parse_duration,
    parse_workers,
)
from unbroken.launch.plan import Plan, plan_resume, plan_train, with_lineage
from unbroken.launch.resuming import ResumeFlags
from unbroken.recipes.importer import own_imports
from unbroken.recipes.recipe import Recipe
from unbroken.recipes.reference import refuse_while_importing_a_recipe
from unbroken.run.choosing_code import recipe_to_train
from unbroken.settings.config import overlaid
from unbroken.settings.text import read_mapping
from unbroken.storage import open_folder
from unbroken.storage.location import LocationLike

if TYPE_CHECKING:
    from unbroken.sweeps.results import SweepResult


@own_imports()
def train(
    recipe: str | Path | type[Recipe],
    settings: Mapping[str, Any] | None = None,
    *,
    config: LocationLike | None = None,
    run_dir: LocationLike | None = None,
    init_from: LocationLike | None = None,
    init_step: int | str | None = None,
    init_weights: str | None = None,
    init_ema: str | None = None,
    init_partial: bool = False,
    keep_progress: bool = False,
    init_key: str | None = None,
    init_prefix: str | None = None,
    new_code: bool = False,
    dry_run: bool = False,
    workers: int | tuple[int, int] | str | None = None,
    inexact: bool = False,
    local: bool = False,
    stop_at: int | None = None,
    stop_after: str | float | timedelta | None = None,
    max_failures: int = DEFAULT_MAX_FAILURES,
    address: str | None = None,
    gpus_per_worker: float | None = None,
    cpus_per_worker: float | None = None,
    accelerator_type: str | None = None,
) -> Result:
    """Train `recipe`, or resume the same run if `run_dir` already holds it.

    `settings` override those in the YAML file `config`. `init_from` names a run or a checkpoint to
    start from. Raises InputError for bad input and DivergedError for a diverged run. After a stop
    signal or `unbroken stop`, the run is saved and SystemExit is raised, so that the calling script
    ends too. `dry_run` takes a few steps, says what the run would be, and writes no run.
    """
    refuse_while_importing_a_recipe()
    count, seconds = parse_workers(workers), parse_duration(stop_after)
    hardware = Hardware(gpus_per_worker, cpus_per_worker, accelerator_type)
    options = LaunchOptions(
        count, local, stop_at, seconds, max_failures, address, hardware, inexact
    )
    init = parse_init(
        *(init_from, init_step, init_weights, init_ema),
        *(init_partial, keep_progress, init_key, init_prefix),
    )
    folder = None if run_dir is None else open_folder(run_dir)

    def make_plan(most_workers: int) -> Plan:
        in_file, direct = read_mapping(config) if config is not None else {}, settings or {}
        found = recipe_to_train(folder, recipe, {**in_file, **direct}, new_code, display)
        given = overlaid(in_file, direct, found.load().Options)
        lengths = Lengths(options, display)
        plan = plan_train(found, given, folder, most_workers, lengths=lengths)
        lengths.require_unedited(found, plan.config, in_file, direct)
        if plan.is_first_start:
            names = given_to_train(plan.recipe.load(), plan.config, config, in_file, direct)
            plan = dataclasses.replace(plan, given=names)
        return with_lineage(plan, init, options, display)

    with contextlib.closing(Display()) as display:
        return launch(make_plan, options, display, folder, dry_run)


@own_imports()
def resume(
    run_dir: LocationLike,
    settings: Mapping[str, Any] | None = None,
    *,
    recipe: str | Path | type[Recipe] | None = None,
    change: bool = False,
    from_step: int | None = None,
    new_code: bool = False,
    workers: int | tuple[int, int] | str | None = None,
    inexact: bool = False,
    local: bool = False,
    stop_at: int | None = None,
    stop_after: str | float | timedelta | None = None,
    max_failures: int = DEFAULT_MAX_FAILURES,
    address: str | None = None,
    gpus_per_worker: float | None = None,
    cpus_per_worker: float | None = None,
    accelerator_type: str | None = None,
) -> Result:
    """Resume a run from its newest good checkpoint. Returns and raises as `train` does.

    `settings` may raise `max_steps` or `duration`, and change those that never affect the weights.
    With `change`, they are added to `changes`, and hold from that checkpoint on. `from_step` rolls
    the run back to an earlier checkpoint first. `recipe` is for a class that the run cannot find
    itself, such as one from a notebook's cell. `new_code` goes on with the files as they are now,
    in place of the run's own copy. With `inexact`, a run goes on although it does not compute what
    it did before, and records that.
    """
    refuse_while_importing_a_recipe()
    count, seconds = parse_workers(workers), parse_duration(stop_after)
    hardware = Hardware(gpus_per_worker, cpus_per_worker, accelerator_type)
    options = LaunchOptions(
        count, local, stop_at, seconds, max_failures, address, hardware, inexact
    )
    folder, flags = open_folder(run_dir), ResumeFlags(change, from_step)

    def make_plan(_most_workers: int) -> Plan:
        found = recipe_to_train(folder, recipe, settings, new_code, display, from_step)
        plan = plan_resume(folder, settings or {}, flags, found, Lengths(options, display))
        return with_lineage(plan, plan.lineage.init if plan.lineage else None, options, display)

    with contextlib.closing(Display()) as display:
        return launch(make_plan, options, display, folder)


@own_imports()
def sweep(
    space: str | Path | Mapping[str, Any],
    settings: Mapping[str, Any] | None = None,
    *,
    recipe: str | Path | type[Recipe] | None = None,
    run_dir: LocationLike | None = None,
    new_code: bool = False,
    inexact: bool = False,
    workers: int | None = None,
    concurrency: int | None = None,
    stop_after: str | float | timedelta | None = None,
    dry_run: bool = False,
    address: str | None = None,
    gpus_per_worker: float | None = None,
    cpus_per_worker: float | None = None,
    accelerator_type: str | None = None,
) -> "SweepResult":
    """Run or resume a sweep. `space` is a search space's name, its file, or a mapping like one.

    Raises UnbrokenError if every trial failed or diverged, and SystemExit after a stop signal or
    `unbroken stop`.
    """
    from unbroken.sweeps.choosing_code import recipe_to_sweep
    from unbroken.sweeps.planning import plan_sweep
    from unbroken.sweeps.space import read_space
    from unbroken.sweeps.sweep import list_trials, run_sweep

    refuse_while_importing_a_recipe()
    flags = {
        "recipe": recipe,
        "workers": workers,
        "concurrency": concurrency,
        "time_budget": parse_duration(stop_after),
        "gpus_per_worker": gpus_per_worker,
        "cpus_per_worker": cpus_per_worker,
        "accelerator_type": accelerator_type,
    }
    read, folder = read_space(space, flags), None if run_dir is None else open_folder(run_dir)
    found = recipe_to_sweep(folder, read, settings, new_code, Display())
    placed = LaunchOptions(address=address, hardware=read.hardware)
    lengths = Lengths(None if dry_run else placed, Display())
    plan = plan_sweep(read, settings or {}, found, lengths=lengths)
    plan = dataclasses.replace(plan, inexact=inexact)
    return list_trials(plan, folder) if dry_run else run_sweep(plan, folder, address)
