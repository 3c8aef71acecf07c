"""`unbroken eval` as a function. Its keyword arguments are the command's flags."""

import contextlib
import itertools
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from unbroken.checkpointing.weight_sets import posthoc_profile, weights_name
from unbroken.errors import InputError
from unbroken.evaluation.sample_scores import default_changes
from unbroken.evaluation.trained import ModelLoader
from unbroken.launch.display import Display
from unbroken.launch.launcher import pool_launcher
from unbroken.launch.options import Hardware
from unbroken.launch.score_grid import score_grid
from unbroken.monitoring.events import Warned
from unbroken.recipes.importer import own_imports
from unbroken.recipes.recipe import NoImagesError, Recipe, overrides
from unbroken.run.scores import KeptScore, best_of, main_metric
from unbroken.settings import limits
from unbroken.settings.changes import is_free
from unbroken.settings.config import resolve
from unbroken.settings.text import show_assignments
from unbroken.storage.location import LocationLike


@own_imports()
def evaluate(
    run_dir: LocationLike,
    settings: Mapping[str, Any] | None = None,
    *,
    features: str | None = None,
    reference: LocationLike | None = None,
    count: int | None = None,
    seed: int | None = None,
    weights: LocationLike | Sequence[LocationLike] | None = None,
    step: int | str | None = None,
    recipe: str | Path | type[Recipe] | None = None,
    new_code: bool = False,
    workers: int | str | tuple[int, int] | None = None,
    address: str | None = None,
    gpus_per_worker: float | None = None,
    cpus_per_worker: float | None = None,
    accelerator_type: str | None = None,
) -> dict[str, Any]:
    """Score a run's checkpoint, and return what `unbroken eval --json` prints.

    `weights` and each free option in `settings` may be a list, and every combination is scored.
    The run keeps the results. `recipe` is for a class that the run cannot find itself, such as one
    from a notebook's cell.
    """
    limits.SCORED_SAMPLES.check(count or 0, "count")
    hardware = Hardware(gpus_per_worker, cpus_per_worker, accelerator_type)
    launcher = pool_launcher(workers, address, hardware)
    flags = {"eval_features": features, "eval_samples": count, "val_seed": seed}
    flags["eval_reference"] = None if reference is None else os.fspath(reference)
    changes = {**(settings or {}), **{k: v for k, v in flags.items() if v is not None}}
    if isinstance(chosen := changes.get("eval_features"), str | os.PathLike):
        changes = default_changes(os.fspath(chosen)) | changes
    changes = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in changes.items()}  # NumPy's
    lists = {k: list(v) for k, v in changes.items() if isinstance(v, list | tuple | range)}
    single = {key: value for key, value in changes.items() if key not in lists}
    report = Display()
    loader = ModelLoader.open(
        run_dir,
        single,
        recipe=recipe,
        new_code=new_code,
        report=report,
        needs_data=True,
        varied=lists,
    )
    axes = {key: values for key, values in lists.items() if _is_axis(loader, key, values)}
    if "data" in axes and not is_free("data", loader.config.options):
        raise InputError("Scores on other data cannot be ranked together. Give one data=PATH.")
    loader = loader.changed({key: changes[key] for key in lists.keys() - axes.keys()})
    limits.SCORED_COMBINATIONS.check(math.prod(map(len, axes.values())), "The grid")
    options = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    names = _weights_names(weights, loader) if weights else [loader.default_weights(report)]

    def score(more: Mapping[str, Any]) -> list[KeptScore]:
        return score_grid(loader.changed(more), step, names, options, launcher, report)

    wanted = loader.config.settings
    if wanted.eval_reference and not wanted.eval_features and "eval_features" not in axes:
        raise InputError("Name the features that the reference has, as in --features inception.")
    with contextlib.closing(launcher):
        if "eval_features" in changes or wanted.eval_features is not None or _is_text(loader):
            return _summary(loader, score({}))
        try:
            return _summary(loader, score({"eval_features": "pixels"}))
        except NoImagesError as error:
            report(Warned(f"{error} Only the losses are reported."))
        return _summary(loader, score({}))


def _is_text(loader: ModelLoader) -> bool:
    stored = loader.run.last_attempt().provenance
    has_vocabulary = stored is not None and "vocabulary" in stored.fingerprints
    return has_vocabulary and not overrides(loader.recipe_type, "images")


def _is_axis(loader: ModelLoader, key: str, values: list[Any]) -> bool:
    """A list is one value if the key takes it as such. A list of lists then has several."""

    def takes(value: Any) -> bool:
        try:
            resolve(loader.recipe_type.Options, loader.config.values(), {key: value})
        except InputError:
            return False
        return True

    return not takes(values) and any(map(takes, values))


def _weights_names(given: LocationLike | Sequence[LocationLike], loader: ModelLoader) -> list[str]:
    """`raw,ema`, `all` and `sigma_rel=[0.05,0.1]` each stand for several."""
    names: list[str] = []
    several: Any = given if isinstance(given, list | tuple) else [given]
    for text in map(os.fspath, several):
        if "," in text and os.path.isfile(text):  # noqa: PTH113 (never raises)
            names.append(text)
            continue
        for word in map(str.strip, text.replace("sigma_rel=[", "sigma_rel=").strip("[").split(",")):
            word = word.removesuffix("]")
            is_next_width = names and posthoc_profile(names[-1]) and re.fullmatch(r"[\d.e-]+", word)
            word = f"sigma_rel={word}" if is_next_width else word
            names += loader.weight_names if word == "all" else [weights_name(word)]
    return list(dict.fromkeys(names))


def _summary(loader: ModelLoader, found: list[KeptScore]) -> dict[str, Any]:
    first = found[0]
    varied = [
        k for k, value in first.settings.items() if any(r.settings[k] != value for r in found)
    ]

    def label(result: KeptScore) -> str:
        return (
            f"{result.weights} {show_assignments({k: result.settings[k] for k in varied})}".strip()
        )

    results = {label(result): result for result in found}
    metric, mode = main_metric(first.scores, loader.config.values())
    # Results with other seeds or counts are no rivals.
    best = best_of(found, metric, mode) if {*varied} <= first.options.keys() else None
    return {
        "run": str(loader.run.folder),
        "step": first.step,
        **dict.fromkeys(("features", "samples", "real_images", "reference")),
        **_shared([result.method for result in found]),
        "settings": _shared([result.settings for result in found]),
        "scores": {name: result.scores for name, result in results.items()},
        "metric": metric,
        "best": best and label(best),
        "results": [
            {
                "weights": r.weights,
                "ema": r.ema,
                "settings": r.settings,
                **r.method,
                "scores": r.scores,
            }
            for r in results.values()
        ],
    }


def _shared(rows: list[dict[str, Any]]) -> dict[str, Any]:
    return {k: value for k, value in rows[0].items() if all(row.get(k) == value for row in rows)}
