"""What the commands do, as functions. The keyword arguments are the commands' flags."""

import contextlib
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unbroken.exchange.lineage import parse_init
from unbroken.launching.descent import with_lineage
from unbroken.launching.display import Display
from unbroken.launching.launch import Result, launch
from unbroken.launching.plan import plan_resume, plan_train
from unbroken.launching.request import (
    DEFAULT_MAX_FAILURES,
    Hardware,
    Request,
    parse_duration,
    parse_workers,
)
from unbroken.recipes.recipe import Recipe
from unbroken.recipes.reference import find_recipe, refuse_while_importing_a_recipe
from unbroken.settings.text import read_mapping
from unbroken.storage import Location, open_folder

if TYPE_CHECKING:
    from unbroken.sweeps.results import SweepResult


def train(
    recipe: str | Path | type[Recipe],
    settings: Mapping[str, Any] | None = None,
    *,
    config: Location | None = None,
    run_dir: Location | None = None,
    init_from: Location | None = None,
    init_step: int | str | None = None,
    init_weights: str | None = None,
    init_ema: str | None = None,
    init_partial: bool = False,
    keep_progress: bool = False,
    workers: int | tuple[int, int] | str | None = None,
    local: bool = False,
    stop_at: int | None = None,
    stop_after: str | float | timedelta | None = None,
    max_failures: int = DEFAULT_MAX_FAILURES,
    address: str | None = None,
    gpus_per_worker: float | None = None,
    cpus_per_worker: float | None = None,
    accelerator_type: str | None = None,
) -> Result:
    """Train `recipe`, or go on with the same run if `run_dir` holds it.

    `settings` lie over those in the YAML file `config`. `init_from` starts it from a run or a
    checkpoint. Raises InputError for bad input and DivergedError for a diverged run. After a stop
    signal, it saves and raises SystemExit, so that the calling script ends too.
    """
    refuse_while_importing_a_recipe()
    count, seconds = parse_workers(workers), parse_duration(stop_after)
    hardware = Hardware(gpus_per_worker, cpus_per_worker, accelerator_type)
    request = Request(count, local, stop_at, seconds, max_failures, address, hardware)
    init = parse_init(init_from, init_step, init_weights, init_ema, init_partial, keep_progress)
    given = (read_mapping(config) if config is not None else {}) | dict(settings or {})
    folder = None if run_dir is None else open_folder(run_dir)
    plan = plan_train(find_recipe(recipe), given, folder, count.most if count else None)
    with contextlib.closing(Display()) as display:
        return launch(with_lineage(plan, init, request, display), request, display)


def resume(
    run_dir: Location,
    settings: Mapping[str, Any] | None = None,
    *,
    workers: int | tuple[int, int] | str | None = None,
    local: bool = False,
    stop_at: int | None = None,
    stop_after: str | float | timedelta | None = None,
    max_failures: int = DEFAULT_MAX_FAILURES,
    address: str | None = None,
    gpus_per_worker: float | None = None,
    cpus_per_worker: float | None = None,
    accelerator_type: str | None = None,
) -> Result:
    """Go on with a run from its newest good checkpoint. Ends as `train` does.

    `settings` may change those that are free, and may raise `max_steps`.
    """
    refuse_while_importing_a_recipe()
    count, seconds = parse_workers(workers), parse_duration(stop_after)
    hardware = Hardware(gpus_per_worker, cpus_per_worker, accelerator_type)
    request = Request(count, local, stop_at, seconds, max_failures, address, hardware)
    plan = plan_resume(open_folder(run_dir), settings or {})
    with contextlib.closing(Display()) as display:
        init = plan.lineage.init if plan.lineage else None
        return launch(with_lineage(plan, init, request, display), request, display)


def sweep(
    space: str | Path | Mapping[str, Any],
    settings: Mapping[str, Any] | None = None,
    *,
    recipe: str | Path | type[Recipe] | None = None,
    run_dir: Location | None = None,
    workers: int | None = None,
    concurrency: int | None = None,
    stop_after: str | float | timedelta | None = None,
    dry_run: bool = False,
    address: str | None = None,
    gpus_per_worker: float | None = None,
    cpus_per_worker: float | None = None,
    accelerator_type: str | None = None,
) -> "SweepResult":
    """Run a sweep, or go on with it. `space` is a name, a file, or what such a file holds.

    Raises UnbrokenError if every trial failed or diverged, and SystemExit after a stop signal.
    """
    from unbroken.sweeps.design import design_sweep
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
    design = design_sweep(read_space(space, flags), settings or {})
    if dry_run:
        return list_trials(design)
    return run_sweep(design, None if run_dir is None else open_folder(run_dir), address)
