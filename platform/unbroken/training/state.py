"""The state of a run between two steps. Every worker holds the same, unless it is sharded."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from unbroken.checkpointing.manifest import Details, Witness
from unbroken.checkpointing.metrics import Plateau
from unbroken.checkpointing.staging import Staging
from unbroken.checkpointing.state_dicts import load_part, names_of, state_of
from unbroken.checkpointing.weight_sets import RAW, named_emas, weights_part
from unbroken.errors import InputError
from unbroken.migrations.corrections import with_added_parts
from unbroken.parallel.group import WorkerGroup
from unbroken.parallel.sharding.layout import Layout
from unbroken.parallel.sharding.modes import lay_out
from unbroken.recipes.reads import settings_read
from unbroken.recipes.recipe import overrides
from unbroken.recipes.setup import Setup
from unbroken.training.ema import Ema
from unbroken.training.iterate import Iterate
from unbroken.training.loss_scaler import LossScaler
from unbroken.training.master_weights import MasterWeights
from unbroken.training.modes import Modes
from unbroken.training.optimizer_trial import require_shardable
from unbroken.training.optimizers import (
    RunningValues,
    build_optimizers,
    hold_too,
    settings_held,
    weights_of,
)
from unbroken.training.progress import Progress, StepResult
from unbroken.training.schedule import Schedule
from unbroken.training.split_state import SplitState
from unbroken.training.teacher import TrainingTeacher
from unbroken.wording import listed


class State(Mapping[str, Any]):
    """A mapping of named parts, each of which is saved as one file of a checkpoint."""

    def __init__(self, setup: Setup, group: WorkerGroup) -> None:
        self.setup = setup
        self.layout = layout = lay_out(setup, group)
        self.model = setup.model
        self.is_sharded = setup.settings.sharding != "none" and group.size > 1
        self.is_on_cuda = setup.device.type == "cuda"
        self._rank = group.rank
        with layout.editable():  # a recipe may group the weights by their shapes
            self.optimizers = build_optimizers(setup)
        for optimizer in self.optimizers.values():
            require_shardable(optimizer, setup, layout)
            layout.cut_state(optimizer)
        self.modes = Modes(self.model, weights_of(self.optimizers.values()))
        self._settings_held = settings_held(self.optimizers.values(), setup.settings)
        self.master = MasterWeights(self.model, self.optimizers.values(), layout)
        self.iterate = Iterate(self.model, self.optimizers.values(), self.master)
        profiles = named_emas(setup.settings)
        self.emas = {
            name: Ema(self.model, p, self._layout_of(name)) for name, p in profiles.items()
        }
        self._split = SplitState(
            self.model, layout, self.optimizers, [*map(weights_part, profiles)], setup.has_teacher
        )
        self.teacher = TrainingTeacher(setup, layout) if setup.has_teacher else None
        setup.ema_weights = self.emas["ema"].state_dict if self.teacher else None
        self.scaler = LossScaler(self.model, setup.device, setup.settings.precision == "fp16")
        self.progress = Progress(tokens=0 if setup.counts_targets else None)
        self.plateau: Plateau | None = None  # kept in the manifest, as validating changes no file
        self.witness: Witness | None = None  # the latest, which is kept there too
        self.is_from_earlier_release = False  # whether the checkpoint that it has loaded is
        self.is_midway = False  # from a step's first write until its end, it cannot be saved
        self.is_mutated_by_forward = False  # as far as any pass has shown
        self.undo = contextlib.ExitStack()  # what the check that is running has yet to take back
        self.is_altered = False  # by a check, in a tensor of which it had no copy
        self.copies_everything = False  # whether that has happened in an earlier try
        self.recipe_is_replicated = True  # until an evaluation changes the recipe's state on rank 0
        self.schedule = Schedule(setup, self.optimizers, self.progress)
        self._running_values = RunningValues(self.optimizers, self.schedule.keys)
        self._recipe_state = _RecipeState(setup, self.progress)

    def _layout_of(self, ema: str) -> Layout:
        """Every worker calls the teacher, so that EMA is split only where the model is."""
        if ema != "ema" or not self.setup.has_teacher or self.layout.splits_weights:
            return self.layout
        if self.iterate and self.is_sharded:
            raise InputError(
                "With sharding=optimizer, only one worker knows each of a schedule-free "
                "optimizer's weights, and an EMA teacher needs them all. Set sharding=none."
            )
        return Layout()

    @property
    def _parts(self) -> dict[str, Any]:
        return {
            "model": self.model,
            **{weights_part(name): ema for name, ema in self.emas.items()},
            **self.optimizers,
            **{name: part for name, part in self._optional_parts().items() if part},
            **({"modes": self.modes} if self.modes else {}),
            "sched": self.schedule,
            "scaler": self.scaler,
            "progress": self.progress,
            "recipe": self._recipe_state,
        }

    def __getitem__(self, name: str) -> Any:
        return self._parts[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    @property
    def step(self) -> int:
        """The number of finished steps."""
        return self.progress.step

    def advance(self, result: StepResult, targets: float, phases: Mapping[str, StepResult]) -> None:
        self.progress.add(result, self.setup.data.order.batch_length(self.step), targets, phases)
        if self.setup.settings.skip_spike_ratio is None:
            self.progress.recent_norms.clear()
        else:
            self.progress.note_norms(phases)
        self.setup.recipe.step = self.step
        self.schedule.after_step(self.step)

    def train_too(self, unfrozen: list[nn.Parameter]) -> None:
        """Take in weights that were built frozen. They are not sharded, but updated by all."""
        if not unfrozen:
            return
        if self.layout.splits_weights:
            raise InputError(
                f"sharding=model cannot train {listed(names_of(self.model, unfrozen))}, which "
                "build_model() froze. Leave them trainable there, and freeze them in "
                "before_step() until their time comes."
            )
        hold_too(self.setup, self.optimizers.values(), unfrozen)
        with self.modes.all_trainable():
            self.scaler.require_scalable(self.model)
            self.master.cover_trainable()
            self.iterate.cover_trainable()
            for ema in self.emas.values():
                ema.cover_trainable()
        if self.teacher:
            self.teacher.forget()

    def state_dict(self) -> dict[str, Any]:
        """Each part's state dict. These hold the live tensors, apart from eval weights."""
        return self._each_part(self._split.with_rows if self.is_sharded else lambda _, part: part)

    def replicated_parts(self) -> dict[str, Any]:
        """What is the same on every worker."""
        parts = self._each_part(self._split.replicated)
        if self.iterate and self.is_sharded:  # only a weight's owner knows its eval weights
            parts["model"] = self._split.replicated("model", state_of(self.model))
        return parts

    def own_parts(self) -> dict[str, Any]:
        """What this worker writes of a checkpoint. What every worker holds is left to rank 0."""
        return self._each_part(self._split.only_rows) if self._rank else self.state_dict()

    def rows_needed(self, part: str, path: tuple[Any, ...], shape: tuple[int, ...]) -> range | None:
        """The `Selection` with which to read what `load_state_dict` takes."""
        return self._split.rows_needed(part, path, shape) if self.is_sharded else None

    def hold_recipe_state(self) -> None:
        """Until it is released, saves get the recipe's state as it is now.

        An evaluation may change it, and one that is cut short is done again after the resume.
        """
        (copy,) = Staging().copy({"state_dict()": self._recipe_state.state_dict()}).values()
        self._recipe_state.held = copy

    def release_recipe_state(self) -> None:
        self._recipe_state.held = None

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.train_too(self.modes.restore(saved.get("modes", {})))
        saved = {name: self._split.loadable(name, part) for name, part in saved.items()}
        optional = {name: [*part.state_dict()] for name, part in self._optional_parts().items()}
        saved = with_added_parts(saved, optional)
        first = [name for name in self if name not in ("modes", "sched", "recipe")]
        for name in (*first, "sched"):
            load_part(self[name], name, saved)
        self["recipe"].load_state_dict(saved["recipe"])  # its errors keep their traceback
        if self.teacher:
            self.teacher.forget()

    def load_details(self, details: Details) -> None:
        """Take over what the manifest knows of the steps so far."""
        self.setup.reads.restore(settings_read(details.settings_read, type(self.setup.recipe)))
        self.is_from_earlier_release = details.settings_read is None
        self._keep_former_modes(details)

    def take_over_modes(self, details: Details, parts: Mapping[str, Any]) -> None:
        """For a fork that goes on from its source's step, as `before_step` has left the model."""
        self._keep_former_modes(details)
        if overrides(self.setup.recipe, "before_step"):
            self.train_too(self.modes.restore(parts.get("modes", {})))

    def _keep_former_modes(self, details: Details) -> None:
        """Earlier releases trained a part in eval mode, with a warning. Its user may mean that."""
        if details.settings_read is None and "" not in self.modes.came_in_eval:
            self.modes.put_back_in_eval_mode()

    def settings_read(self) -> dict[str, bool]:
        """As `Reads.found`. A value that the optimizers hold anyway counts as read."""
        found = dict.fromkeys(self._settings_held, False) | self.setup.reads.found
        return dict(sorted(found.items()))

    def weight_sets(self) -> dict[str, dict[str, Any]]:
        """The state dicts of the raw weights and of each EMA, as the layout holds them."""
        return {name: self._state_of(weights_part(name)) for name in (RAW, *self.emas)}

    def optimized_names(self, part: str) -> list[list[str]]:
        """The names of the parameters in each group of one of the optimizers."""
        groups = self.optimizers[part].param_groups
        return [names_of(self.model, group["params"]) for group in groups]

    def optimizer_details(self) -> dict[str, Any]:
        """The fields of a manifest's Details that say what has been trained, and how."""
        names = {part: self.optimized_names(part) for part in self.optimizers}
        details = {
            "optimized": names.pop("opt"),
            "also_optimized": names,
            "running_values": self._running_values.changed(),
            "unfrozen": list(self.modes.unfrozen),
        }
        optional = {field: value for field, value in details.items() if value}
        return optional | {"settings_read": self.settings_read()}

    def _optional_parts(self) -> dict[str, MasterWeights | Iterate]:
        return {"master": self.master, "iterate": self.iterate}

    def _each_part(self, convert: Callable[[str, Any], Any]) -> dict[str, Any]:
        return {name: convert(name, self._state_of(name)) for name in self}

    def _state_of(self, name: str) -> Any:
        return self.iterate.eval_state_dict() if name == "model" else state_of(self[name])


@dataclass
class _RecipeState:
    setup: Setup
    progress: Progress
    held: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        return self.setup.recipe.state_dict() if self.held is None else self.held

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.setup.restore_recipe(self.progress.step, state)
