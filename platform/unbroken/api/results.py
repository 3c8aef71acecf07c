"""What `sample`, `eval` and `export` do, as functions. The keyword arguments are their flags.

Each takes `recipe` for a class that the run cannot find itself, such as one from a notebook's cell.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from unbroken.errors import InputError
from unbroken.evaluation.evaluator import score_run
from unbroken.evaluation.sampling import sample_to
from unbroken.interop.export import export as export_weights
from unbroken.interop.export import trainable_names_of
from unbroken.interop.pretrained import export_pretrained
from unbroken.launch.display import Display
from unbroken.recipes.recipe import Recipe
from unbroken.recipes.reference import recipe_given
from unbroken.run.run import RunReader
from unbroken.samples import Samples
from unbroken.settings import limits
from unbroken.storage.location import LocationLike


def sample(
    run_dir: LocationLike,
    settings: Mapping[str, Any] | None = None,
    *,
    out: LocationLike | None = None,
    count: int | None = None,
    prompts: str | Sequence[str] = (),
    labels: str | Sequence[int | str] | None = None,
    seed: int = 0,
    weights: str | None = None,
    step: int | str = "last",
    recipe: str | Path | type[Recipe] | None = None,
) -> Samples | None:
    """Generate with a run's model, and write to `out`. Without `out`, return the samples.

    They have `items` (uint8 arrays of H×W×C, texts, or int16 arrays of frames × channels),
    `labels` and `captions`.
    """
    if count is not None and count < 1:
        raise InputError(f"count must be at least 1, not {count}.")
    return sample_to(
        RunReader(run_dir, recipe_given(recipe)),
        None if out is None else os.fspath(out),
        settings or {},
        count=count,
        weights=weights,
        step=step,
        seed=seed,
        labels=labels,
        prompts=[prompts] if isinstance(prompts, str) else list(prompts),
        report=Display(),
    )


def evaluate(
    run_dir: LocationLike,
    settings: Mapping[str, Any] | None = None,
    *,
    features: str | None = None,
    count: int | None = None,
    seed: int | None = None,
    weights: str | None = None,
    step: int | str = "last",
    recipe: str | Path | type[Recipe] | None = None,
) -> dict[str, Any]:
    """Score a run's checkpoint, and return what `unbroken eval --json` prints."""
    limits.SCORED_SAMPLES.check(count or 0, "count")
    flags = {"eval_features": features, "eval_samples": count, "val_seed": seed}
    changes = {**(settings or {}), **{k: v for k, v in flags.items() if v is not None}}
    return score_run(RunReader(run_dir, recipe_given(recipe)), changes, weights, step, Display())


def export(
    source: LocationLike,
    out: LocationLike,
    settings: Mapping[str, Any] | None = None,
    *,
    weights: str | None = None,
    step: int | str | None = None,
    layout: str | None = None,
    overwrite: bool = False,
    recipe: str | Path | type[Recipe] | None = None,
    key: str | None = None,
    prefix: str | None = None,
) -> None:
    """Write the weights of a run, or of another trainer's checkpoint, to `out`."""
    given, which = recipe_given(recipe), None if step is None else str(step)
    common: dict[str, Any] = {"weights": weights, "step": which, "overwrite": overwrite}
    if layout == "pretrained":
        if key or prefix:
            raise InputError("--layout pretrained takes a run's model whole: no --key or --prefix.")
        export_pretrained(source, out, Display(), changes=settings, recipe=given, **common)
        return
    if settings and not given:
        raise InputError("Settings need a recipe, or the layout `pretrained`.")
    trainable = trainable_names_of(given, settings or {}) if given else None
    export_weights(
        source, out, Display(), layout=layout, trainable=trainable, key=key, prefix=prefix, **common
    )
