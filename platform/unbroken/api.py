"""What the commands do, as functions."""

import contextlib
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from unbroken.launching.display import Display
from unbroken.launching.launch import Result, launch
from unbroken.launching.plan import plan_resume, plan_train
from unbroken.launching.request import DEFAULT_MAX_FAILURES, Request, parse_duration
from unbroken.recipes.recipe import Recipe
from unbroken.recipes.reference import find_recipe, refuse_while_importing_a_recipe
from unbroken.settings.text import read_mapping
from unbroken.storage import Location, open_folder


def train(
    recipe: str | Path | type[Recipe],
    settings: Mapping[str, Any] | None = None,
    *,
    config: Location | None = None,
    run_dir: Location | None = None,
    workers: int | None = None,
    local: bool = False,
    stop_at: int | None = None,
    stop_after: str | float | timedelta | None = None,
    max_failures: int = DEFAULT_MAX_FAILURES,
) -> Result:
    """Train `recipe`, or go on with the same run if `run_dir` holds it.

    `settings` lie over those in the YAML file `config`. The other arguments are the flags of
    `unbroken train`. Raises InputError for bad input and DivergedError for a diverged run. After
    a stop signal, it saves and raises SystemExit, so that the calling script ends too.
    """
    refuse_while_importing_a_recipe()
    request = Request(workers, local, stop_at, parse_duration(stop_after), max_failures)
    given = (read_mapping(config) if config is not None else {}) | dict(settings or {})
    folder = None if run_dir is None else open_folder(run_dir)
    plan = plan_train(find_recipe(recipe), given, folder, workers)
    with contextlib.closing(Display()) as display:
        return launch(plan, request, display)


def resume(
    run_dir: Location,
    settings: Mapping[str, Any] | None = None,
    *,
    workers: int | None = None,
    local: bool = False,
    stop_at: int | None = None,
    stop_after: str | float | timedelta | None = None,
    max_failures: int = DEFAULT_MAX_FAILURES,
) -> Result:
    """Go on with a run from its newest good checkpoint. Ends as `train` does.

    `settings` may change those that are free, and may raise `max_steps`.
    """
    refuse_while_importing_a_recipe()
    request = Request(workers, local, stop_at, parse_duration(stop_after), max_failures)
    plan = plan_resume(open_folder(run_dir), settings or {})
    with contextlib.closing(Display()) as display:
        return launch(plan, request, display)
