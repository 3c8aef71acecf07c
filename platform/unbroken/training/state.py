"""The state of a run between two steps. Every worker holds the same, unless it is sharded."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from unbroken.checkpointing.metrics import Plateau
from unbroken.checkpointing.staging import Staging
from unbroken.checkpointing.state_dicts import load_part, names_of, state_of
from unbroken.checkpointing.weight_sets import RAW, named_emas, weights_part
from unbroken.migrations.corrections import with_added_parts
from unbroken.parallel.group import WorkerGroup
from unbroken.parallel.sharding.modes import lay_out
from unbroken.recipes.setup import Setup
from unbroken.training.ema import Ema
from unbroken.training.iterate import Iterate
from unbroken.training.loss_scaler import LossScaler
from unbroken.training.master_weights import MasterWeights, is_16_bit
from unbroken.training.optimizer_trial import require_shardable
from unbroken.training.optimizers import RunningValues, build_optimizers, weights_of
from unbroken.training.progress import Progress, StepResult
from unbroken.training.schedule import Schedule
from unbroken.training.split_state import SplitState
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
        self.master = MasterWeights(self.model, self.optimizers.values(), layout)
        self.iterate = Iterate(self.model, self.optimizers.values())
        profiles = named_emas(setup.settings)
        self.emas = {name: Ema(self.model, profile, layout) for name, profile in profiles.items()}
        self._split = SplitState(
            self.model, layout, self.optimizers, [*map(weights_part, profiles)]
        )
        self.scaler = LossScaler(self.model, setup.device, setup.settings.precision == "fp16")
        self.progress = Progress()
        self.plateau: Plateau | None = None  # kept in the manifest, as validating changes no file
        self.is_midway = False  # from a step's first write until its end, it cannot be saved
        self.is_mutated_by_forward = False  # as far as any pass has shown
        self.recipe_is_replicated = True  # until an evaluation changes the recipe's state on rank 0
        self.schedule = Schedule(setup, self.optimizers.values(), self.progress)
        self._running_values = RunningValues(self.optimizers, self.schedule.keys)
        self._recipe_state = _RecipeState(setup, self.progress)
        self._parts = {
            "model": self.model,
            **{weights_part(name): ema for name, ema in self.emas.items()},
            **self.optimizers,
            **{name: part for name, part in self._optional_parts().items() if part},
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

    def advance(self, result: StepResult, phases: Mapping[str, StepResult]) -> None:
        self.progress.add(result, self.setup.data.order.batch_length(self.step), phases)
        if self.setup.settings.skip_spike_ratio is None:
            self.progress.recent_norms.clear()
        else:
            self.progress.note_norms(phases)
        self.setup.recipe.step = self.step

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
        saved = {name: self._split.loadable(name, part) for name, part in saved.items()}
        optional = {name: [*part.state_dict()] for name, part in self._optional_parts().items()}
        saved = with_added_parts(saved, optional)
        for name, part in self.items():
            if name == "recipe":  # the user's own code, whose errors keep their traceback
                part.load_state_dict(saved[name])
            else:
                load_part(part, name, saved)

    def weight_sets(self) -> dict[str, dict[str, Any]]:
        """The state dicts of the raw weights and of each EMA, as the layout holds them."""
        return {name: self._state_of(weights_part(name)) for name in (RAW, *self.emas)}

    def optimized_names(self, part: str) -> list[list[str]]:
        """The names of the parameters in each group of one of the optimizers."""
        groups = self.optimizers[part].param_groups
        return [names_of(self.model, group["params"]) for group in groups]

    def optimizer_details(self) -> dict[str, Any]:
        """The fields of a manifest's Details by which a fork understands the optimizers' files."""
        names = {part: self.optimized_names(part) for part in self.optimizers}
        details = {
            "optimized": names.pop("opt"),
            "also_optimized": names,
            "running_values": self._running_values.changed(),
        }
        return {field: value for field, value in details.items() if value}

    def rounding_warning(self) -> str | None:
        held = weights_of(self.optimizers.values())
        if not (rounded := [w for w in held if is_16_bit(w) and w not in self.master]):
            return None
        return (
            f"The optimizer updates {listed(names_of(self.model, rounded))} in 16 bits, where "
            "small updates round to nothing. Unless it makes up for that, keep trainable weights "
            "in fp32 and set precision=bf16."
        )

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
