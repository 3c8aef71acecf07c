"""The commands that put a run's weights to use."""

from typing import Annotated

import typer

from unbroken.cli import options
from unbroken.cli.options import option

commands = typer.Typer()


@commands.command()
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


@commands.command()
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
