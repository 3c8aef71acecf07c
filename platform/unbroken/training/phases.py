"""A recipe's phases as the step runs them: each with its weights, gradients and optimizer steps."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from unbroken.determinism.randomness import seed_generators
from unbroken.errors import InputError
from unbroken.parallel.gradients import GradientSum, InPlaceGradients
from unbroken.parallel.group import WorkerGroup
from unbroken.parallel.sharding.layout import Watch
from unbroken.parallel.sharding.row_sums import RowSums
from unbroken.recipes.phase import Phase, optimizers_of, seed_key
from unbroken.recipes.recipe import overrides
from unbroken.training.fused_adamw import FusedAdamWStep
from unbroken.training.optimizers import step_function, weights_of
from unbroken.training.state import State

Gradients = GradientSum | InPlaceGradients | RowSums


class TrainingPhase:
    def __init__(
        self,
        name: str,
        phase: Phase,
        state: State,
        weights: list[nn.Parameter],
        gradients: Gradients,
        others: list[nn.Parameter],
    ) -> None:
        """`others` are the trainable parameters that this phase leaves alone."""
        self.name, self.key, self.loss, self.gradients = name, seed_key(name), phase.loss, gradients
        self.weights, self._phase, self._state, self._others = weights, phase, state, others
        self._has_own_optimizer = bool(name) or overrides(state.setup.recipe, "build_optimizer")
        is_general = self._has_own_optimizer or state.layout.rows
        make_step = step_function if is_general else FusedAdamWStep
        self.optimizers = optimizers_of(phase)
        self._steps = [state.layout.stepping(each, make_step(each)) for each in self.optimizers]

    def is_due(self, step: int) -> bool:
        """Whether the phase runs in the step that follows `step` finished ones."""
        return step >= self._phase.start and (step - self._phase.start) % self._phase.every == 0

    def all_passes(self) -> contextlib.AbstractContextManager[None]:
        """Wrap this worker's microbatches. If weights are split, it then serves the others'."""
        is_plain = not (self._others or isinstance(self.gradients, RowSums) or self._state.teacher)
        return contextlib.nullcontext() if is_plain else self._all_passes()

    @contextlib.contextmanager
    def _all_passes(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if self._state.teacher:
                undo.enter_context(self._state.teacher.lent())
            # So that autograd neither computes their gradients nor keeps a graph for them.
            frozen = [w.requires_grad_(False) for w in self._others if w.requires_grad]
            undo.callback(lambda: [weight.requires_grad_() for weight in frozen])
            if isinstance(self.gradients, RowSums):
                undo.enter_context(self.gradients.serving())
            yield

    def one_pass(
        self, microbatch: int, watch: Watch | None
    ) -> contextlib.AbstractContextManager[Callable[..., Any]]:
        """Wrap a forward and a backward pass. Gives a function through which to run the first.

        `watch` sees the gradients of split weights, which do not stay on their parameters.
        """
        if isinstance(self.gradients, RowSums):
            return self.gradients.one_pass(microbatch, watch)
        return contextlib.nullcontext(operator.call)

    def update_weights(self) -> None:
        state = self._state
        if self._has_own_optimizer:  # it may draw noise, as SGLD does
            seed_generators(state.setup.settings.seed, "optimizer", state.step, *self.key)
        for optimizer, step in zip(self.optimizers, self._steps, strict=True):
            with state.layout.updating(optimizer):
                state.master.update(optimizer, step)


def training_phases(state: State, group: WorkerGroup) -> list[TrainingPhase]:
    with state.modes.all_trainable():
        return _training_phases(state, group)


def _training_phases(state: State, group: WorkerGroup) -> list[TrainingPhase]:
    trainable = [weight for weight in state.model.parameters() if weight.requires_grad]
    has_buckets = bool(state.setup.data.train.arrangement.key_names)  # which split some batches
    most = max(settings.microbatches for settings in state.setup.config.every_settings())
    is_alone = most == group.size == 1 and not has_buckets
    sums: dict[tuple[int, ...], Gradients] = {}  # one for each set of weights
    phases = []
    for name, phase in state.setup.phases.items():
        # A recipe's single loss gives gradients to all, even to those that its optimizer omits.
        held = set(map(id, weights_of(optimizers_of(phase)) if name else trainable))
        own = [weight for weight in trainable if id(weight) in held]
        if not own:
            raise InputError(f"The optimizer of the phase {name} holds no trainable parameter.")
        if (key := tuple(map(id, own))) not in sums:
            sums[key] = state.layout.row_sums(own) or (
                InPlaceGradients(own) if is_alone else GradientSum(own, group)
            )
        others = [weight for weight in trainable if id(weight) not in held]
        phases.append(TrainingPhase(name, phase, state, own, sums[key], others))
    return phases
