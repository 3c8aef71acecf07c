"""`unbroken eval` as a function. Its keyword arguments are the command's flags."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from unbroken.checkpointing.metrics import finite_or_none
from unbroken.checkpointing.reader import Checkpoint
from unbroken.checkpointing.weight_sets import weights_part
from unbroken.errors import InputError
from unbroken.evaluation.evaluator import Evaluator, validation_batch_size
from unbroken.evaluation.swapped_halves import fault_of_validation
from unbroken.evaluation.trained import ModelLoader
from unbroken.launch.display import Display
from unbroken.launch.launcher import launcher_for
from unbroken.launch.options import LaunchOptions
from unbroken.launch.tasks import DoTask
from unbroken.monitoring.events import EventSink, Warned
from unbroken.monitoring.progress_bar import progress_bar
from unbroken.parallel.sharding.layout import Layout
from unbroken.recipes.importer import own_imports
from unbroken.recipes.recipe import NoImagesError, Recipe
from unbroken.run.choosing_code import recipe_to_read
from unbroken.run.run import RunReader
from unbroken.settings import limits
from unbroken.storage.location import LocationLike

_LAUNCH_OPTIONS = LaunchOptions(local=True)


@own_imports()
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
    new_code: bool = False,
) -> dict[str, Any]:
    """Score a run's checkpoint, and return what `unbroken eval --json` prints.

    `recipe` is for a class that the run cannot find itself, such as one from a notebook's cell.
    """
    limits.SCORED_SAMPLES.check(count or 0, "count")
    flags = {"eval_features": features, "eval_samples": count, "val_seed": seed}
    changes = {**(settings or {}), **{k: v for k, v in flags.items() if v is not None}}
    run, report = RunReader(run_dir), Display()
    loader = ModelLoader(
        run, recipe_to_read(run, recipe, new_code, report), changes, needs_data=True
    )
    needs_images = "eval_features" in changes or loader.config.settings.eval_features is not None
    if not needs_images:
        loader.change({"eval_features": "pixels"})
    wanted = weights or loader.default_weights(report)
    names = loader.weight_names if wanted == "all" else wanted.split(",")
    checkpoint = loader.read_checkpoint(step, names, report)

    start = _Scoring(loader, checkpoint, names[0], needs_images).start
    launcher, threads = launcher_for(_LAUNCH_OPTIONS), loader.config.settings.threads
    with launcher.pool(start, report, threads) as map_tasks:
        scores, methods = zip(*map_tasks(names), strict=True)
    return {
        "run": str(run.folder),
        "step": checkpoint.manifest.step,
        **methods[-1],
        "scores": dict(zip(names, scores, strict=True)),
    }


@dataclass
class _Scoring:
    """A task is the name of a set of weights. It gives the scores, and how samples were scored."""

    loader: ModelLoader
    checkpoint: Checkpoint
    first_weights: str
    needs_images: bool  # or else a recipe that draws none gets only its losses

    @contextlib.contextmanager
    def start(self, device: torch.device, report: EventSink) -> Iterator[DoTask]:
        evaluator: Evaluator | None = None

        def score(name: str) -> tuple[dict[str, Any], dict[str, Any]]:
            nonlocal evaluator
            weights = self.checkpoint.parts[weights_part(name)]
            size = validation_batch_size(setup.config.settings)
            if not evaluator and (fault := fault_of_validation(setup, weights, Layout(), size)):
                raise InputError(f"{fault}\nThen give --new-code, so that `eval` uses the edit.")
            try:
                evaluator = evaluator or Evaluator(setup, track=progress_bar, report=report)
                scores = evaluator.score(weights, full=True)
            except NoImagesError as error:
                if self.needs_images:
                    raise
                report(Warned(f"{error} Only the losses are reported."))
                evaluator = Evaluator(setup, track=progress_bar, score_samples=False, report=report)
                scores = evaluator.score(weights, full=True)
            scorer = evaluator.scorer
            return finite_or_none(scores), {
                "features": scorer and scorer.features.description,
                "samples": scorer and self.loader.config.settings.eval_samples,
                "real_images": scorer and scorer.real_count,
            }

        with self.loader.build(self.checkpoint, self.first_weights, device, report) as setup:
            yield score
