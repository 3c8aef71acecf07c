"""Rebuilding a stored run's recipe and model, with the weights of a checkpoint."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from unbroken.checkpointing.manifest import Details, Manifest
from unbroken.checkpointing.reader import Checkpoint
from unbroken.checkpointing.state_dicts import load_part
from unbroken.checkpointing.weight_sets import (
    RAW,
    is_tracked,
    named_emas,
    posthoc_profile,
    snapshot_emas,
    weights_name,
    weights_part,
)
from unbroken.credentials import redacted
from unbroken.determinism.digests import joint_digest
from unbroken.determinism.numerics import local_device, numerics
from unbroken.determinism.randomness import CPU
from unbroken.errors import InputError
from unbroken.evaluation.rebuilding import (
    MAX_RESIDUAL,
    NO_SNAPSHOTS,
    fit_profiles,
    rebuild,
    undamaged_steps,
)
from unbroken.evaluation.weights_file import is_file, read_weights
from unbroken.monitoring.events import Event, EventSink, Info, Warned, ignore
from unbroken.recipes.importer import own_imports
from unbroken.recipes.recipe import Recipe
from unbroken.recipes.reference import RecipeReference
from unbroken.recipes.setup import Setup
from unbroken.run.choosing_code import recipe_to_read
from unbroken.run.run import RunReader
from unbroken.run.winner import Winner, best_step, open_best, winner_of
from unbroken.settings.schedules import EmaProfile
from unbroken.settings.secret_options import split_secrets
from unbroken.settings.text import show_assignments
from unbroken.storage.location import LocationLike
from unbroken.training.teacher import give_stored_teacher
from unbroken.wording import counted, listed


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
    step: int | str | None = None,
    weights: LocationLike | None = None,
    device: torch.device | str | None = None,
    recipe: str | Path | type[Recipe] | None = None,
    new_code: bool = False,
) -> TrainedModel:
    """A run's model in eval mode, and its recipe. The global generators are left as they were.

    `step` is "last" (the default), "best" or a step. `weights` is "raw", "ema", "ema2", ...,
    "sigma_rel=0.08" or a file: by default those that won a sweep, or the first EMA if there is one.
    A sweep's folder stands for its best result. `device` defaults to a GPU, if any.
    `recipe` is for a class that the run cannot find itself, such as one from a notebook's cell.
    `new_code` uses the files as they are now, in place of the run's own copy.
    """
    loader = ModelLoader.open(run_dir, {}, recipe=recipe, new_code=new_code, report=_warn)
    target = local_device() if device is None else torch.empty(0, device=device).device
    name = weights_name(weights) if weights else loader.default_weights(ignore)
    checkpoint = loader.read_checkpoint(step, [name], _warn)
    with loader.build(checkpoint, name, target, _warn) as setup:
        part = weights_part(name)
        is_stored = part in checkpoint.manifest.parts
        checksum = (
            checkpoint.manifest.checksum_of_weights(part)
            if is_stored
            else joint_digest(checkpoint.parts[part])
        )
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
        self.run, self.recipe, self._changes = run, recipe, changes
        self._winner: Winner | None = None
        self._default_step: int | str = "last"
        self._needs_data = needs_data or "data" in changes
        self.recipe_type = recipe.load()
        self.config = run.config(self.recipe_type.Options, changes)
        self.weight_names = [*named_emas(self.config.settings), RAW]

    @classmethod
    def open(
        cls,
        location: LocationLike,
        changes: Mapping[str, Any],
        *,
        recipe: str | Path | type[Recipe] | None = None,
        new_code: bool = False,
        report: EventSink,
        needs_data: bool = False,
        varied: Collection[str] = (),
    ) -> Self:
        """As a command takes its RUN. What won a sweep is the default.

        That is, for the keys that are not in `changes`, and that the caller will not have `varied`.
        """
        run, step = open_best(location, report)
        reference = recipe_to_read(run, recipe, new_code, report)
        winner = winner_of(run.folder)
        won = (
            {k: v for k, v in winner.settings.items() if k not in {*changes, *varied}}
            if winner
            else {}
        )
        loader = cls(run, reference, {**won, **changes}, needs_data)
        loader._winner, loader._default_step = winner, "last" if step is None else step
        if won:
            report(Info(f"Using {show_assignments(won)}, the run's best in its sweep."))
        return loader

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process opens the run itself, since a recipe's file may not be importable."""
        self.config.require_secrets()  # they go along, as it may lack this one's environment
        secrets, _ = split_secrets(self.config.values(), self.recipe_type.Options)
        changes = {**self._changes, **secrets}
        return _reopen, (
            self.run.folder.location,
            self.recipe.portable(),
            changes,
            self._needs_data,
        )

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """With more free settings or options."""
        loader = object.__new__(type(self))  # copy.copy would open the run again
        vars(loader).update(vars(self), _changes={**self._changes, **changes})
        loader.config = self.run.config(self.recipe_type.Options, loader._changes)
        return loader

    def default_weights(self, report: EventSink) -> str:
        if self._winner:
            report(Info(self._winner.announcement()))
            return self._winner.weights
        return self.weight_names[0]

    def read_checkpoint(
        self, step: int | str | None, names: Sequence[str], report: EventSink
    ) -> Checkpoint:
        """The recipe's state, and a part for each of `names`: tracked, rebuilt or from a file."""
        names = [*names, "ema"] if self.recipe_type.uses_ema_teacher else names
        widths = {name: profile for name in names if (profile := posthoc_profile(name))}
        files = [name for name in names if name not in (*self.weight_names, *widths)]
        for name in files:
            if is_tracked(name) or not is_file(name):
                raise InputError(
                    f"The run has no {redacted(name)!r} weights. It has "
                    f"{', '.join(self.weight_names)}. Or give a file, or a width as sigma_rel=0.08."
                )
        snapshotted = list(snapshot_emas(self.config.settings)) if widths else []
        if widths and not snapshotted:
            raise InputError(f"{self.run.folder} {NO_SNAPSHOTS}")
        stored = {*filter(is_tracked, names), *snapshotted, *[RAW] * bool(files)}
        checkpoint = self._choose(step, stored, report)
        found = {name: read_weights(name, checkpoint.parts[weights_part(RAW)]) for name in files}
        if widths:
            rebuilt = self._rebuilt(checkpoint, list(widths.values()), report)
            found |= {name: rebuilt[profile] for name, profile in widths.items()}
        for name in stored - {*names}:
            del checkpoint.parts[weights_part(name)]
        checkpoint.parts.update({weights_part(name): weights for name, weights in found.items()})
        return checkpoint

    def _choose(self, step: int | str | None, names: set[str], report: EventSink) -> Checkpoint:
        """A snapshot serves where the checkpoint is gone, if it has all that is needed."""
        which = self._default_step if step is None else step
        if which == "best":
            which = best_step(self.run) or which
        reader = self.run.checkpoints
        is_in_snapshots = names <= snapshot_emas(self.config.settings).keys()
        if is_in_snapshots and str(which).isdecimal() and int(which) not in reader.steps():
            reader = self.run.snapshots if int(which) in self.run.snapshots.steps() else reader
        return reader.choose(which, report, {*map(weights_part, names), "recipe"})

    def _rebuilt(
        self, last: Checkpoint, profiles: list[EmaProfile], report: EventSink
    ) -> dict[EmaProfile, dict[str, Any]]:
        run, config, step = self.run, self.config, last.manifest.step
        steps = [*undamaged_steps(run.snapshots, report, before=step), step]
        fits = fit_profiles(run, config, steps, profiles)
        for profile, fit in fits.items():
            if not fit.residual <= MAX_RESIDUAL:
                raise InputError(
                    f"sigma_rel={profile.value} cannot be rebuilt well from snapshots at "
                    f"{counted(len(steps), 'step')}: its residual is {fit.residual:.1%}. Choose a "
                    "width nearer to the run's ema_sigma_rel, or save this one with `unbroken ema "
                    f"RUN ema_sigma_rel={profile.value} --max-residual 1` and give that file."
                )
        details = self._details(last.manifest)
        summary = details.data_summary if details and "data" not in self._changes else None
        with numerics(config.settings, CPU):
            model = Setup(self.recipe_type, config, CPU, summary).model
            _mark_unfrozen(model, details)
            return dict(rebuild(run, config.settings, steps, last, fits, model))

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
        details = self._details(checkpoint.manifest)
        summary = details.data_summary if details and not self._needs_data else None
        with numerics(self.config.settings, device):
            setup = Setup(self.recipe_type, self.config, device, summary)
            if setup.has_read_data:
                self._check_data(setup, details.data_summary if details else None, report)
            before_loading(setup.model)
            load_part(setup.model, weights_part(weights), checkpoint.parts)
            _mark_unfrozen(setup.model, details)
            if setup.has_teacher:
                give_stored_teacher(setup, checkpoint.parts[weights_part("ema")])
            step, saved = checkpoint.manifest.step, checkpoint.parts["recipe"]
            try:
                setup.restore_recipe(step, saved)
            except AttributeError:  # the recipe may restore something that build_optimizer makes
                _ = setup.phases
                setup.restore_recipe(step, saved)
            del checkpoint  # so that the caller can free it
            yield setup

    def _details(self, manifest: Manifest) -> Details | None:
        """A snapshot has none of its own."""
        known = manifest if manifest.details else self.run.checkpoints.newest_manifest()
        return known.run_details if known else None

    def _check_data(
        self, setup: Setup, summary: Mapping[str, Any] | None, report: EventSink
    ) -> None:
        """Other data may be meant, but its labels must stand for the classes that were learned."""
        stored, data = self.run.last_attempt().provenance, setup.data
        now = data.order.size, data.fingerprints
        if not stored or (stored.train_size, stored.fingerprints) == now:
            return
        vocabularies = {each.fingerprints.get("vocabulary") for each in (stored, data)} - {None}
        if len(vocabularies) > 1:
            raise InputError(
                "This text has another vocabulary than the run's, so its tokens would mean other "
                "things. With tokenizer=characters, a text must have just the run's characters."
            )
        learned = summary and summary.get("class_names")
        found = learned and (setup.data_summary() or {}).get("class_names")
        if learned and found and found != learned:
            raise InputError(
                f"The run has learned the classes {listed(learned)}, and this data has "
                f"{listed(found)}. Give data=PATH with the run's own classes."
            )
        report(Warned("This is not the data that the run was trained on."))


def _mark_unfrozen(model: nn.Module, details: Details | None) -> None:
    """Exports and post-hoc EMAs take the weights with `requires_grad` for the trained ones."""
    for name in details.unfrozen if details else ():
        model.get_parameter(name).requires_grad_(True)


def _reopen(location: LocationLike, *arguments: Any) -> ModelLoader:
    return ModelLoader(RunReader(location), *arguments)


def _warn(event: Event) -> None:
    if isinstance(event, Warned):
        warnings.warn(event.text, stacklevel=2)
