"""The forward and backward passes of a worker's microbatches."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from unbroken import torch_private
from unbroken.determinism.numerics import autocast
from unbroken.determinism.randomness import seed_generators
from unbroken.monitoring.activity import Activity, Interrupted
from unbroken.parallel.buffers import Buffers, persistent_buffers
from unbroken.parallel.group import WorkerGroup
from unbroken.recipes.losses import named_losses
from unbroken.recipes.phase import Loss
from unbroken.recipes.whole_batch import is_whole_batch, loss_of_sample
from unbroken.training.cuda_graphs import CudaGraphs
from unbroken.training.exchange import Losses
from unbroken.training.feed import Microbatch, MicrobatchFeed
from unbroken.training.model_check import ModelCheck
from unbroken.training.observer import Observer
from unbroken.training.phases import TrainingPhase
from unbroken.training.state import State
from unbroken.training.whole_batch import WholeBatch


class Passes:
    def __init__(
        self,
        state: State,
        group: WorkerGroup,
        feed: MicrobatchFeed,
        buffers: Buffers,
        model_check: ModelCheck,
        graphs: CudaGraphs | None,
    ) -> None:
        self._state, self._setup, self._group, self._feed = state, state.setup, group, feed
        self._buffers, self._model_check, self._graphs = buffers, model_check, graphs
        self._first_step = state.step  # which shows whether the recipe calls collectives
        self._is_uncompiled = False  # for now, in a run that compiles
        self._has_buffers = bool(persistent_buffers(state.model))
        self._model: Any = state.model
        # A split model's blocks are compiled one by one. With dynamic shapes, the kernels would
        # depend on which batch sizes this process has seen.
        if self._setup.settings.compile and not state.layout.splits_weights:
            self._model = torch.compile(state.model, dynamic=False)

    def forward_backward(
        self,
        loss: Loss,
        batch: Any,
        weight: float | Tensor,
        call: Callable[..., Any] = operator.call,
    ) -> dict[str, Any]:
        """Leave one microbatch's gradients, times `weight`, on the parameters. Returns its losses.

        It is a function of tensors and of the seeded generators, so a CUDA graph can capture it.
        """
        with autocast(self._setup.settings, self._group.device):
            losses = call(lambda: named_losses(loss(self._model, batch)))
        total = losses["loss"] if losses["loss"].itemsize >= 4 else losses["loss"].float()
        if isinstance(weight, Tensor):
            total = total * weight.to(total.dtype)
        elif weight != 1:
            total = total * weight
        torch_private.backward(self._state.scaler.scale(total))
        return {name: v.detach() if isinstance(v, Tensor) else v for name, v in losses.items()}

    def run(
        self, phase: TrainingPhase, microbatches: list[Microbatch], observer: Observer | None
    ) -> tuple[Losses, bool]:
        """Add up this worker's gradients. Also says whether the recipe called a collective."""
        self._buffers.begin()
        compiles = self._setup.settings.compile
        stance = self._compiler_stance() if compiles else contextlib.nullcontext()
        try:
            with stance, phase.all_passes():
                return self._run(phase, microbatches, observer)
        except Interrupted:
            self._buffers.restore()  # so that the last whole step can still be saved
            raise

    def run_aside(
        self, phase: TrainingPhase, fetch: Callable[[], Any], observer: Observer, is_odd: bool
    ) -> None:
        """Compute a batch between two steps, for the `observer` alone."""
        compiles = self._setup.settings.compile
        stance = self._compiler_stance(is_odd) if compiles else contextlib.nullcontext()
        loss = phase.loss
        if is_whole_batch(loss):
            loss = functools.partial(loss_of_sample, self._setup.recipe)
        with stance, phase.all_passes(), phase.gradients.repeating():
            self._compute(phase, loss, Microbatch(0, 1, 1, fetch), observer)

    def _run(
        self, phase: TrainingPhase, microbatches: list[Microbatch], observer: Observer | None
    ) -> tuple[Losses, bool]:
        state, group, feed = self._state, self._group, self._feed
        collectives = group.recipes_collectives()
        is_first = state.step == self._first_step
        may_communicate = is_first or group.recipe_communicates
        self._model_check.before_microbatches()
        if observer:
            observer.before_passes(feed.with_targets(), is_first)
        graphs = None if may_communicate or self._is_uncompiled else self._graphs
        whole = None
        # A single microbatch is the whole batch, and needs only one pass.
        if is_whole_batch(phase.loss) and sum(map(bool, feed.targets)) > 1:
            whole = self._whole_batch(phase, observer, is_first)
            extra = self._missing_passes() if may_communicate else []
            whole.prepare(microbatches, map(feed.take_again, extra), graphs)
        # NCCL needs one order of collectives on all workers, so none may come between the buckets.
        # And a graph runs none of the hooks that send them.
        if not (may_communicate or self._graphs or (observer and observer.repeats)):
            phase.gradients.overlap(feed.shares)

        losses: Losses = {}
        loss = whole or phase.loss
        for microbatch in microbatches:
            if microbatch.targets:  # a mean over no targets would be NaN
                found = self._compute(phase, loss, microbatch, observer, graphs)
                if not whole or microbatch.number == whole.first:
                    losses[microbatch.number] = found
            phase.gradients.collect(microbatch.number)
            self._buffers.after_microbatch(microbatch.number, microbatch.weight)

        state.is_mutated_by_forward |= self._model_check.after_microbatches()
        if may_communicate or state.is_mutated_by_forward:
            for number in self._missing_passes():
                self._repeat(phase, loss, number)
        communicated = group.recipes_collectives() != collectives
        if observer:
            repeat = functools.partial(self._repeat, phase, loss, observer=observer)
            observer.after_passes(phase.name, communicated, repeat)
        return losses, communicated

    def _whole_batch(
        self, phase: TrainingPhase, observer: Observer | None, is_first: bool
    ) -> WholeBatch:
        loss: Loss = self._setup.recipe.whole_batch_loss
        loss = observer.wrap_whole_batch_loss(phase.name, loss) if observer else loss
        seed = functools.partial(self._begin_pass, phase)
        parts = self._setup, self._group, phase, self._buffers, self._model, loss
        # A graph cannot wait for the loss while buffers are restored or blocks are freed. The bits
        # are the same either way.
        state = self._state
        is_changing = (
            self._has_buffers or state.is_mutated_by_forward or state.layout.splits_weights
        )
        is_watched = is_first or observer or self._graphs or self._group.recipe_communicates
        may_keep = not (is_changing or is_watched)
        return WholeBatch(*parts, seed, self.forward_backward, is_first, may_keep)

    def _begin_pass(self, phase: TrainingPhase, microbatch: int | str) -> None:
        if self._state.teacher:
            self._state.teacher.reset()
        seed_generators(self._setup.settings.seed, "loss", self._state.step, microbatch, *phase.key)

    def _compute(
        self,
        phase: TrainingPhase,
        loss: Loss | WholeBatch,
        microbatch: Microbatch,
        observer: Observer | None,
        graphs: CudaGraphs | None = None,
    ) -> dict[str, Any]:
        number, _, weight, fetch = microbatch
        batch, watch = fetch(), None
        called = loss.encoder if isinstance(loss, WholeBatch) else loss
        self._group.clock.enter(Activity.COMPUTE)
        self._group.clock.microbatches += 1
        if observer:
            observer.before_forward(phase.name, number, batch)
            wrapped, watch = observer.wrap_loss(phase.name, number, called), observer.note_gradient
            called, graphs = wrapped, graphs if wrapped is called else None
        self._begin_pass(phase, number)
        if isinstance(loss, WholeBatch):
            losses = loss.backward(called, batch, number, watch, graphs)
        elif graphs:
            passes = functools.partial(self.forward_backward, called)
            losses = graphs.run(phase, passes, batch, weight)
        else:
            with phase.one_pass(number, watch) as call:
                losses = self.forward_backward(called, batch, weight, call)
        if observer:
            observer.after_backward(phase.name, number, losses, weight)
        return losses

    def _repeat(
        self,
        phase: TrainingPhase,
        loss: Loss | WholeBatch,
        number: int,
        observer: Observer | None = None,
    ) -> None:
        """Compute any worker's microbatch once more, and let it count for nothing."""
        microbatch = self._feed.take_again(number)
        if observer and isinstance(loss, WholeBatch):
            loss.prepare_again(microbatch)
        with phase.gradients.repeating():
            self._compute(phase, loss, microbatch, observer)
        self._buffers.restore()

    def _missing_passes(self) -> list[int]:
        """The microbatches to repeat, so as to make as many passes as the busiest worker.

        Otherwise a collective in its forward pass would wait for ever, and a change to the weights
        there would be made more often on that worker than on this one.
        """
        shares = self._feed.with_targets()
        return max(shares, key=len)[len(shares[self._group.rank]) :]

    @contextlib.contextmanager
    def _compiler_stance(self, is_odd: bool | None = None) -> Iterator[None]:
        """Compile the shapes of every bucket and stage, and never a batch of an odd size.

        At its limit on recompilations torch turns to eager code, wherever this process then is.
        """
        data, stages = self._setup.data, self._setup.config.stages
        if is_odd is None:
            is_odd = data.order.is_ragged(self._state.step) or bool(self._feed.damaged)
        self._is_uncompiled = is_odd
        with contextlib.ExitStack() as stance:
            turns = (1 + len(stages) + self._state.modes.switches) * (1 + self._setup.has_teacher)
            if (kinds := (len(data.train.arrangement.key_names) or 1) * turns) > 1:
                stance.enter_context(torch_private.recompile_limits_times(kinds))
            if self._is_uncompiled:
                stance.enter_context(torch.compiler.set_stance("force_eager"))
            yield
