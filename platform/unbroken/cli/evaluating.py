"""The commands that use a run's weights: sample, eval and ema."""

import contextlib
import json
import sys
from collections.abc import Mapping
from typing import Annotated, Any

import typer

import unbroken
from unbroken.cli import options
from unbroken.cli.options import display, flag, key_values, option, parse_settings
from unbroken.settings import limits

commands = typer.Typer()


@commands.command()
def sample(
    context: typer.Context,
    run: options.Run,
    out: Annotated[
        str,
        option(
            "OUT",
            "A .png grid or an .npz for images, a .txt or .jsonl for text, a .wav for audio, "
            "or a new folder with a file for each sample.",
        ),
    ],
    assignments: options.FreeSettings = None,
    count: Annotated[
        int | None, option("N", "How many samples. By default 100, or one for each prompt.", min=1)
    ] = None,
    prompt: Annotated[
        list[str] | None, option("TEXT", "A prompt. Repeat the flag for several.", "--prompt")
    ] = None,
    prompt_file: Annotated[
        str | None, option("FILE", "A text file with one prompt on each line.", "--prompts")
    ] = None,
    labels: Annotated[
        str | None, option("A,B", "Classes to cycle through, by name or number. By default all.")
    ] = None,
    seed: Annotated[int, option("N", "The seed of the sampling noise.")] = 0,
    weights: options.Weights = None,
    step: options.Step = "last",
    new_code: options.NewCode = False,
    adm: Annotated[
        bool, flag("--adm", "Write the .npz as ADM's evaluator takes it: RGB images in arr_0.")
    ] = False,
    workers: options.PoolWorkers = None,
    address: options.PoolAddress = None,
    gpus_per_worker: options.Gpus = None,
    cpus_per_worker: options.Cpus = None,
    accelerator_type: options.AcceleratorType = None,
) -> None:
    """Generate images, text or audio with a run's model."""
    from unbroken.cli.remote import submit_reader_if_remote
    from unbroken.recipes.prompts import read_prompts

    submit_reader_if_remote(context)
    unbroken.sample(
        run,
        parse_settings(assignments),
        out=out,
        count=count,
        prompts=[*(prompt or ()), *(() if prompt_file is None else read_prompts(prompt_file))],
        labels=labels,
        seed=seed,
        weights=weights,
        step=step,
        new_code=new_code,
        adm=adm,
        workers=workers,
        address=address,
        gpus_per_worker=gpus_per_worker,
        cpus_per_worker=cpus_per_worker,
        accelerator_type=accelerator_type,
    )


@commands.command("eval")
def evaluate(
    run: options.Run,
    assignments: options.FreeSettings = None,
    features: Annotated[
        str | None,
        option(
            "NAME_OR_FILE",
            "The features in which images are compared: pixels, dinov2, a TorchScript file, "
            "or a .py file with feature_model(). By default the run's eval_features, or pixels.",
        ),
    ] = None,
    count: Annotated[
        int | None, option("N", "How many samples. By default the run's eval_samples.", min=4)
    ] = None,
    seed: Annotated[
        int | None, option("N", "The noise's seed. By default the run's val_seed.", min=0)
    ] = None,
    weights: Annotated[
        str | None, option("NAMES", "ema (the default), raw, ema2, a list such as raw,ema, or all.")
    ] = None,
    step: options.Step = "last",
    new_code: options.NewCode = False,
    as_json: options.Json = False,
) -> None:
    """Score a run: losses, Fréchet distance, precision and recall."""
    limits.SCORED_SAMPLES.check(count or 0, "--count")
    changes = parse_settings(assignments)
    with contextlib.redirect_stdout(sys.stderr):  # what a recipe prints must not spoil the JSON
        result = unbroken.evaluate(
            run,
            changes,
            features=features,
            count=count,
            seed=seed,
            weights=weights,
            step=step,
            new_code=new_code,
        )
    print(json.dumps(result, indent=1) if as_json else _format_scores(result))


def _format_scores(result: Mapping[str, Any]) -> str:
    lines = [f"Step {result['step']} of {result['run']}"]
    if result["features"]:
        lines.append(f"{result['samples']} samples against {result['real_images']} training images")
        lines.append(f"Features: {result['features']}")
    columns = result["scores"]
    metrics = list(next(iter(columns.values())))
    width = max(map(len, metrics))
    lines.append(" " * width + "".join(f"{name:>12}" for name in columns))
    for metric in metrics:
        values = (scores[metric] for scores in columns.values())
        cells = ("not finite" if value is None else f"{value:.6g}" for value in values)
        lines.append(metric.ljust(width) + "".join(f"{cell:>12}" for cell in cells))
    return "\n".join(lines)


@commands.command()
def ema(
    run: options.Run,
    assignments: Annotated[
        list[str] | None,
        key_values(
            "The EMAs to rebuild, such as ema_sigma_rel=[0.07,0.15] or ema_halflife_kimg=20. "
            "By default a range of ema_sigma_rel values."
        ),
    ] = None,
    out: Annotated[
        str | None, option("FILE", "Where the best weights go. By default in RUN/posthoc/.")
    ] = None,
    max_residual: Annotated[
        float, option("SHARE", "Refuse an EMA whose relative fitting error is above this.", min=0)
    ] = 0.05,
    new_code: options.NewCode = False,
) -> None:
    """Rebuild other EMAs from a run's snapshots, and save the best."""
    from unbroken.evaluation.posthoc_ema import rebuild_emas

    rebuild_emas(run, parse_settings(assignments), out, max_residual, display(), new_code)
