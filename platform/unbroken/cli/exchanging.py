"""The command that hands weights to other tools."""

from typing import Annotated

import typer

from unbroken.cli import options
from unbroken.cli.options import option

commands = typer.Typer()


@commands.command()
def export(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE", help="A run, a checkpoint, or another trainer's file or folder."
        ),
    ],
    out: Annotated[
        str,
        typer.Argument(
            metavar="OUT", help="A .safetensors or .pt file. With --layout, a prefix or a folder."
        ),
    ],
    assignments: Annotated[list[str] | None, options.assignments("Settings for --recipe.")] = None,
    weights: options.Weights = None,
    step: Annotated[
        str | None,
        option(
            "STEP", "last, best or a step. By default the last, or a staged run's best.", "--step"
        ),
    ] = None,
    layout: Annotated[
        str | None,
        option("NAME", "five-file (OUT-model.th, ...) or split (OUT/pytorch_model_ema.pt, ...)."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace what is at OUT.")] = False,
    recipe: Annotated[
        str | None,
        option("RECIPE", "Only for an unnamed EMA that shapes alone cannot pair.", "--recipe"),
    ] = None,
) -> None:
    """Write clean weights from a run, or from another trainer's checkpoint."""
    from unbroken.errors import InputError
    from unbroken.exchange import export as exporting
    from unbroken.launching.descent import trained_by
    from unbroken.launching.display import Display
    from unbroken.settings.text import parse_assignments

    if assignments and not recipe:
        raise InputError(f"{assignments[0]!r} is one argument too many. Settings need --recipe.")
    trainable = trained_by(recipe, parse_assignments(assignments or [])) if recipe else None
    exporting.export(
        source,
        out,
        Display(),
        weights=weights,
        step=step,
        layout=layout,
        overwrite=overwrite,
        trainable=trainable,
    )
