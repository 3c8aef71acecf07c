"""Rebuilding a stored run's recipe and model, with the weights of a checkpoint."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from unbroken.checkpointing.manifest import Manifest
from unbroken.checkpointing.reader import Checkpoint
from unbroken.checkpointing.state_dicts import load_part
from unbroken.checkpointing.weight_sets import RAW, named_emas, weights_part
from unbroken.determinism.numerics import local_device, numerics
from unbroken.errors import InputError
from unbroken.monitoring.events import Event, EventSink, Warned
from unbroken.recipes.importer import own_imports
from unbroken.recipes.recipe import Recipe
from unbroken.recipes.reference import RecipeReference
from unbroken.recipes.setup import Setup
from unbroken.run.choosing_code import recipe_to_read
from unbroken.run.run import RunReader
from unbroken.settings.config import resolve
from unbroken.storage.location import LocationLike
from unbroken.wording import listed


@dataclass(frozen=True)
class TrainedModel:
    """What `load_model` returns. `checksum` is that of the files that the weights came from."""

    model: nn.Module
    recipe: Recipe
    step: int
    weights: str
    checksum: str


@own_imports()
def load_model(
    run_dir: LocationLike,
    *,
    step: int | str = "last",
    weights: str | None = None,
    device: torch.device | str | None = None,
    recipe: str | Path | type[Recipe] | None = None,
    new_code: bool = False,
) -> TrainedModel:
    """A run's model in eval mode, and its recipe. The global generators are left as they were.

    `step` is "last", "best" or a step. `weights` is "raw", "ema",
    "ema2", ...: by default the first EMA, if there is one. `device` defaults to a GPU, if any.
    `recipe` is for a class that the run cannot find itself, such as one from a notebook's cell.
    `new_code` uses the files as they are now, in place of the run's own copy.
    """
    run = RunReader(run_dir)
    loader = ModelLoader(run, recipe_to_read(run, recipe, new_code, _warn), {})
    target = local_device() if device is None else torch.empty(0, device=device).device
    name = weights or loader.weight_names[0]
    checkpoint = loader.read_checkpoint(step, [name], _warn)
    with loader.build(checkpoint, name, target, _warn) as setup:
        checksum = checkpoint.manifest.checksum_of_weights(weights_part(name))
        return TrainedModel(setup.model.eval(), setup.recipe, setup.recipe.step, name, checksum)


class ModelLoader:
    """The one way from a stored run to a model with its weights. It builds no optimizer."""

    def __init__(
        self,
        run: RunReader,
        recipe: RecipeReference,
        changes: Mapping[str, Any],
        needs_data: bool = False,
    ) -> None:
        """The data is read only if the caller `needs_data`, gives `data`, or finds no summary."""
        self.run, self._recipe, self._changes = run, recipe, changes
        self._needs_data = needs_data or "data" in changes
        self.recipe_type = recipe.load()
        self.config = run.config(self.recipe_type.Options, changes)
        self.weight_names = [*named_emas(self.config.settings), RAW]

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process opens the run itself, since a recipe's file may not be importable."""
        recipe = self._recipe.portable()
        return _reopen, (self.run.folder.location, recipe, self._changes, self._needs_data)

    def change(self, changes: Mapping[str, Any]) -> None:
        self._changes = {**self._changes, **changes}
        self.config = resolve(self.recipe_type.Options, self.config.values(), changes)

    def default_weights(self, report: EventSink) -> str:
        if self.weight_names == [RAW]:
            report(Warned("The run keeps no EMA, so the raw weights are used."))
        return self.weight_names[0]

    def read_checkpoint(self, step: int | str, names: list[str], report: EventSink) -> Checkpoint:
        """Read only the named sets of weights, and the recipe's state."""
        for name in names:
            if name not in self.weight_names:
                known = ", ".join(self.weight_names)
                raise InputError(f"The run has no {name!r} weights. It has {known}.")
        return self.run.checkpoints.choose(step, report, {*map(weights_part, names), "recipe"})

    @contextlib.contextmanager
    def build(
        self,
        checkpoint: Checkpoint,
        weights: str,
        device: torch.device,
        report: EventSink,
        before_loading: Callable[[nn.Module], None] = lambda _: None,
    ) -> Iterator[Setup]:
        """The recipe and model as they were saved, with the run's numerics in force."""
        details = checkpoint.manifest.details
        summary = details.data_summary if details and not self._needs_data else None
        with numerics(self.config.settings, device):
            setup = Setup(self.recipe_type, self.config, device, summary)
            if setup.has_read_data:
                self._check_data(setup, details.data_summary if details else None, report)
            before_loading(setup.model)
            load_part(setup.model, weights_part(weights), checkpoint.parts)
            self._mark_unfrozen(setup.model, checkpoint.manifest)
            step, saved = checkpoint.manifest.step, checkpoint.parts["recipe"]
            try:
                setup.restore_recipe(step, saved)
            except AttributeError:  # the recipe may restore something that build_optimizer makes
                _ = setup.phases
                setup.restore_recipe(step, saved)
            del checkpoint  # so that the caller can free it
            yield setup

    def _mark_unfrozen(self, model: nn.Module, manifest: Manifest) -> None:
        """Exports and post-hoc EMAs take the weights with `requires_grad` for the trained ones."""
        known = manifest if manifest.details else self.run.checkpoints.newest_manifest()
        for name in known.run_details.unfrozen if known else ():
            model.get_parameter(name).requires_grad_(True)

    def _check_data(
        self, setup: Setup, summary: Mapping[str, Any] | None, report: EventSink
    ) -> None:
        """Other data may be meant, but its labels must stand for the classes that were learned."""
        stored, data = self.run.last_attempt().provenance, setup.data
        now = data.order.size, data.fingerprints
        if not stored or (stored.train_size, stored.fingerprints) == now:
            return
        learned = summary and summary.get("class_names")
        found = learned and (setup.data_summary() or {}).get("class_names")
        if learned and found and found != learned:
            raise InputError(
                f"The run has learned the classes {listed(learned)}, and this data has "
                f"{listed(found)}. Give data=PATH with the run's own classes."
            )
        report(Warned("This is not the data that the run was trained on."))


def _reopen(location: LocationLike, *arguments: Any) -> ModelLoader:
    return ModelLoader(RunReader(location), *arguments)


def _warn(event: Event) -> None:
    if isinstance(event, Warned):
        warnings.warn(event.text, stacklevel=2)
