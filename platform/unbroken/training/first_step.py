"""Refusing a command in its first step, if it would not train what its user meant."""

from collections.abc import Collection

from torch import Tensor

from unbroken.checkpointing.state_dicts import names_of
from unbroken.errors import InputError
from unbroken.parallel.group import WorkerGroup
from unbroken.recipes.defaults import refuse_unasked_ema
from unbroken.recipes.unused import Usage
from unbroken.training.modes import has_modes
from unbroken.training.optimizers import weights_of
from unbroken.training.phases import TrainingPhase
from unbroken.training.state import State
from unbroken.wording import listed


class FirstStepCheck:
    def __init__(
        self, state: State, group: WorkerGroup, given: Collection[str], is_new: bool
    ) -> None:
        """`given` are the settings that must take effect. A run that has begun keeps its recipe."""
        self._state, self._group, self._given, self._is_new = state, group, given, is_new
        self._asked: set[Tensor] = set()  # the weights whose gradients a phase wanted
        self._reached: set[Tensor] = set()  # those that got one

    def after_gradients(self, phase: TrainingPhase) -> None:
        self._asked |= {weight for weight in phase.weights if weight.requires_grad}
        self._reached |= {weight for weight in phase.weights if weight.grad is not None}

    def after_phases(self) -> None:
        state, setup = self._state, self._state.setup
        if self._is_new:
            self._require_original_settings()
            refuse_unasked_ema(setup, self._given)
            self._require_optimizers()
            self._require_gradients_where_woken()
        if self._given:  # a worker that had no microbatch has not seen the loss read any
            read = set().union(*self._group.gather(set(state.settings_read())))
            has_shards = setup.data.train.arrangement.has_blocks
            usage = Usage(
                type(setup.recipe), self._given, read, state.schedule.is_replaced, has_shards
            )
            usage.require_effect(setup.config)

    def _require_original_settings(self) -> None:
        if (setup := self._state.setup).has_replaced_settings:
            raise InputError(
                f"{type(setup.recipe).__name__} replaces its settings, but the run would record "
                "and use the original ones. Put the values in the class's `defaults`."
            )

    def _require_optimizers(self) -> None:
        """To take only some of a layer's weights is a choice. A whole layer may be forgotten."""
        model, held = self._state.model, set(weights_of(self._state.optimizers.values()))
        is_observed = "" in self._state.setup.phases  # a named phase asks only for its own
        layers = (list(layer.parameters(recurse=False)) for layer in model.modules())
        if left_out := [
            weight
            for weights in layers
            if held.isdisjoint(weights)
            for weight in weights
            if weight.requires_grad and (weight in self._reached or not is_observed)
        ]:
            raise InputError(
                f"No optimizer holds {listed(names_of(model, left_out))}, so they would never "
                "train. Give them to one, or call requires_grad_(False) on them in build_model()."
            )

    def _require_gradients_where_woken(self) -> None:
        """A part that only looks trainable may be a teacher, which runs under no_grad."""
        for path, part in self._state.modes.woken.items():
            weights = set(part.parameters())
            is_idle = weights & self._asked and not weights & self._reached
            if is_idle and part.training and any(map(has_modes, part.modules())):
                raise InputError(
                    f"{path} is trainable and came in eval mode, but gets no gradient, so its "
                    "mode is unclear. In build_model(), call requires_grad_(False) on it if it "
                    "is frozen, or train() if it trains later."
                )
