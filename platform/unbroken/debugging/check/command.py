"""`unbroken check`: prove in short runs that a recipe keeps the promises, or show its fault."""

import contextlib
import pickle
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from unbroken.debugging.check.experiments import LOCAL_WORKERS
from unbroken.debugging.check.runner import CheckRunner
from unbroken.debugging.check.traced_runs import local_runs, runs_on_ray
from unbroken.debugging.text import say
from unbroken.errors import InputError, UnbrokenError
from unbroken.launch.length import Lengths
from unbroken.launch.options import Hardware, LaunchOptions, WorkerRange
from unbroken.launch.plan import plan_train
from unbroken.monitoring.events import EventSink, ignore
from unbroken.recipes.importer import own_imports
from unbroken.recipes.recipe import Recipe
from unbroken.recipes.reference import RecipeReference, find_recipe, refuse_while_importing_a_recipe
from unbroken.settings.config import overlaid
from unbroken.settings.text import read_mapping
from unbroken.storage.location import LocationLike
from unbroken.wording import printable_lines


def check(
    recipe: str | Path | type[Recipe],
    settings: Mapping[str, Any] | None = None,
    *,
    config: LocationLike | None = None,
    steps: int | None = None,
    workers: int | None = None,
    run_dir: LocationLike | None = None,
    address: str | None = None,
    gpus_per_worker: float | None = None,
    cpus_per_worker: float | None = None,
    accelerator_type: str | None = None,
) -> None:
    """Prove in a few steps that `recipe` gives the same bits repeated, resumed or on 3 workers.

    Returns quietly if so. Otherwise raises UnbrokenError, with the first step and tensor that
    differ and the likely cause. `settings` override those in the YAML file `config`.

    With `workers`, it runs on that many Ray workers, placed as by `train`, and kills one. On
    several nodes, that needs a `run_dir` which they share, for runs that are deleted afterwards.
    """
    __tracebackhide__ = True  # pytest then shows the diagnosis under the user's own line
    hardware = Hardware(gpus_per_worker, cpus_per_worker, accelerator_type)
    on_ray = ray_options(workers, address, hardware, run_dir)
    if failure := find_faults(recipe, settings, config, steps, ignore, on_ray, run_dir):
        raise UnbrokenError(failure)


def ray_options(
    workers: int | None, address: str | None, hardware: Hardware, run_dir: LocationLike | None
) -> LaunchOptions | None:
    """The launch options for a check on Ray, or None for a local check."""
    if workers is None:
        if address or run_dir is not None or hardware != Hardware():
            raise InputError("A check runs on Ray, and takes its flags, only with --workers N.")
        return None
    if not isinstance(workers, int) or workers < 1:
        raise InputError(f"--workers takes a count such as 4, not {workers!r}.")
    return LaunchOptions(WorkerRange(workers, workers), address=address, hardware=hardware)


@own_imports()
def find_faults(
    recipe: str | Path | type[Recipe],
    settings: Mapping[str, Any] | None,
    config: LocationLike | None,
    steps: int | None,
    report: EventSink,
    on_ray: LaunchOptions | None,
    run_dir: LocationLike | None,
) -> str | None:
    """Run the check. Returns the diagnosis as text, or None if the recipe passes."""
    refuse_while_importing_a_recipe()
    if steps is not None and (not isinstance(steps, int) or steps < 2):
        raise InputError(f"A check needs at least 2 steps, to resume in between, not {steps!r}.")
    in_file, direct = read_mapping(config) if config is not None else {}, settings or {}
    found = find_recipe(recipe, [in_file, direct])
    given = overlaid(in_file, direct, found.load().Options)
    workers = on_ray.workers.most if on_ray and on_ray.workers else LOCAL_WORKERS
    plan = plan_train(found, given, None, workers, lengths=Lengths(on_ray, report))
    if on_ray:
        if workers > (most := plan.config.settings.microbatches):
            raise InputError(
                f"With microbatches={most}, at most {most} of the {workers} workers would compute. "
                f"Add microbatches={workers}."
            )
        with runs_on_ray(plan, on_ray, run_dir, report) as runs:
            runner = CheckRunner(runs, plan.recipe, plan.config, steps, report)
            faults = runner.check_on_ray(workers)
    else:
        with _picklable(plan.recipe) as reference, local_runs() as runs:
            faults = CheckRunner(runs, reference, plan.config, steps, report).check_locally()
    if not faults:
        say(report, f"{plan.recipe.class_name} keeps the promises.")
        return None
    lines, causes = [f"{plan.recipe.class_name} does not keep the promises."], []
    for fault in faults:
        lines += ["", fault.headline, *(f"  {line}" for line in fault.evidence)]
        if fault.cause:
            lines.append(f"  Likely cause: {'as above.' if fault.cause in causes else fault.cause}")
            causes.append(fault.cause)
    return printable_lines("\n".join(lines))


@contextlib.contextmanager
def _picklable(recipe: RecipeReference) -> Iterator[RecipeReference]:
    """A class that cannot be imported is pickled by value, with the globals that it uses."""
    has_no_name = recipe.kind == "module" and not recipe.target.replace(".", "_").isidentifier()
    portable = recipe if has_no_name else recipe.portable()
    module = sys.modules.get(portable.loaded.__module__) if portable.loaded else None
    with contextlib.ExitStack() as stack:
        if module and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            cloudpickle.dumps(portable)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise InputError(
                f"{recipe.class_name} cannot be sent to another process: {error}. "
                "Define it at the top level of a file, and give that file."
            ) from None
        yield portable
