"""Looking into a step as it happens. Audits, `replay` and `check` each have an Observer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from unbroken.recipes.phase import Loss
from unbroken.training.progress import StepResult


class Observer:
    """Each phase calls these methods in the order below. None may change the step's result."""

    repeats = False  # whether it calls `repeat`. If so, no gradient is sent until it has.

    def before_passes(self, shares: Sequence[Sequence[int]], is_first_step: bool) -> None:
        """`shares` are the microbatches that each worker will compute."""

    def wrap_whole_batch_loss(self, phase: str, loss: Loss) -> Loss:
        """Only where there are two passes. The calls below then see each microbatch's second one,
        with `encode_microbatch` as the loss to wrap, and the losses of the whole batch.
        """
        return loss

    def before_forward(self, phase: str, microbatch: int, batch: Any) -> None:
        """The generators are seeded after this call."""

    def wrap_loss(self, phase: str, microbatch: int, loss: Loss) -> Loss:
        """What to call in place of the phase's loss. Any other function runs without a graph."""
        return loss

    def note_gradient(self, weight: Tensor, gradient: Tensor) -> None:
        """A gradient of a split weight, which `after_backward` will not find on it."""

    def after_backward(
        self, phase: str, microbatch: int, losses: Mapping[str, Any], weight: float
    ) -> None:
        """The parameters hold the microbatch's gradients, times `weight` and the loss scale."""

    def after_passes(self, phase: str, communicated: bool, repeat: Callable[[int], None]) -> None:
        """`repeat` fetches and computes any worker's microbatch again, without a graph.

        `communicated` says whether the recipe has called a collective in these passes.
        """

    def before_update(self, phase: str, result: StepResult) -> None:
        """The parameters hold the phase's gradients, unscaled and not yet clipped."""
