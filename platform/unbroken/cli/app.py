"""The commands and their flags."""

from typing import Annotated

import typer

from unbroken import __version__
from unbroken.launching.request import DEFAULT_MAX_FAILURES

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Run = Annotated[str, typer.Argument(metavar="RUN", help="The run's directory or URI.")]
Assignments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...",
        help="Settings, such as lr=3e-4, betas=[0.9,0.99] or max_grad_norm=null.",
        show_default=False,
    ),
]
Workers = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        help="Ray workers, each with a GPU if there are any. "
        "By default one per microbatch, as far as they fit.",
    ),
]
Local = Annotated[bool, typer.Option("--local", help="Run in this process, without Ray.")]
StopAt = Annotated[
    int | None, typer.Option(metavar="STEP", help="Save and stop here. No schedule changes.")
]
StopAfter = Annotated[
    str | None, typer.Option(metavar="TIME", help="Save and stop after, say, 3h50m.")
]
MaxFailures = Annotated[
    int, typer.Option(metavar="N", help="Restarts allowed after workers die; -1 for no limit.")
]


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


@app.command()
def train(
    recipe: Annotated[
        str,
        typer.Argument(
            metavar="RECIPE", help="A name such as edm, file.py, file.py:Class or module:Class."
        ),
    ],
    assignments: Assignments = None,
    config: Annotated[
        str | None, typer.Option(metavar="FILE", help="YAML settings. KEY=VALUE overrides them.")
    ] = None,
    run_dir: Annotated[
        str | None,
        typer.Option(
            metavar="DIR_OR_URI", help="A path, s3://... or gs://... By default runs/NNN-RECIPE."
        ),
    ] = None,
    workers: Workers = None,
    local: Local = False,
    stop_at: StopAt = None,
    stop_after: StopAfter = None,
    max_failures: MaxFailures = DEFAULT_MAX_FAILURES,
) -> None:
    """Train a recipe. The same command again resumes the run in --run-dir."""
    from unbroken import api
    from unbroken.settings.text import parse_assignments

    api.train(
        recipe,
        parse_assignments(assignments or []),
        config=config,
        run_dir=run_dir,
        workers=workers,
        local=local,
        stop_at=stop_at,
        stop_after=stop_after,
        max_failures=max_failures,
    )


@app.command()
def resume(
    run: Run,
    assignments: Assignments = None,
    workers: Workers = None,
    local: Local = False,
    stop_at: StopAt = None,
    stop_after: StopAfter = None,
    max_failures: MaxFailures = DEFAULT_MAX_FAILURES,
) -> None:
    """Go on with a run from its newest good checkpoint, on any number of workers."""
    from unbroken import api
    from unbroken.settings.text import parse_assignments

    api.resume(
        run,
        parse_assignments(assignments or []),
        workers=workers,
        local=local,
        stop_at=stop_at,
        stop_after=stop_after,
        max_failures=max_failures,
    )


@app.command()
def sample(
    run: Run,
    out: Annotated[
        str, typer.Option(metavar="FILE", help="A .png grid, or an .npz of images and labels.")
    ],
    assignments: Assignments = None,
    count: Annotated[int, typer.Option(metavar="N", min=1, help="How many images.")] = 100,
    weights: Annotated[
        str | None, typer.Option(metavar="NAME", help="raw, ema (the default), ema2, ...")
    ] = None,
    step: Annotated[
        str, typer.Option("--step", metavar="STEP", help="last, best or a step.")
    ] = "last",
    seed: Annotated[int, typer.Option(metavar="N", help="Keys the noise.")] = 0,
) -> None:
    """Draw images from a run. KEY=VALUE sets the recipe's free options, such as guidance=2."""
    from unbroken.launching.display import Display
    from unbroken.sampling import sample_to_file
    from unbroken.settings.text import parse_assignments

    changes = parse_assignments(assignments or [])
    sample_to_file(
        run, out, changes, count=count, weights=weights, step=step, seed=seed, report=Display()
    )
