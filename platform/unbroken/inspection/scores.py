"""`unbroken eval`: what a validation in training would log for a checkpoint."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from unbroken.checkpointing.plain_names import load_plain_state_dict
from unbroken.events import Report, Warned
from unbroken.inspection.stored_run import StoredRun
from unbroken.inspection.trained import default_weights, load_weights, weight_names
from unbroken.progress_bar import progress_bar
from unbroken.recipes.recipe import NoImagesError, instantiate, restore
from unbroken.rundir.rows import finite_or_none
from unbroken.training.arithmetic import arithmetic, local_device
from unbroken.training.evaluation import Evaluator
from unbroken.training.state import load_part, weights_part


def score_run(
    location: str, changes: Mapping[str, Any], weights: str | None, step: str, report: Report
) -> dict[str, Any]:
    """The result is what `--json` prints."""
    run, device = StoredRun.open(location, changes), local_device()
    is_unchosen = "eval_features" not in changes and run.config.settings.eval_features is None
    if is_unchosen:
        run = run.changed({"eval_features": "pixels"})
    settings = run.config.settings
    wanted = weights or default_weights(settings, report)
    names = weight_names(settings) if wanted == "all" else wanted.split(",")
    checkpoint = load_weights(run, step, names, report)

    with arithmetic(settings, device):
        try:
            evaluator = _evaluator(run, device)
        except NoImagesError as error:
            if not is_unchosen:
                raise
            report(Warned(f"{error} There are only its losses."))
            evaluator = _evaluator(run.changed({"eval_features": None}), device)
        recipe = evaluator.state.recipe
        run.check_data(evaluator.data, report)
        restore(recipe, checkpoint.manifest.step, checkpoint.parts["recipe"])
        scores = {}
        for name in names:
            part = weights_part(name)
            load_part(checkpoint.parts, part, partial(load_plain_state_dict, evaluator.state.model))
            scores[name] = finite_or_none(evaluator.score(checkpoint.parts[part], full=True))
    scorer = evaluator.scorer
    return {
        "run": str(run.folder),
        "step": recipe.step,
        "features": scorer and scorer.features.description,
        "samples": scorer and settings.eval_samples,
        "real_images": scorer and scorer.real_count,
        "scores": scores,
    }


def _evaluator(run: StoredRun, device: torch.device) -> Evaluator:
    return Evaluator.alone(instantiate(run.recipe_type, run.config, device), progress_bar)


def as_text(result: Mapping[str, Any]) -> str:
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
