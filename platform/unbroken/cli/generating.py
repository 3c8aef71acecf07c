"""The commands that put a run's weights to use."""

from typing import Annotated

import typer

from unbroken.cli import options
from unbroken.cli.options import option

commands = typer.Typer()


@commands.command()
def sample(
    run: options.Run,
    out: Annotated[
        str, option("OUT", "A .png grid, an .npz of images and labels, or a new folder of PNGs.")
    ],
    assignments: Annotated[
        list[str] | None,
        options.assignments(
            "Free settings, such as guidance=2, sampler_steps=50 or sample_batch_size=32."
        ),
    ] = None,
    count: Annotated[int, option("N", "How many images.", min=1)] = 100,
    labels: Annotated[
        str | None, option("A,B", "Classes that take turns, by name or number. By default all.")
    ] = None,
    seed: Annotated[int, option("N", "Keys the noise.")] = 0,
    weights: options.Weights = None,
    step: options.Step = "last",
) -> None:
    """Draw images from a run."""
    from unbroken.inspection.sampling import sample_to
    from unbroken.launching.display import Display
    from unbroken.settings.text import parse_assignments

    sample_to(
        run,
        out,
        parse_assignments(assignments or []),
        count=count,
        weights=weights,
        step=step,
        seed=seed,
        labels=labels,
        report=Display(),
    )


@commands.command("eval")
def evaluate(
    run: options.Run,
    assignments: Annotated[
        list[str] | None,
        options.assignments("Free settings, such as guidance=0 or eval_real_images=50000."),
    ] = None,
    features: Annotated[
        str | None,
        option(
            "NAME_OR_FILE",
            "pixels, dinov2, a TorchScript file, or a .py file with feature_model(). "
            "By default the run's eval_features, or pixels.",
        ),
    ] = None,
    count: Annotated[
        int | None, option("N", "How many samples. By default the run's eval_samples.", min=4)
    ] = None,
    seed: Annotated[
        int | None, option("N", "Keys the noise. By default the run's val_seed.", min=0)
    ] = None,
    weights: Annotated[
        str | None, option("NAMES", "ema (the default), raw, ema2, a list as in raw,ema, or all.")
    ] = None,
    step: options.Step = "last",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
) -> None:
    """Score a run: losses, Fréchet distance, precision and recall."""
    import contextlib
    import json
    import sys

    from unbroken.inspection.scores import as_text, score_run
    from unbroken.launching.display import Display
    from unbroken.settings.text import parse_assignments

    flags = {"eval_features": features, "eval_samples": count, "val_seed": seed}
    changes = parse_assignments(assignments or [])
    changes |= {key: value for key, value in flags.items() if value is not None}
    with contextlib.redirect_stdout(sys.stderr):  # what a recipe prints must not spoil the JSON
        result = score_run(run, changes, weights, step, Display())
    print(json.dumps(result, indent=1) if as_json else as_text(result))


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
