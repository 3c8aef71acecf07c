"""A run's recipe and model, built again and given the weights of a checkpoint."""

import functools
import warnings
from dataclasses import dataclass

import torch
from torch import nn

from unbroken.checkpointing.parts import SUFFIX
from unbroken.checkpointing.plain_names import load_plain_state_dict
from unbroken.checkpointing.shelf import Checkpoint, Shelf
from unbroken.errors import InputError
from unbroken.events import Event, Report, Warned
from unbroken.inspection.stored_run import StoredRun
from unbroken.recipes.recipe import Recipe, instantiate, restore
from unbroken.schedules import ema_name, ema_profiles
from unbroken.settings.schema import Settings
from unbroken.storage import Location
from unbroken.training.arithmetic import arithmetic, local_device
from unbroken.training.state import Data, build_model, load_part, weights_part


@dataclass(frozen=True)
class TrainedModel:
    """What `load_model` returns. `checksum` is that of the file that the weights came from."""

    model: nn.Module
    recipe: Recipe
    step: int
    weights: str
    checksum: str


def load_model(
    run_dir: Location,
    *,
    step: int | str = "last",
    weights: str | None = None,
    device: torch.device | str | None = None,
) -> TrainedModel:
    """A run's model in eval mode, and its recipe. The global generators are left as they were.

    `step` is "last", "best" (the last if none was validated) or a step. `weights` is "raw", "ema",
    "ema2", ...: by default the first EMA, if there is one. `device` defaults to a GPU, if any.
    """
    run = StoredRun.open(run_dir, {})
    place = local_device() if device is None else torch.empty(0, device=device).device
    with arithmetic(run.config.settings, place):
        return rebuild(run, step, weights or weight_names(run.config.settings)[0], place, _warn)[0]


def rebuild(
    run: StoredRun, step: int | str, weights: str, device: torch.device, report: Report
) -> tuple[TrainedModel, Data]:
    """Call under the run's `arithmetic`."""
    checkpoint = load_weights(run, step, [weights], report)
    recipe = instantiate(run.recipe_type, run.config, device)
    data = Data(recipe)  # a recipe may size its model by its data
    run.check_data(data, report)
    model, part = build_model(recipe), weights_part(weights)
    load_part(checkpoint.parts, part, functools.partial(load_plain_state_dict, model))
    restore(recipe, checkpoint.manifest.step, checkpoint.parts["recipe"])
    checksum = checkpoint.manifest.files[part + SUFFIX].xxh3_128
    return TrainedModel(model.eval(), recipe, recipe.step, weights, checksum), data


def weight_names(settings: Settings) -> list[str]:
    """The run's EMAs, then `raw`."""
    return [*map(ema_name, range(len(ema_profiles(settings)))), "raw"]


def default_weights(settings: Settings, report: Report) -> str:
    name = weight_names(settings)[0]
    if name == "raw":
        report(Warned("The run keeps no EMA, so the raw weights are used."))
    return name


def load_weights(run: StoredRun, step: int | str, names: list[str], report: Report) -> Checkpoint:
    """A checkpoint with those weights and the recipe's state."""
    known = weight_names(run.config.settings)
    for name in names:
        if name not in known:
            raise InputError(f"The run has no {name!r} weights. It has {', '.join(known)}.")
    return Shelf(run.folder).choose(step, report, {*map(weights_part, names), "recipe"})


def _warn(event: Event) -> None:
    if isinstance(event, Warned):
        warnings.warn(event.text, stacklevel=2)
