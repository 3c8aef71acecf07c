"""The commands that train."""

from typing import Annotated, Any

import typer

from unbroken.cli import options
from unbroken.cli.options import option
from unbroken.launching.request import DEFAULT_MAX_FAILURES

commands = typer.Typer()


def _call(context: typer.Context) -> None:
    """Call the function that has the command's name. Its arguments are named like the flags."""
    import unbroken
    from unbroken.cli.remote import submit_if_remote
    from unbroken.settings.text import parse_assignments

    command, arguments = str(context.info_name), dict(context.params)
    submit_if_remote(command, arguments)
    settings = parse_assignments(arguments.pop("assignments") or ())
    function: Any = getattr(unbroken, command)
    function(settings=settings, **arguments)


@commands.command()
def train(
    context: typer.Context,
    recipe: Annotated[
        str,
        typer.Argument(
            metavar="RECIPE", help="A name such as edm, file.py, file.py:Class or module:Class."
        ),
    ],
    assignments: options.Settings = None,
    config: Annotated[str | None, option("FILE", "YAML settings, under KEY=VALUE.")] = None,
    run_dir: options.RunDir = None,
    init_from: Annotated[
        str | None,
        option("SOURCE", "Start from a run's weights, or from another trainer's file or folder."),
    ] = None,
    init_step: Annotated[
        str | None, option("STEP", "The source's checkpoint: last (the default), best or a step.")
    ] = None,
    init_weights: Annotated[
        str | None, option("NAME", "What the model starts from: raw (the default), ema, ema2, ...")
    ] = None,
    init_ema: Annotated[
        str | None, option("NAME", "What the EMAs start from: ema (the default), ema2, ... or raw.")
    ] = None,
    init_partial: Annotated[
        bool, typer.Option("--init-partial", help="Load what fits the model, and list the rest.")
    ] = False,
    keep_progress: Annotated[
        bool,
        typer.Option(
            "--keep-progress", help="Also take the source's step, optimizer and other state."
        ),
    ] = False,
    workers: options.Workers = None,
    local: options.Local = False,
    stop_at: options.StopAt = None,
    stop_after: options.StopAfter = None,
    max_failures: options.MaxFailures = DEFAULT_MAX_FAILURES,
    address: options.Address = None,
    gpus_per_worker: options.Gpus = None,
    cpus_per_worker: options.Cpus = None,
    accelerator_type: options.AcceleratorType = None,
) -> None:
    """Train a recipe. The same command again resumes the run in --run-dir."""
    _call(context)


@commands.command()
def resume(
    context: typer.Context,
    run_dir: options.Run,
    assignments: options.Settings = None,
    workers: options.Workers = None,
    local: options.Local = False,
    stop_at: options.StopAt = None,
    stop_after: options.StopAfter = None,
    max_failures: options.MaxFailures = DEFAULT_MAX_FAILURES,
    address: options.Address = None,
    gpus_per_worker: options.Gpus = None,
    cpus_per_worker: options.Cpus = None,
    accelerator_type: options.AcceleratorType = None,
) -> None:
    """Go on with a run, on any number of workers."""
    _call(context)


@commands.command()
def sweep(
    context: typer.Context,
    space: Annotated[
        str, typer.Argument(metavar="SPACE", help="A name such as quick, or a .yaml or .py file.")
    ],
    assignments: Annotated[
        list[str] | None,
        options.assignments("Settings for every trial. For a swept key, a list replaces its axis."),
    ] = None,
    recipe: Annotated[str | None, option("RECIPE", "In place of the space's.", "--recipe")] = None,
    run_dir: options.RunDir = None,
    workers: Annotated[int | None, option("N", "Workers per trial.", min=1)] = None,
    concurrency: Annotated[int | None, option("N", "Most trials at a time.", min=1)] = None,
    stop_after: options.StopAfter = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List what would be trained.")] = False,
    address: options.Address = None,
    gpus_per_worker: options.Gpus = None,
    cpus_per_worker: options.Cpus = None,
    accelerator_type: options.AcceleratorType = None,
) -> None:
    """Search settings on Ray Tune. The same command again goes on with the sweep."""
    _call(context)
