"""The `export` command."""

from typing import Annotated

import typer

import unbroken
from unbroken.cli import options
from unbroken.cli.options import argument, flag, key_values, option, parse_settings
from unbroken.errors import InputError

commands = typer.Typer()


@commands.command()
def export(
    source: Annotated[
        str,
        argument("SOURCE", "A run, a sweep, a checkpoint, or another trainer's file or folder."),
    ],
    out: Annotated[
        str, argument("OUT", "A .safetensors or .pt file. With --layout, a prefix or a folder.")
    ],
    assignments: Annotated[
        list[str] | None,
        key_values("Settings for --recipe or --layout pretrained, or data=MOVED."),
    ] = None,
    weights: options.Weights = None,
    step: Annotated[
        str | None,
        option(
            "STEP",
            "last, best or a step. By default last, but best for a source in the staged layout.",
            "--step",
        ),
    ] = None,
    layout: Annotated[
        str | None,
        option(
            "NAME",
            "pretrained (what the model's save_pretrained writes), five-file (OUT-model.th, ...) "
            "or split (OUT/pytorch_model_ema.pt, ...).",
        ),
    ] = None,
    overwrite: Annotated[bool, flag("--overwrite", "Replace what is at OUT.")] = False,
    recipe: Annotated[
        str | None,
        option(
            "RECIPE",
            "Needed only to name the tensors of an EMA that is stored as a plain list.",
            "--recipe",
        ),
    ] = None,
    new_code: options.NewCode = False,
    key: Annotated[
        str | None, option("KEY", "Which state dict of another trainer's checkpoint is the model.")
    ] = None,
    prefix: options.Prefix = None,
) -> None:
    """Export the weights of a run or of another trainer's checkpoint."""
    extra = [each for each in assignments or () if not each.startswith("data=")]
    if extra and not recipe and layout != "pretrained":
        raise InputError(f"{extra[0]!r} is one argument too many. Settings need --recipe.")
    unbroken.export(
        source,
        out,
        parse_settings(assignments),
        weights=weights,
        step=step,
        layout=layout,
        overwrite=overwrite,
        recipe=recipe,
        new_code=new_code,
        key=key,
        prefix=prefix,
    )
