"""One training step, with the same bits on any number of workers. Read it from the top."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unbroken import torch_private
from unbroken.monitoring.activity import Activity
from unbroken.monitoring.events import EventSink, Info, ignore
from unbroken.parallel.buffers import Buffers
from unbroken.parallel.group import WorkerGroup
from unbroken.recipes.losses import weighted_means
from unbroken.recipes.recipe import overrides
from unbroken.settings.schedules import ema_profiles
from unbroken.training.before_step import run_before_step
from unbroken.training.cuda_graphs import CudaGraphs
from unbroken.training.exchange import Floats, exchange
from unbroken.training.feed import Microbatch, MicrobatchFeed
from unbroken.training.first_step import FirstStepCheck
from unbroken.training.model_check import ModelCheck
from unbroken.training.observer import Observer
from unbroken.training.passes import Passes
from unbroken.training.phases import TrainingPhase, training_phases
from unbroken.training.progress import LISTED, SPIKE, StepResult
from unbroken.training.state import State


class Stepper:
    def __init__(
        self,
        state: State,
        group: WorkerGroup,
        last_step: int,
        report: EventSink = ignore,
        first_step: FirstStepCheck | None = None,
    ) -> None:
        """Ready to take the steps from the state's up to `last_step`."""
        self._state, self._group, setup = state, group, state.setup
        report_once = ignore if group.rank else report  # for what every worker would say
        self.feed = MicrobatchFeed(setup, group, range(state.step, last_step), report)
        self._phases = training_phases(state, group)
        self._first_step = first_step
        if blocks := state.layout.describe():
            report_once(Info(blocks))
        in_rounds = state.layout.splits_weights
        self._buffers = Buffers(state.model, group, setup.settings.buffer_rule, in_rounds)
        self._model_check = ModelCheck(state.model, report)
        uses_graphs = setup.settings.cuda_graph and group.has_gpus
        self.graphs = CudaGraphs(setup, report) if uses_graphs else None
        self._passes = Passes(
            state, group, self.feed, self._buffers, self._model_check, self.graphs
        )
        self._has_before_step = overrides(setup.recipe, "before_step")
        self._ema_profiles = ema_profiles(setup.settings)
        self._results: dict[str, StepResult] = {}  # of the phases that this step has finished

    def close(self) -> None:
        self.feed.close()

    def step(self, observer: Observer | None = None) -> StepResult:
        """Advance the state by one step. Every worker gets the same result.

        Training calls the two halves itself, in worker/rescue.py, so that it can repeat the second.
        """
        self.begin()
        return self.finish(observer)

    def begin(self, run_shared: Callable[[Callable[[], Any]], Any] = operator.call) -> None:
        """Apply the changes that are due, and call `before_step`.

        `run_shared` calls each piece of work that it shares among the workers.
        """
        state, self._results = self._state, {}
        if state.setup.enter_stage(state.step):
            self.feed.reopen(state.step)
            self._ema_profiles = ema_profiles(state.setup.settings)
        if self._has_before_step:
            self._clear_gradients()  # or before_step would see stale ones that a resumed run lacks
            state.is_midway = True
            with state.modes.watching() as unfrozen, state.layout.editable():
                run_before_step(state.setup, self._group, run_shared)
            if unfrozen:
                state.train_too(unfrozen)
                self._phases = training_phases(state, self._group)

    def finish(self, observer: Observer | None = None) -> StepResult:
        """Run the phases and update the EMAs. After an error, a second call goes on from there."""
        state, results = self._state, self._results
        if is_in_skip_steps := state.step in self.feed.steps_to_skip:
            self.feed.damaged = []
        else:
            due = [p for p in self._phases if p.is_due(state.step) and p.name not in results]
            passes = len(due)
            if state.setup.has_whole_batch_loss and len(self.feed.cut(state.step)[0]) > 1:
                passes *= 2  # see training/whole_batch.py
            microbatches = self.feed.take(state.step, passes)
            for phase in due if any(self.feed.targets) else ():
                results[phase.name] = self._run_phase(phase, microbatches, observer)

        state.is_midway = True
        if self._first_step and results:
            self._first_step.after_phases()
            self._first_step = None
        result = StepResult.of_phases(results) if results else self._idle(is_in_skip_steps)
        if state.emas and not all(each.skipped for each in results.values()):
            self._update_emas()
        state.advance(result, 0.0 if is_in_skip_steps else math.fsum(self.feed.targets), results)
        state.progress.damaged += len(self.feed.damaged)
        self._group.clock.step = state.step
        state.is_midway = False
        return result

    def run_aside(self, fetch: Callable[[], Any], observer: Observer, is_odd: bool) -> None:
        """Show the `observer` the coming step's passes on another batch. See training/trial.py."""
        for phase in self._phases:
            if phase.is_due(self._state.step):
                self._state.model.zero_grad()
                self._passes.run_aside(phase, fetch, observer, is_odd)
        self._state.model.zero_grad()

    def _run_phase(
        self, phase: TrainingPhase, microbatches: list[Microbatch], observer: Observer | None
    ) -> StepResult:
        state, group, feed = self._state, self._group, self.feed
        settings = state.setup.settings

        # On a GPU, these lines only queue kernels.
        self._clear_gradients()
        losses, communicated = self._passes.run(phase, microbatches, observer)
        passes_done = torch.cuda.current_stream().record_event() if state.is_on_cuda else None
        gradients, read_losses = exchange(
            group, feed.shares, phase.gradients, self._buffers, losses, communicated
        )
        state.scaler.unscale()
        read_norm = state.layout.norm(gradients)
        state.modes.require_none_unfrozen()
        if self._first_step:
            self._first_step.after_gradients(phase)

        norm, floats = self._wait(read_norm, read_losses, passes_done)
        means = weighted_means([(feed.targets[n], floats[n]) for n in sorted(floats)])
        is_finite = math.isfinite(norm) and math.isfinite(means["loss"])
        is_spike = is_finite and state.progress.is_spike(
            phase.name, norm, settings.skip_spike_ratio
        )

        state.is_midway = True
        group.clock.enter(Activity.UPDATE)
        lr = state.schedule.apply(phase.optimizers)
        result = StepResult(means, norm, lr, is_spike or not is_finite, SPIKE if is_spike else "")
        if observer:
            observer.before_update(phase.name, result)
        if not result.skipped:
            _clip(gradients, norm, settings.max_grad_norm)
            phase.update_weights()
            state.schedule.after_update()
            self._buffers.commit()
        # A worker with some rows of the weights must lower its scale for an overflow in any.
        state.scaler.adjust(state.layout.splits_weights and not math.isfinite(norm))
        return result

    def _wait(
        self,
        read_norm: Callable[[], float],
        read_losses: Callable[[], Floats],
        passes_done: torch.cuda.Event | None,
    ) -> tuple[float, Floats]:
        """The phase's one wait for the GPU. The host spends it on fetching the next batch."""
        group, clock = self._group, self._group.clock
        if group.has_gpus and not self._has_before_step:  # before_step may change the data
            self.feed.read_ahead(self._state.step + 1)
            if passes_done and not passes_done.query():
                clock.charge_to(Activity.COMPUTE)  # the GPU did not wait for that read
            clock.enter(Activity.COMPUTE)
        if group.size == 1:
            return read_norm(), read_losses()
        if passes_done:
            passes_done.synchronize()  # so that only the rest counts as time in the exchange
        with group.exchanging():  # on a GPU, a failed collective shows only now
            return read_norm(), read_losses()

    def _update_emas(self) -> None:
        state, progress = self._state, self._state.progress
        settings = state.setup.settings
        with state.iterate.eval_weights_in_place():
            for ema, profile in zip(state.emas.values(), self._ema_profiles, strict=True):
                ema.update(profile.beta(settings, progress.step, progress.examples))

    def _clear_gradients(self) -> None:
        for phase in self._phases:
            phase.gradients.begin()

    def _idle(self, is_in_skip_steps: bool) -> StepResult:
        """The result of a step in skip_steps, or with no phase that is due, or with no target."""
        lr = self._state.schedule.apply(self._phases[0].optimizers)
        return StepResult({}, math.nan, lr, is_in_skip_steps, LISTED if is_in_skip_steps else "")


def _clip(gradients: list[Tensor], norm: float, limit: float | None) -> None:
    if limit is not None and norm + 1e-6 > limit and gradients:
        torch_private.foreach_mul_(gradients, limit / (norm + 1e-6))
