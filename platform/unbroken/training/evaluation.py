"""Scoring and sampling the weights, on a twin of the model so that training cannot notice."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from unbroken.batches.loading import Batches, Request, to_device
from unbroken.batches.order import Indices
from unbroken.batches.pieces import share
from unbroken.checkpointing.plain_names import load_plain_state_dict
from unbroken.events import Stop
from unbroken.images import Samples
from unbroken.randomness import generators_preserved, seed_generators
from unbroken.recipes.recipe import Recipe, overrides
from unbroken.reduction.team import Team
from unbroken.training.arithmetic import autocast
from unbroken.training.job import Worker
from unbroken.training.losses import Part, as_floats, mean_over_examples, named_losses
from unbroken.training.previews import draw
from unbroken.training.state import Data, State

_TRAIN_BATCHES_WITHOUT_VALIDATION = 4


class Interrupted(Exception):
    """A worker was asked to stop during an evaluation. Raised on all of them."""

    def __init__(self, stop: Stop) -> None:
        self.stop = stop


class Evaluator:
    def __init__(self, state: State, data: Data, team: Team, worker: Worker) -> None:
        self._state = state
        self._data = data
        self._team = team
        self._worker = worker
        self._settings = settings = state.recipe.settings
        self._pass_size = settings.val_batch_size or -(
            -settings.batch_size // settings.microbatches
        )

    def evaluate(self, full: bool) -> dict[str, float]:
        """Validation losses of the raw weights and each EMA. If `full`, all other scores too."""
        scores: dict[str, float] = {}
        for name, weights in self._state.weights().items():
            suffix = "" if name == "raw" else f"_{name}"
            scores |= {key + suffix: value for key, value in self.score(weights, full).items()}
        return scores

    def score(self, weights: Mapping[str, Any], full: bool) -> dict[str, float]:
        sets = {"val": (self._data.validation, np.arange(self._data.validation_size))}
        if full:
            sets["train_eval"] = (self._data.train, self._train_examples)
        scores: dict[str, float] = {}
        with generators_preserved():
            model = self._load(weights)
            for prefix, (batches, examples) in sets.items():
                means = self._mean_losses(model, prefix, batches, examples)
                scores |= {f"{prefix}_{name}": mean for name, mean in means.items()}
            if full:
                scores |= {f"val_{name}": value for name, value in self._metrics(model).items()}
        return scores

    def first_batch_loss(self) -> float:
        """Stands in for the training loss at step 0, when there has been none."""
        with generators_preserved():
            model = self._load(self._state.weights()["raw"])
            examples = self._data.order.batch(0)
            return self._mean_losses(model, "train_eval", self._data.train, examples)["loss"]

    def preview(self) -> Samples:
        """Images from the first EMA, or from the raw weights of a run that has none."""
        weights = self._state.weights()
        with generators_preserved():
            model = self._load(weights.get("ema", weights["raw"]))
            count, seed = self._settings.preview_count, self._settings.val_seed
            return draw(self._state.recipe, model, count, seed)

    @functools.cached_property
    def _train_examples(self) -> Indices:
        """The run's first batches: as many as validation has."""
        order = self._data.order
        validation_batch = self._settings.val_batch_size or order.batch_size
        count = -(-self._data.validation_size // validation_batch)
        count = min(count or _TRAIN_BATCHES_WITHOUT_VALIDATION, order.steps_per_epoch)
        return np.concatenate([order.batch(step) for step in range(count)])

    def _load(self, state: Mapping[str, Any]) -> nn.Module:
        """A new twin each time: it has the model's present attributes, and no memory in between."""
        twin = _twin_of(self._state.model, self._state.recipe)
        load_plain_state_dict(twin, state)
        return twin.eval()

    @torch.no_grad()
    def _mean_losses(
        self, model: nn.Module, purpose: str, batches: Batches, examples: Indices
    ) -> dict[str, float]:
        """Keyed without the step or the weights, so that every evaluation sees the same noise."""
        starts = range(0, len(examples), self._pass_size)
        seed, device = self._settings.val_seed, self._worker.device
        parts: list[Part] = []
        stop = None
        for index in share(len(starts), self._team.rank, self._team.size):
            if stop := self._worker.should_stop():
                break
            indices = examples[starts[index] : starts[index] + self._pass_size]
            batch = to_device(batches[Request((seed, purpose, "data", index), indices)], device)
            seed_generators(seed, purpose, "loss", index, device=device)
            with autocast(self._settings, device):
                losses = named_losses(self._state.recipe.loss(model, batch))
            parts.append((len(indices), as_floats(losses)))
        everyone = self._team.gather((parts, stop))
        if stop := next((stop for _, stop in everyone if stop), None):
            raise Interrupted(stop)
        return mean_over_examples([part for parts, _ in everyone for part in parts])

    @torch.no_grad()
    def _metrics(self, model: nn.Module) -> dict[str, float]:
        """Only rank 0 logs, so only it computes these."""
        recipe = self._state.recipe
        if self._team.rank or not overrides(recipe, "metrics"):
            return {}
        seed_generators(self._settings.val_seed, "metrics", device=recipe.device)
        with autocast(self._settings, recipe.device):
            return as_floats(recipe.metrics(model))


def _twin_of(model: nn.Module, recipe: Recipe) -> nn.Module:
    # deepcopy refuses computed tensors, such as the weight that `weight_norm` keeps on a layer.
    computed = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    return copy.deepcopy(model, {**computed, id(recipe): recipe})  # a hook may be its method
