"""The commands that use a run's weights: sample and ema."""

from typing import Annotated

import typer

import unbroken
from unbroken.cli import options
from unbroken.cli.options import display, flag, key_values, option, parse_settings

commands = typer.Typer()


@commands.command()
def sample(
    context: typer.Context,
    run: options.Trained,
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
    step: options.Step = None,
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


@commands.command()
def ema(
    run: options.Trained,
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
