"""Computing some examples outside a step, for checks that must leave the training as it is."""

import contextlib
import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from unbroken.datasets.batches import BatchRequest, to_device
from unbroken.determinism.randomness import state_of_generator
from unbroken.monitoring.activity import Activity
from unbroken.parallel.group import WorkerGroup
from unbroken.recipes.phase import Loss
from unbroken.recipes.recipe import overrides
from unbroken.training.attributes import Attributes
from unbroken.training.before_step import run_before_step
from unbroken.training.observer import Observer
from unbroken.training.state import State
from unbroken.training.step import Stepper
from unbroken.training.undo import Snapshot, data_watched, iterators_held

Results = dict[str, tuple[float, float]]  # by phase, the loss and the norm of its gradient


def recipe_as_built(state: State) -> Snapshot:
    """The attributes that `load_state_dict` finds in a resume. Take it before any such call."""
    is_needed = any(overrides(state.setup.recipe, hook) for hook in ("before_step", "lr_factor"))
    return Snapshot.of(Attributes(state, with_model=False)) if is_needed else Snapshot(())


class Trial:
    """All workers call it alike, within `undone`, and each computes the same examples."""

    def __init__(self, state: State, group: WorkerGroup, stepper: Stepper, built: Snapshot) -> None:
        self._state, self._group, self._stepper = state, group, stepper
        self.has_before_step = overrides(state.setup.recipe, "before_step")
        self.has_lr_factor, self.built = overrides(state.setup.recipe, "lr_factor"), built
        self.has_drawn = False  # from the device's generator, in the latest `measure`
        self._has_gaps = False  # whether the latest batch lacks damaged examples

    def before_step(self) -> None:
        if self.has_before_step:
            self._state.model.zero_grad()
            state = self._state
            with data_watched(state), iterators_held(state), state.layout.editable():
                run_before_step(state.setup, self._group)

    def lr_factor(self) -> float:
        with iterators_held(self._state) if self.has_lr_factor else contextlib.nullcontext():
            return float(self._state.setup.recipe.lr_factor())

    def request(self, step: int, number: int = 0) -> BatchRequest:
        """A microbatch of the step that follows `step` finished ones."""
        setup = self._state.setup
        key = setup.settings.seed, "data", step, number
        return BatchRequest(key, setup.data.order.microbatch(step, number))

    def latest_step(self, finished: int) -> int:
        """The last of so many steps that read a batch, from 0. No later change affects that one."""
        steps = range(finished - 1, -1, -1)
        return next((step for step in steps if step not in self._stepper.feed.steps_to_skip), -1)

    def fetch(self, request: BatchRequest) -> Any:
        """The batch, or None if it has no targets."""
        self._group.clock.enter(Activity.FETCH)
        loaded = self._state.setup.data.train[request]
        self._has_gaps = bool(loaded.damaged)
        return loaded.batch if self._state.setup.count(loaded, len(request.indices)) else None

    def measure(self, batch: Any, is_odd: bool) -> Results:
        """The phases of the coming step, on the batch that was fetched last.

        One that `is_odd` in size is not compiled.
        """
        if batch is None:
            return {}
        device, meter = self._state.setup.device, _Meter(self._state)
        self._stepper.run_aside(
            lambda: to_device(copy.deepcopy(batch), device), meter, is_odd or self._has_gaps
        )
        self.has_drawn = meter.has_drawn
        return meter.results

    def measure_latest(self) -> tuple[Any, Results]:
        """The first microbatch of the latest step, and what the state makes of it now."""
        if (step := self.latest_step(self._state.step)) < 0:
            return None, {}
        batch = self.fetch(self.request(step))
        if self._state.step in self._stepper.feed.steps_to_skip:  # where the loss may well fail
            return batch, {}
        return batch, self.measure(batch, self._state.setup.data.order.is_ragged(step))


class _Meter(Observer):
    """Its norms have the same bits on any number of workers, as they come from whole gradients."""

    def __init__(self, state: State) -> None:
        self._state, self._norms = state, list[Tensor]()
        self.results: Results = {}
        self.has_drawn = False

    def wrap_loss(self, phase: str, microbatch: int, loss: Loss) -> Loss:
        def noting_draws(model: Any, batch: Any) -> Any:
            before = state_of_generator(self._state.setup.device)
            losses = loss(model, batch)
            self.has_drawn |= state_of_generator(self._state.setup.device) != before
            return losses

        return noting_draws

    def note_gradient(self, weight: Tensor, gradient: Tensor) -> None:
        wider = torch.float32 if gradient.itemsize < 4 else None
        self._norms.append(torch.linalg.vector_norm(gradient.detach().to_dense(), dtype=wider))

    def after_backward(
        self, phase: str, microbatch: int, losses: Mapping[str, Any], weight: float
    ) -> None:
        for each in self._state.model.parameters():
            if each.grad is not None:
                self.note_gradient(each, each.grad)
        norm = math.hypot(*sorted(map(float, self._norms)))
        self.results[phase], self._norms = (float(losses["loss"]), norm), []
