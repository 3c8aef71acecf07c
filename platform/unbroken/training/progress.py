"""The counters and running statistics of a run. They are saved, so a resume logs the same rows."""

import dataclasses
import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from unbroken.recipes.losses import join_phases, joined

# Why a step that did not fail is skipped, as the log gives it.
LISTED, SPIKE = "skip_steps", "spike"
# A spike is measured against the latest norms, once there are enough. Stored runs depend on both.
_NORMS_KEPT, _NORMS_NEEDED = 50, 10


@dataclass(frozen=True)
class StepResult:
    values: dict[str, float]  # the batch means that the recipe's loss returned
    grad_norm: float
    lr: float
    skipped: bool  # whether any phase left its update out
    cause: str = ""  # LISTED or SPIKE, if it was skipped on purpose

    @property
    def has_failed(self) -> bool:
        """Whether it was skipped for not being finite."""
        return self.skipped and not self.cause

    @property
    def loss(self) -> float:
        """NaN for a step in which no phase ran."""
        return self.values.get("loss", math.nan)

    @staticmethod
    def of_phases(results: Mapping[str, "StepResult"]) -> "StepResult":
        if "" in results:
            return results[""]
        each = results.values()
        values = join_phases(
            {n: joined(r.values, {"grad_norm": r.grad_norm}) for n, r in results.items()}
        )
        norm = max((r.grad_norm for r in each), key=lambda norm: (math.isnan(norm), norm))
        cause = "" if any(r.has_failed for r in each) else max(r.cause for r in each)
        return StepResult(values, norm, next(iter(each)).lr, any(r.skipped for r in each), cause)


@dataclass
class Window:
    """Running statistics of the steps since the last log row of one kind."""

    sums: dict[str, float] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    finite_loss_sum: float = 0.0
    finite_losses: int = 0
    grad_norm_max: float = math.nan  # of the finite ones
    skipped: int = 0  # for any cause, unlike Progress.skipped

    def add(self, result: StepResult) -> None:
        for name, value in result.values.items():
            self.sums[name] = self.sums.get(name, 0.0) + value
            self.counts[name] = self.counts.get(name, 0) + 1
        if math.isfinite(result.loss):
            self.finite_loss_sum += result.loss
            self.finite_losses += 1
        # Not `>`, because the maximum starts as NaN.
        if math.isfinite(result.grad_norm) and not result.grad_norm <= self.grad_norm_max:
            self.grad_norm_max = result.grad_norm
        self.skipped += result.skipped

    def means(self) -> dict[str, float]:
        return {f"train_{name}": total / self.counts[name] for name, total in self.sums.items()}

    def summary(self) -> dict[str, float]:
        finite = self.finite_loss_sum / self.finite_losses if self.finite_losses else math.nan
        return self.means() | {
            "train_loss_finite": finite,
            "grad_norm_max": self.grad_norm_max,
            "skipped": self.skipped,
        }


@dataclass
class Progress:
    step: int = 0  # finished steps, skipped ones included
    examples: int = 0
    skipped: int = 0  # for not being finite
    skipped_in_a_row: int = 0
    last: StepResult | None = None
    since_log: Window = field(default_factory=Window)
    since_validation: Window = field(default_factory=Window)
    this_epoch: Window = field(default_factory=Window)
    # For each named phase whose latest updates were skipped: their number, first and last step.
    failing_phases: dict[str, tuple[int, int, int]] = field(default_factory=dict)
    damaged: int = 0  # the examples that skip_damaged has left out
    left_out: int = 0  # the steps that were skipped on purpose
    recent_norms: dict[str, list[float]] = field(default_factory=dict)  # by phase
    tokens: float | None = None  # the targets so far, if they have been counted from step 1 on

    def is_spike(self, phase: str, norm: float, ratio: float | None) -> bool:
        recent = self.recent_norms.get(phase, [])
        if ratio is None or len(recent) < _NORMS_NEEDED:
            return False
        return norm > ratio * statistics.median(recent) > 0

    def note_norms(self, phases: Mapping[str, StepResult]) -> None:
        """Spikes count too. Otherwise a lasting rise would end all updates."""
        for name, result in phases.items():
            if not result.has_failed:
                norms = [*self.recent_norms.get(name, ()), result.grad_norm]
                self.recent_norms[name] = norms[-_NORMS_KEPT:]

    def add(
        self, result: StepResult, examples: int, targets: float, phases: Mapping[str, StepResult]
    ) -> None:
        self.step += 1
        for name in filter(None, phases):
            count, first, _ = self.failing_phases.pop(name, (0, self.step, 0))
            if phases[name].has_failed:
                self.failing_phases[name] = count + 1, first, self.step
        self.examples += examples
        if self.tokens is not None:
            self.tokens += int(targets) if targets.is_integer() else targets
        self.skipped += result.has_failed
        self.left_out += bool(result.cause)
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if result.has_failed else 0
        self.last = result
        for window in (self.since_log, self.since_validation, self.this_epoch):
            window.add(result)

    def state_dict(self) -> dict[str, Any]:
        state = dataclasses.asdict(self)
        return {key: value for key, value in state.items() if key != "tokens" or value is not None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        windows = ("since_log", "since_validation", "this_epoch")
        vars(self).update(state, **{name: Window(**state[name]) for name in windows})
        self.tokens = state.get("tokens")
        self.last = state["last"] and StepResult(**state["last"])
