"""The commands."""

from typing import Annotated, Any

import typer

from unbroken import __version__
from unbroken.cli import options
from unbroken.cli.options import option
from unbroken.launching.request import DEFAULT_MAX_FAILURES

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"unbroken {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Train PyTorch models on Ray. Kill a run, resume it on any number of workers, and it ends
    with the same bits.

    Exit status: 0 done or stopped as asked, 1 failed or diverged, 2 bad input, 128+N signal N.
    """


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


@app.command()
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


@app.command()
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


@app.command()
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


@app.command()
def sample(
    run: options.Run,
    out: Annotated[str, option("FILE", "A .png grid, or an .npz of images and labels.")],
    assignments: Annotated[
        list[str] | None, options.assignments("The recipe's free options, such as guidance=2.")
    ] = None,
    count: Annotated[int, option("N", "How many images.", min=1)] = 100,
    weights: Annotated[str | None, option("NAME", "raw, ema (the default), ema2, ...")] = None,
    step: Annotated[str, option("STEP", "last, best or a step.", "--step")] = "last",
    seed: Annotated[int, option("N", "Keys the noise.")] = 0,
) -> None:
    """Draw images from a run."""
    from unbroken.inspection.sampling import sample_to_file
    from unbroken.launching.display import Display
    from unbroken.settings.text import parse_assignments

    changes = parse_assignments(assignments or [])
    sample_to_file(
        run, out, changes, count=count, weights=weights, step=step, seed=seed, report=Display()
    )


@app.command()
def ema(
    run: options.Run,
    assignments: Annotated[
        list[str] | None,
        options.assignments(
            "The EMAs to rebuild, such as ema_sigma_rel=[0.07,0.15] or ema_halflife_kimg=20. "
            "By default a range of widths."
        ),
    ] = None,
    out: Annotated[
        str | None, option("FILE", "Where the best weights go. By default in RUN/posthoc/.")
    ] = None,
    max_residual: Annotated[
        float, option("SHARE", "Refuse a profile that the snapshots fit worse than this.", min=0)
    ] = 0.05,
) -> None:
    """Rebuild other EMAs from a run's snapshots, and save the best."""
    from unbroken.inspection.posthoc import rebuild_emas
    from unbroken.launching.display import Display
    from unbroken.settings.text import parse_assignments

    rebuild_emas(run, parse_assignments(assignments or []), out, max_residual, Display())
