"""The commands that train."""

from typing import Annotated

import typer

from unbroken.cli import options
from unbroken.cli.options import argument, flag, key_values, option, parse_settings
from unbroken.launch.options import DEFAULT_MAX_FAILURES

commands = typer.Typer()


def _call_api(context: typer.Context) -> None:
    """Call the public function that has the command's name, with the flags as arguments."""
    import unbroken
    from unbroken.cli.remote import submit_if_remote

    command, arguments = str(context.info_name), dict(context.params)
    submit_if_remote(command, arguments)
    settings = parse_settings(arguments.pop("assignments"))
    getattr(unbroken, command)(settings=settings, **arguments)


@commands.command()
def train(
    context: typer.Context,
    recipe: options.Recipe,
    assignments: options.Settings = None,
    config: options.Config = None,
    run_dir: options.RunDir = None,
    init_from: Annotated[
        str | None,
        option("SOURCE", "Start from a run's weights, or from another trainer's file or folder."),
    ] = None,
    init_step: Annotated[
        str | None, option("STEP", "The source's checkpoint: last (the default), best or a step.")
    ] = None,
    init_weights: Annotated[
        str | None, option("NAME", "The source's weights for the model: raw (default), ema, ...")
    ] = None,
    init_ema: Annotated[
        str | None, option("NAME", "The source's weights for the EMAs: ema (default), raw, ...")
    ] = None,
    init_partial: Annotated[
        bool, flag("--init-partial", "Load the tensors that fit the model, and list the rest.")
    ] = False,
    keep_progress: Annotated[
        bool,
        flag("--keep-progress", "Fork: also take the source's step, optimizer and other state."),
    ] = False,
    init_key: Annotated[
        str | None, option("KEY", "Which of the source's state dicts is the model.")
    ] = None,
    init_prefix: options.Prefix = None,
    new_code: options.NewCode = False,
    dry_run: Annotated[
        bool,
        flag(
            "--dry-run",
            "Show the settings, data, weights, memory and checkpoint size. Write no run.",
        ),
    ] = False,
    workers: options.Workers = None,
    inexact: options.Inexact = False,
    local: options.Local = False,
    stop_at: options.StopAt = None,
    stop_after: options.StopAfter = None,
    max_failures: options.MaxFailures = DEFAULT_MAX_FAILURES,
    address: options.Address = None,
    gpus_per_worker: options.Gpus = None,
    cpus_per_worker: options.Cpus = None,
    accelerator_type: options.AcceleratorType = None,
) -> None:
    """Train a recipe. Repeating the command resumes the run in --run-dir."""
    _call_api(context)


@commands.command()
def resume(
    context: typer.Context,
    run_dir: options.Run,
    assignments: Annotated[
        list[str] | None,
        key_values(
            "Settings that do not affect the weights, such as keep_last=5, or a longer run. "
            "Others, such as lr=1e-4, need --change."
        ),
    ] = None,
    change: Annotated[
        bool, flag("--change", "Make the settings hold from this step on, and record that.")
    ] = False,
    from_step: Annotated[
        int | None,
        option("STEP", "Roll back to this checkpoint first. Later steps are set aside.", min=0),
    ] = None,
    new_code: options.NewCode = False,
    workers: options.Workers = None,
    inexact: options.Inexact = False,
    local: options.Local = False,
    stop_at: options.StopAt = None,
    stop_after: options.StopAfter = None,
    max_failures: options.MaxFailures = DEFAULT_MAX_FAILURES,
    address: options.Address = None,
    gpus_per_worker: options.Gpus = None,
    cpus_per_worker: options.Cpus = None,
    accelerator_type: options.AcceleratorType = None,
) -> None:
    """Resume a run from its newest checkpoint, on any number of workers."""
    _call_api(context)


@commands.command()
def sweep(
    context: typer.Context,
    space: Annotated[
        str, argument("SPACE", "A search space: a name such as quick, a .yaml or a .py.")
    ],
    assignments: Annotated[
        list[str] | None,
        key_values("Settings for every trial. A list replaces the values of a swept setting."),
    ] = None,
    recipe: Annotated[
        str | None, option("RECIPE", "Replaces the space's recipe.", "--recipe")
    ] = None,
    run_dir: options.RunDir = None,
    new_code: options.NewCode = False,
    inexact: options.Inexact = False,
    workers: Annotated[int | None, option("N", "Workers per trial.", min=1)] = None,
    concurrency: Annotated[
        int | None, option("N", "The most trials to run at once.", min=1)
    ] = None,
    stop_after: options.StopAfter = None,
    dry_run: Annotated[
        bool, flag("--dry-run", "List the trials as a tree, and train none.")
    ] = False,
    address: options.Address = None,
    gpus_per_worker: options.Gpus = None,
    cpus_per_worker: options.Cpus = None,
    accelerator_type: options.AcceleratorType = None,
) -> None:
    """Search settings with Ray Tune. Repeating the command resumes the sweep in --run-dir."""
    _call_api(context)


@commands.command()
def stop(run: Annotated[str, argument("RUN", "A run's or a sweep's directory or URI.")]) -> None:
    """Ask a live run or sweep to save and end, and wait for that.

    It asks through the folder, so it works from any machine that can write there. If nothing is
    live, it says so and exits 0. It exits 1 if the run fails or dies instead of stopping, or gives
    no answer in a minute.
    """
    import unbroken

    unbroken.stop(run)
