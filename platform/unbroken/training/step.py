"""One training step, with the same bits on any number of workers. Start at `Stepper.step`."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import torch
from torch import Tensor

from unbroken.determinism.microbatches import in_order
from unbroken.determinism.numerics import autocast
from unbroken.determinism.randomness import seed_generators
from unbroken.errors import WorkerLostError
from unbroken.monitoring.activity import Activity
from unbroken.monitoring.events import EventSink, Info, Warned, ignore
from unbroken.parallel.buffers import Buffers
from unbroken.parallel.gradients import InPlaceGradients
from unbroken.parallel.group import WorkerGroup
from unbroken.recipes.losses import as_floats, named_losses, weighted_means
from unbroken.recipes.recipe import overrides
from unbroken.settings.schedules import ema_profiles
from unbroken.training.before_step import run_before_step
from unbroken.training.control import ControlMessage, Votes
from unbroken.training.feed import Microbatch, MicrobatchFeed
from unbroken.training.model_check import ModelCheck
from unbroken.training.phases import Gradients, TrainingPhase, training_phases
from unbroken.training.progress import LISTED, SPIKE, StepResult
from unbroken.training.state import State

if TYPE_CHECKING:
    from unbroken.worker.audit.microbatch import MicrobatchAudit

T = TypeVar("T")


class Probe(Protocol):
    """Looks into one step as it happens, and changes nothing. `unbroken replay` uses it."""

    def loss(self, phase: str, microbatch: int, model: Any, batch: Any) -> Any:
        """Call the phase's loss, and return its result."""

    def note_gradient(self, weight: Tensor, gradient: Tensor) -> None:
        """A gradient of a split weight, which `after_backward` will not find on it."""

    def after_backward(
        self, phase: str, microbatch: int, losses: Mapping[str, Any], weight: float
    ) -> None:
        """The parameters hold the microbatch's gradients, times `weight` and the loss scale."""

    def before_update(self, phase: str, result: StepResult) -> None:
        """The parameters hold the phase's gradients, unscaled and not yet clipped."""


# A microbatch's count of targets, and its losses, which may still be tensors on the GPU.
_Losses = tuple[float, Mapping[str, Any]]


class Stepper:
    def __init__(
        self,
        state: State,
        group: WorkerGroup,
        last_step: int,
        report: EventSink = ignore,
        vote: Callable[[], Votes] = Votes,
    ) -> None:
        """Ready to take the steps from the state's up to `last_step`."""
        self._state, self._group, self._vote = state, group, vote
        self._settings = settings = state.settings
        report_once = ignore if group.rank else report  # for what every worker would say
        self.feed = MicrobatchFeed(state.setup, group, range(state.step, last_step), report)
        # With dynamic shapes, the kernels would depend on which batch sizes this process has seen.
        is_split = state.layout.splits_weights  # then its blocks are compiled one by one
        compiles = settings.compile and not is_split
        self._model: Any = torch.compile(state.model, dynamic=False) if compiles else state.model
        self._phases = training_phases(state, group, report_once)
        if blocks := state.layout.describe():
            report_once(Info(blocks))
        if warning := state.rounding_warning():
            report_once(Warned(warning))
        self._buffers = Buffers(state.model, group, settings.buffer_rule, in_rounds=is_split)
        self._model_check = ModelCheck(state.model, report, report_once)
        self._has_before_step = overrides(state.setup.recipe, "before_step")
        self._votes: Votes | None = None  # those that came with the step's latest gradients
        self.is_midway = False  # whether the state is that of no whole step
        self.changes_state = False  # whether a forward pass has been seen to change it
        self._is_first = True  # until a step has shown if the recipe calls collectives
        self._lost: WorkerLostError | None = None  # raised once the step is finished
        # Only for unscale_, which takes an optimizer. The recipe's own may omit some parameters.
        self._all_weights = torch.optim.Optimizer(state.model.parameters(), {})
        state.scaler.scale(torch.ones((), device=group.device))  # its scale is made on first use

    def close(self) -> None:
        self.feed.close()

    def step(
        self,
        probe: Probe | None = None,
        audit: "MicrobatchAudit | None" = None,
        may_finish_alone: Callable[[], bool] = lambda: False,
    ) -> tuple[StepResult, Votes]:
        """Advance the state by one step. Every worker gets the same result and the same votes."""
        state, self._votes = self._state, None
        self._probe, self._audit, self._may_finish_alone = probe, audit, may_finish_alone
        if state.setup.enter_stage(state.step):
            self.feed.begin_stage(state.step)
        if self._has_before_step:
            self._clear_gradients()  # or before_step would see stale ones that a resumed run lacks
            self.is_midway = True
            with state.layout.editable():
                run_before_step(state.setup, self._group, self._or_alone)
        self._model_check.before_phases()

        results: dict[str, StepResult] = {}
        if is_listed := state.step in self.feed.skipped:
            self.feed.damaged = []
        else:
            self._or_alone(lambda: self._run_phases(results))
        self.is_midway = True
        if not all(result.skipped for result in results.values()):
            self._update_emas()

        result = StepResult.of_phases(results) if results else self._idle(is_listed)
        state.advance(result, results)
        state.progress.damaged += len(self.feed.damaged)
        self._group.clock.step = state.step
        self.is_midway = self._is_first = False
        if self._lost:
            raise self._lost
        # A single worker has not voted yet. It does so now, after the GPU sync, for late signals.
        return result, self._votes or Votes.merge(self._group.gather(self._vote()))

    @contextlib.contextmanager
    def _compiler_stance(self) -> Iterator[None]:
        """Compile the shapes of every bucket and stage, and never a batch of an odd size.

        At its limit on recompilations torch turns to eager code, wherever this process then is.
        """
        data, stages = self._state.setup.data, self._state.setup.config.stages
        with contextlib.ExitStack() as stance:
            if (kinds := (len(data.train.arrangement.key_names) or 1) * (1 + len(stages))) > 1:
                config = torch._dynamo.config
                limits = ("recompile_limit", "accumulated_recompile_limit")
                stance.enter_context(config.patch({n: getattr(config, n) * kinds for n in limits}))
            if data.order.is_ragged(self._state.step) or self.feed.damaged:
                stance.enter_context(torch.compiler.set_stance("force_eager"))
            yield

    def _or_alone(self, work: Callable[[], T]) -> T:
        """Half a step cannot be saved or undone. So if a worker is lost, a survivor finishes it."""
        try:
            return work()
        except WorkerLostError as error:
            if not (self.is_midway and self._may_finish_alone()):
                raise
            self._lost, self._audit, step = error, None, self._state.step
        self._group.go_on_alone()
        self.feed.close()
        self.feed = MicrobatchFeed(self._state.setup, self._group, range(step, step + 1), ignore)
        return work()

    def _run_phases(self, results: dict[str, StepResult]) -> None:
        """Run those that are due, and not in `results` yet."""
        step = self._state.step
        due = [phase for phase in self._phases if phase.is_due(step) and phase.name not in results]
        microbatches = self.feed.take(step, passes=len(due))
        with self._compiler_stance() if self._settings.compile else contextlib.nullcontext():
            for phase in due if any(self.feed.targets) else ():
                results[phase.name] = self._run_phase(phase, microbatches)

    def _run_phase(self, phase: TrainingPhase, microbatches: list[Microbatch]) -> StepResult:
        state = self._state
        with phase.others_frozen(), self._buffers.changing(), phase.all_passes():
            losses, communicated = self._forward_backward(phase, microbatches)
        if self._group.has_gpus and not self._has_before_step:  # before_step may change the data
            self.feed.read_ahead(state.step + 1)
            if self._group.device.type == "cuda" and not torch.cuda.current_stream().query():
                self._group.clock.charge_to(Activity.COMPUTE)  # the GPU did not wait for that read
            self._group.clock.enter(Activity.COMPUTE)  # the GPU's work is yet to be waited for
        gradients, losses = self._reduce(phase.gradients, losses, communicated)
        lr = state.schedule.apply(phase.optimizers)

        self.is_midway = True
        self._group.clock.enter(Activity.UPDATE)
        state.scaler.unscale_(self._all_weights)
        norm = state.layout.norm(gradients)  # a single worker's first wait for its GPU
        if state.layout.splits_weights and state.scaler.is_enabled():
            self._show_to_scaler(norm)
        means = weighted_means([(count, as_floats(values)) for count, values in losses])
        is_finite = math.isfinite(norm) and math.isfinite(means["loss"])
        ratio = state.setup.current.settings.skip_spike_ratio
        cause = SPIKE if is_finite and state.progress.is_spike(phase.name, norm, ratio) else ""
        result = StepResult(means, norm, lr, bool(cause) or not is_finite, cause)
        if self._probe:
            self._probe.before_update(phase.name, result)
        if not result.skipped:
            self._clip(gradients, norm)
            phase.update_weights()
            self._buffers.commit()
        state.scaler.update()
        return result

    def _forward_backward(
        self, phase: TrainingPhase, microbatches: list[Microbatch]
    ) -> tuple[list[_Losses], bool]:
        """Add up this worker's gradients. Also says whether the recipe called a collective."""
        audit, collectives = self._audit, self._group.recipes_collectives()
        self._clear_gradients()
        self._model_check.before_microbatches()
        if audit:
            shares = self.feed.with_targets(self._state.step)
            audit.begin(shares, may_change_weights=self._is_first or self.changes_state)
        # NCCL needs one order of collectives on all workers, so none may come between the buckets.
        if not (audit or self._is_first or self._group.recipe_communicates):
            phase.gradients.overlap(self.feed.cut(self._state.step)[1])
        results: list[_Losses] = []
        for microbatch in microbatches:
            if microbatch.targets:  # a mean over no targets would be NaN
                results.append((microbatch.targets, self._backward(phase, microbatch, audit)))
            phase.gradients.collect(microbatch.number)
            self._buffers.after_microbatch(microbatch.number, microbatch.weight)
        self._model_check.after_microbatches()
        self.changes_state |= self._model_check.saw_weights_change

        if self._is_first or self._group.recipe_communicates or self.changes_state:
            self._stand_in(phase)
        communicated = self._group.recipes_collectives() != collectives
        if audit:
            audit.finish(phase.name, communicated, lambda n: self._repeat(phase, n, audit))
            self.changes_state |= audit.saw_state_change
        return results, communicated

    def _backward(
        self, phase: TrainingPhase, microbatch: Microbatch, audit: "MicrobatchAudit | None"
    ) -> Mapping[str, Any]:
        """Leave one microbatch's gradients on the parameters, and return its losses."""
        settings, probe, (number, _, weight, fetch) = self._settings, self._probe, microbatch
        batch = fetch()
        self._group.clock.enter(Activity.COMPUTE)
        self._group.clock.microbatches += 1
        if audit:
            audit.note_batch(number, batch)
        seed_generators(settings.seed, "loss", self._state.step, number, *phase.key)
        compute = functools.partial(probe.loss, phase.name, number) if probe else phase.loss
        watcher = probe or audit
        with phase.one_pass(number, watcher.note_gradient if watcher else None) as forward:
            with autocast(settings, self._group.device):
                losses: Mapping[str, Any] = forward(
                    lambda: named_losses(compute(self._model, batch))
                )
            loss = losses["loss"] if losses["loss"].itemsize >= 4 else losses["loss"].float()
            self._state.scaler.scale(loss if weight == 1 else loss * weight).backward()
        if probe:
            probe.after_backward(phase.name, number, losses, weight)
        if audit:
            audit.note_result(number, loss)
        return losses

    def _repeat(self, phase: TrainingPhase, number: int, audit: "MicrobatchAudit | None") -> None:
        """Compute any worker's microbatch once more, and let it count for nothing."""
        with phase.gradients.repeating():
            self._backward(phase, self.feed.take_again(self._state.step, number), audit)
        self._buffers.restore()

    def _stand_in(self, phase: TrainingPhase) -> None:
        """Make as many passes as the busiest worker, whose collectives would wait for ever."""
        shares = self.feed.with_targets(self._state.step)
        busiest = max(shares, key=len)
        for number in busiest[len(shares[self._group.rank]) :]:
            self._repeat(phase, number, None)

    def _reduce(
        self, gradients: Gradients, losses: list[_Losses], communicated: bool
    ) -> tuple[list[Tensor], list[_Losses]]:
        """Sum the gradients over all workers, and learn the others' buffers, losses and votes."""
        _, shares = self.feed.cut(self._state.step)
        if self._group.size == 1:
            self._buffers.exchange(shares)
            return gradients.assign(gradients.unused), losses
        assert not isinstance(gradients, InPlaceGradients)
        floats = [(count, as_floats(values)) for count, values in losses]
        self._buffers.exchange(shares)
        mine = ControlMessage(floats, gradients.unused, self._vote(), communicated)
        everyone = mine.merge(gradients.all_reduce(shares, mine.encode()), self._group)
        self._votes = everyone.votes
        self._group.recipe_communicates |= everyone.communicated
        losses = in_order(everyone.losses, self.feed.with_targets(self._state.step))
        return gradients.assign(everyone.unused), losses

    def _show_to_scaler(self, norm: float) -> None:
        """It has seen only this worker's rows, but must lower its scale for anybody's overflow."""
        witness = torch.zeros((), device=self._group.device)
        witness.grad = torch.full_like(witness, 0.0 if math.isfinite(norm) else math.inf)
        self._state.scaler.unscale_(torch.optim.Optimizer([witness], {}))

    def _clip(self, gradients: list[Tensor], norm: float) -> None:
        limit = self._state.setup.current.settings.max_grad_norm
        if limit is not None and norm + 1e-6 > limit and gradients:
            torch._foreach_mul_(gradients, limit / (norm + 1e-6))

    def _update_emas(self) -> None:
        state, progress = self._state, self._state.progress
        if not state.emas:
            return
        settings = state.setup.current.settings
        with state.iterate.eval_weights_in_place():
            for ema, profile in zip(state.emas.values(), ema_profiles(settings), strict=True):
                ema.update(profile.beta(settings, progress.step, progress.examples))

    def _clear_gradients(self) -> None:
        for phase in self._phases:
            phase.gradients.begin()

    def _idle(self, is_listed: bool) -> StepResult:
        """The result of a step in skip_steps, or with no phase that is due, or with no target."""
        lr = self._state.schedule.apply(self._phases[0].optimizers)
        return StepResult({}, math.nan, lr, is_listed, LISTED if is_listed else "")
