"""The `eval` command."""

import contextlib
import json
import sys
from collections.abc import Mapping
from typing import Annotated, Any

import typer

import unbroken
from unbroken.cli import options
from unbroken.cli.options import key_values, option, parse_settings
from unbroken.settings import limits
from unbroken.wording import printable

commands = typer.Typer()


@commands.command("eval")
def evaluate(
    context: typer.Context,
    run: options.Trained,
    assignments: Annotated[
        list[str] | None,
        key_values(
            "Settings that do not affect training. A list scores each, as in guidance=[0,1]."
        ),
    ] = None,
    features: Annotated[
        str | None,
        option(
            "NAME_OR_FILE",
            "The features in which images are compared: pixels, inception, dinov2-large, dinov2, "
            "or a model's file or folder. By default the run's eval_features, or pixels.",
        ),
    ] = None,
    reference: Annotated[
        str | None, option("FILE", "A paper's statistics to compare with: an .npz of mu and sigma.")
    ] = None,
    count: Annotated[
        int | None,
        option(
            "N",
            "How many samples. By default the run's eval_samples, "
            "or 50,000 with --features inception or dinov2-large.",
            min=4,
        ),
    ] = None,
    seed: Annotated[
        int | None, option("N", "The noise's seed. By default the run's val_seed.", min=0)
    ] = None,
    weights: Annotated[
        str | None, option("NAMES", f"{options.WEIGHTS} Or a list such as raw,ema, or all.")
    ] = None,
    step: options.Step = None,
    new_code: options.NewCode = False,
    as_json: options.Json = False,
    workers: options.PoolWorkers = None,
    address: options.PoolAddress = None,
    gpus_per_worker: options.Gpus = None,
    cpus_per_worker: options.Cpus = None,
    accelerator_type: options.AcceleratorType = None,
) -> None:
    """Score a run's losses and samples, and keep the results in it."""
    from unbroken.cli.remote import submit_reader_if_remote

    limits.SCORED_SAMPLES.check(count or 0, "--count")
    submit_reader_if_remote(context)
    changes = parse_settings(assignments)
    with contextlib.redirect_stdout(sys.stderr):  # what a recipe prints must not spoil the JSON
        result = unbroken.evaluate(
            run,
            changes,
            features=features,
            reference=reference,
            count=count,
            seed=seed,
            weights=weights,
            step=step,
            new_code=new_code,
            workers=workers,
            address=address,
            gpus_per_worker=gpus_per_worker,
            cpus_per_worker=cpus_per_worker,
            accelerator_type=accelerator_type,
        )
    print(json.dumps(result, indent=1) if as_json else _format_scores(result))


def _format_scores(result: Mapping[str, Any]) -> str:
    from unbroken.settings.text import show_assignments

    lines = [f"Step {result['step']} of {result['run']}"]
    if result["samples"] and result["real_images"]:
        lines.append(f"{result['samples']} samples against {result['real_images']} training images")
    if result["samples"] and result["reference"]:
        lines.append(f"{result['samples']} samples against {printable(result['reference'])}")
    if result["features"]:
        lines.append(f"Features: {result['features']}")
    shared = {key: value for key, value in result["settings"].items() if value is not None}
    lines += [f"Settings: {show_assignments(shared)}", ""]

    results = result["results"]
    varied = [key for key in results[0]["settings"] if key not in result["settings"]]
    metrics = list(dict.fromkeys(name for each in results for name in each["scores"]))
    table = [["weights", *varied, *metrics]]
    for each in results:
        values = (
            show_assignments({key: each["settings"][key]}).partition("=")[2] for key in varied
        )
        scores = (each["scores"].get(name, "") for name in metrics)
        table.append([each["weights"], *values, *map(_show_score, scores)])
    if not varied:  # then a few weights have many scores
        table = [list(column) for column in zip(*table, strict=True)]
    table = [list(map(printable, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for first, *rest in table:
        lines.append("  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]))
    if len(results) > 1 and result["best"]:
        lines += ["", f"Best by {result['metric']}: --weights {printable(result['best'])}"]
    return "\n".join(lines)


def _show_score(value: Any) -> str:
    return "not finite" if value is None else value if value == "" else f"{value:.6g}"
