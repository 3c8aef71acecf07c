"""Scoring sets of weights under free options, and keeping each result in the run as it comes."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from unbroken.checkpointing.metrics import finite_or_none
from unbroken.checkpointing.reader import Checkpoint
from unbroken.checkpointing.weight_sets import named_emas, posthoc_profile, weights_part
from unbroken.credentials import redacted
from unbroken.determinism.digests import joint_digest
from unbroken.errors import InputError
from unbroken.evaluation.evaluator import Evaluator, attributes_restored, validation_batch_size
from unbroken.evaluation.sample_scores import scoring_identity
from unbroken.evaluation.score_sources import (
    code_digest,
    data_digest,
    files_named_by,
    free_options,
    scoring_settings,
)
from unbroken.evaluation.swapped_halves import fault_of_validation
from unbroken.evaluation.trained import ModelLoader
from unbroken.launch.launcher import Launcher
from unbroken.launch.score_pool import Prepare, score_cells
from unbroken.monitoring.events import EventSink, Info, Warned
from unbroken.monitoring.progress_bar import progress_bar
from unbroken.parallel.sharding.layout import Layout
from unbroken.recipes.setup import Setup
from unbroken.run.attempts import attempt_numbers
from unbroken.run.scores import KeptScore, keep_score, read_score
from unbroken.settings.config import Config


@dataclass(frozen=True)
class Cell:
    weights: str
    changes: Mapping[str, Any]


def score_grid(
    loader: ModelLoader,
    step: int | str | None,
    weights: Sequence[str],
    options: Sequence[Mapping[str, Any]],
    launcher: Launcher,
    report: EventSink,
) -> list[KeptScore]:
    """A result for each of `options` with each of `weights`, with the numbers of a validation.

    `options` hold free options or settings. What the run has kept is not computed again.
    """
    configs = [loader.changed(changes).config for changes in options]
    folder = loader.run.folder
    attempt = max(attempt_numbers(folder), default=0)  # first, so that no later roll-back is missed
    checkpoint = loader.read_checkpoint(step, weights, report)
    parts, shared = checkpoint.parts, {"code": code_digest(loader), "data": data_digest(loader)}
    digests = {name: joint_digest([parts[weights_part(name)], parts["recipe"]]) for name in weights}

    cells, planned = [], []
    for changes, config in zip(options, configs, strict=True):
        given = {"features": scoring_identity(config.settings)}
        if files := files_named_by(config):
            given["data"] = joint_digest([shared["data"], files])
        for name in weights:
            sources = {"weights": digests[name], **shared, **given}
            cells.append(Cell(name, changes))
            planned.append(_unscored(checkpoint.manifest.step, name, config, sources, attempt))
    keys = list(map(_key, planned))
    results: dict[str, KeptScore | None] = dict.fromkeys(keys)
    if shared["code"]:
        results |= zip(keys, folder.each(lambda key: read_score(folder, key), keys), strict=True)
    if known := sum(map(bool, results.values())):
        report(Info(f"The run has {known} of {len(results)} results already."))
    can_keep = True

    def keep(key: str, score: KeptScore) -> None:
        nonlocal can_keep
        results[key] = score = dataclasses.replace(score, attempt=attempt, time=time.time())
        try:
            keep_score(folder, key, score)
        except OSError as error:
            if can_keep:
                report(Warned(f"The scores cannot be kept in {folder}: {error.strerror or error}."))
            can_keep = False

    # Cells with the same settings share a pool, and with it the real images' features.
    groups: dict[str, dict[str, int]] = {}
    for index, key in enumerate(keys):
        if (kept := results[key]) is None:
            group = json.dumps(scoring_settings(configs[index // len(weights)]))
            groups.setdefault(group, {}).setdefault(key, index)
        elif kept.attempt != attempt:  # it holds still, even if the run has gone back meanwhile
            keep(key, kept)
    for missing in groups.values():
        own = [cells[index] for index in missing.values()]
        settings = loader.changed(own[0].changes).config.settings
        found = score_cells(_Worker(loader, checkpoint).open, own, launcher, settings, report)
        for (key, index), (scores, method) in zip(missing.items(), found, strict=True):
            keep(
                key,
                dataclasses.replace(planned[index], scores=finite_or_none(scores), method=method),
            )
    return [score for key in keys if (score := results[key])]


def _unscored(
    step: int, weights: str, config: Config, sources: dict[str, str], attempt: int
) -> KeptScore:
    profile = posthoc_profile(weights) or named_emas(config.at(step - 1).settings).get(weights)
    ema = {profile.setting: profile.value} if profile else {}
    options = json.loads(json.dumps(free_options(config)))  # as they will be read back
    settings = options | scoring_settings(config)
    return KeptScore(step, redacted(weights), ema, options, settings, sources, {}, {}, attempt, 0)


def _key(score: KeptScore) -> str:
    given = [score.step, score.weights, score.settings, score.sources]
    return joint_digest(json.dumps(given, sort_keys=True))


@dataclass
class _Worker:
    loader: ModelLoader
    checkpoint: Checkpoint

    @contextlib.contextmanager
    def open(self, device: torch.device, report: EventSink) -> Iterator[Prepare]:
        """Each value of an option gets a recipe of its own, which may read it as it is built."""
        last: Cell | None = None
        setup: Setup
        evaluator: Evaluator
        said: set[Any] = set()

        def report_once(event: Any) -> None:
            if event not in said:
                said.add(event)
                report(event)

        def prepare(cell: Cell) -> tuple[Evaluator, Mapping[str, Any]]:
            nonlocal last, setup, evaluator
            weights = self.checkpoint.parts[weights_part(cell.weights)]
            if cell == last:
                return evaluator, weights
            scoring.close()
            if last is None or cell.changes != last.changes:
                built.close()
                loader = self.loader.changed(cell.changes)
                setup = built.enter_context(
                    loader.build(self.checkpoint, cell.weights, device, report_once)
                )
                evaluator = Evaluator(setup, track=progress_bar, report=report_once)
                size = validation_batch_size(setup.config.settings)
                if last is None and (fault := fault_of_validation(setup, weights, Layout(), size)):
                    raise InputError(
                        f"{fault}\nThen give --new-code, so that `eval` uses the edit."
                    )
            # What one cell leaves on the recipe must not reach the next.
            scoring.enter_context(attributes_restored(setup.recipe))
            last = cell
            return evaluator, weights

        with contextlib.ExitStack() as built, contextlib.ExitStack() as scoring:
            yield prepare
