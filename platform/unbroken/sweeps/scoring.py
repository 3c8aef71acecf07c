"""Scoring a trial's variants from its checkpoint, as separate runs would in their validation.

The run keeps each score as soon as it is known, so a leg that is killed here loses only one.
"""

import contextlib
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from unbroken.checkpointing.metrics import Metric
from unbroken.checkpointing.weight_sets import RAW
from unbroken.evaluation.trained import ModelLoader
from unbroken.launch.launcher import Launcher
from unbroken.launch.score_grid import score_grid
from unbroken.launch.signals import StopFlag
from unbroken.launch.tasks import MapTasks, StartWorker
from unbroken.monitoring.events import EventSink
from unbroken.recipes.reference import RecipeReference
from unbroken.run.run import RunReader
from unbroken.run.scores import kept_scores
from unbroken.settings.changes import changes_between, is_free
from unbroken.settings.secret_options import secret_keys
from unbroken.sweeps.variants import Metrics, Values, Variant, identify, metrics_of


class ScoringInterrupted(Exception):
    """The sweep was asked to stop."""


def score_variants(
    run: RunReader,
    recipe: RecipeReference,
    settings: Mapping[str, Any],
    step: int,
    variants: Sequence[Variant],
    launcher: Launcher,
    report: EventSink,
    stop_flag: StopFlag,
) -> dict[str, Metrics]:
    """By their names, the variants that are not logged. `settings` give the recipe's secrets."""
    if not (variants := [variant for variant in variants if not variant.is_logged]):
        return {}
    details = run.checkpoints.manifest(step).run_details
    secrets = {key: settings[key] for key in secret_keys(recipe.load().Options)}
    loader = ModelLoader(run, recipe, secrets, needs_data=True)
    # A resume may have changed free values since this step was validated.
    since = (c for c in changes_between(details.settings, loader.config) if c.key not in secrets)
    loader = loader.changed({c.key: c.old for c in since if is_free(c.key, loader.config.options)})

    own = loader.config.values()
    wanted: dict[str, tuple[Values, dict[str, None]]] = {}
    for variant in variants:
        needed = [] if _agrees(variant.free, own) else [RAW]  # or else the validation has them
        if variant.is_rebuilt or (needed and variant.weights in loader.weight_names):
            needed.append(variant.weights)
        wanted.setdefault(identify(variant.free), (variant.free, {}))[1].update(
            dict.fromkeys(needed)
        )
    grids: dict[tuple[str, ...], list[Values]] = defaultdict(list)
    for free, weights in wanted.values():
        if weights:
            grids[*weights].append(free)

    stoppable = cast(Launcher, _Stoppable(launcher, stop_flag))
    cells = {}
    for names, choices in grids.items():
        found = score_grid(loader, step, names, choices, stoppable, report)
        for (free, name), kept in zip(itertools.product(choices, names), found, strict=True):
            cells[name, identify(free)] = kept.scores
    return {variant.name: _row(variant, details.metrics, cells) for variant in variants}


def recall_variants(
    run: RunReader, step: int, logged: Metrics, variants: Sequence[Variant]
) -> list[Metrics]:
    """The rows of the variants that were once scored at `step`, whose checkpoint may be gone."""
    was_scored = not all(variant.is_logged for variant in variants)
    kept = [each for each in kept_scores(run) if each.step == step] if was_scored else []
    cells = {
        (each.weights, identify(variant.free)): each.scores
        for each in kept
        for variant in variants
        if _agrees(each.settings, run.record.settings | variant.free)
    }
    return [_row(variant, logged, cells) for variant in variants]


def _agrees(some: Values, settings: Values) -> bool:
    return identify(some) == identify(
        {key: settings.get(key, value) for key, value in some.items()}
    )


def _row(variant: Variant, logged: Metrics, cells: Mapping[tuple[str, str], Metrics]) -> Metrics:
    """The validation row of a run that had only this variant."""
    row = metrics_of(logged, variant.weights)
    for weights, suffix in ((RAW, RAW), (variant.weights, "ema")):
        if scores := cells.get((weights, identify(variant.free))):
            # None of the logged scores stays, since a score's name may depend on the free values.
            scored = (name for name in row if name.startswith(("val_", "train_eval_")))
            for name in [name for name in scored if Metric.parse(name).weights == suffix]:
                del row[name]
            row |= {str(Metric(quantity, suffix)): value for quantity, value in scores.items()}
    return row


@dataclasses.dataclass
class _Stoppable:
    """A trial's launcher, whose pool ends between two tasks if the sweep is to stop."""

    launcher: Launcher
    stop_flag: StopFlag

    def __getattr__(self, name: str) -> Any:
        return getattr(self.launcher, name)

    @contextlib.contextmanager
    def pool(self, start: StartWorker, report: EventSink, threads: int) -> Iterator[MapTasks]:
        self.launcher.close()  # the workers that it has kept for training hold the hardware
        with self.launcher.pool(start, report, threads) as map_tasks:

            def until_stopped(tasks: Sequence[Any]) -> Iterator[Any]:
                results = map_tasks(tasks)
                for _ in tasks:
                    if self.stop_flag():
                        raise ScoringInterrupted
                    yield next(results)

            yield until_stopped
