"""Measuring the one step that a replay shows, and describing it."""

import bdb
import functools
import math
import pdb
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from unbroken.checkpointing.state_dicts import plain_state_dict
from unbroken.debugging.replay.anomalies import AnomalyDetector, is_finite
from unbroken.debugging.text import numbered, say, table
from unbroken.determinism.digests import tensors_in
from unbroken.monitoring.events import EventSink
from unbroken.recipes.losses import as_floats
from unbroken.recipes.phase import Loss
from unbroken.training.observer import Observer
from unbroken.training.progress import StepResult
from unbroken.training.state import State
from unbroken.wording import listed

_MAX_LAYERS = 10


@dataclass(frozen=True)
class _MicrobatchStats:
    losses: dict[str, float]
    gradient_norm: float
    findings: list[str]


@dataclass
class _PhaseStats:
    loss_scale: float
    microbatches: dict[int, _MicrobatchStats] = field(default_factory=dict)  # those with targets
    layers: dict[str, tuple[float, float]] = field(default_factory=dict)  # gradient, weight norms
    result: StepResult | None = None
    whole_batch: AnomalyDetector | None = None  # for a whole-batch loss that takes two passes
    bad_rows: list[int] = field(default_factory=list)  # its microbatches that are not finite


class StepProbe(Observer):
    """Observes the state's next step. `examples` has each microbatch's data set indices."""

    def __init__(
        self,
        state: State,
        examples: list[list[int]],
        report: EventSink,
        anomaly: bool,
        debug_microbatch: int | None,
    ) -> None:
        self._state, self._examples, self._report = state, examples, report
        self._anomaly, self._debug_microbatch = anomaly, debug_microbatch
        self._non_finite_before = self._non_finite_weights()
        self._detector: AnomalyDetector | None = None
        self._phases: dict[str, _PhaseStats] = {}
        self._of_split: dict[Tensor, Tensor] = {}  # the microbatch's gradients so far

    def wrap_whole_batch_loss(self, phase: str, loss: Loss) -> Loss:
        detector = AnomalyDetector(self._state.model)
        self._phases[phase] = _PhaseStats(self._state.scaler.get_scale(), whole_batch=detector)
        if not self._anomaly:
            return loss
        return lambda model, rows: detector.watch(lambda: loss(model, rows), None, ())

    def wrap_loss(self, phase: str, microbatch: int, loss: Loss) -> Loss:
        stats = self._phases.setdefault(phase, _PhaseStats(self._state.scaler.get_scale()))
        if microbatch == self._debug_microbatch:
            loss = functools.partial(self._debug, loss, phase, microbatch)
        if stats.whole_batch:
            loss = functools.partial(_note_bad_rows, loss, stats, microbatch)
        return functools.partial(self._detect, loss, microbatch) if self._anomaly else loss

    def _detect(self, loss: Loss, microbatch: int, model: Any, batch: Any) -> Any:
        self._detector = AnomalyDetector(self._state.model)
        return self._detector.watch(lambda: loss(model, batch), batch, self._examples[microbatch])

    def note_gradient(self, weight: Tensor, gradient: Tensor) -> None:
        self._of_split[weight] = gradient + self._of_split.get(weight, 0)

    def after_backward(
        self, phase: str, microbatch: int, losses: Mapping[str, Any], weight: float
    ) -> None:
        values, stats = as_floats(losses), self._phases[phase]
        norm = _norm(self._of_split.pop(p, p.grad) for p in self._state.model.parameters())
        norm = norm / weight / stats.loss_scale if stats.loss_scale else math.nan
        found = self._detector.findings(math.isfinite(values["loss"])) if self._detector else []
        stats.microbatches[microbatch] = _MicrobatchStats(values, norm, found)

    def before_update(self, phase: str, result: StepResult) -> None:
        stats = self._phases[phase]
        stats.result = result
        layers: dict[str, list[Tensor]] = {}
        for name, weight in self._state.model.named_parameters():
            if weight.grad is not None:
                layers.setdefault(name.rpartition(".")[0] or name, []).append(weight)
        for name, weights in layers.items():
            stats.layers[name] = _norm(weight.grad for weight in weights), _norm(weights)

    def describe(self) -> list[str]:
        """The lines to print. Call it after the step."""
        paragraphs = [text for phase in self._phases for text in self._describe_phase(phase)]
        if self._state.step in (self._state.setup.settings.skip_steps or ()):
            paragraphs.append(["  Nothing is computed: the step is in skip_steps."])
        elif not paragraphs:
            paragraphs.append(
                ["  Nothing is updated: no phase is due, or no example has a target."]
            )
        if before := self._non_finite_before:
            paragraphs.append([f"Not finite before this step already: {listed(before)}."])
        if new := [name for name in self._non_finite_weights() if name not in before]:
            paragraphs.append([f"Not finite since this step: {listed(new)}."])
        skipped = {name: s for name, s in self._phases.items() if s.result and s.result.skipped}
        for phase, stats in skipped.items():
            paragraphs += [[note] for note in self._why_skipped(phase, stats)]
        if self._anomaly and not skipped:
            paragraphs.append(["No anomaly: the loss and all gradients are finite."])
        return [line for lines in paragraphs for line in ("", *lines)][1:]

    def _describe_phase(self, phase: str) -> list[list[str]]:
        stats, limit = self._phases[phase], self._state.setup.settings.max_grad_norm
        result = stats.result
        assert result
        facts = [f"{name} {value:.6g}" for name, value in result.values.items()]
        facts.append(f"gradient norm {result.grad_norm:.4g}")
        if not result.skipped and limit is not None and result.grad_norm > limit:
            facts[-1] += f" (clipped to {limit:g})"
        if not math.isnan(result.lr):
            facts.append(f"lr {result.lr:.4g}")
        if self._state.scaler.is_enabled():
            facts.append(f"loss scale {stats.loss_scale:g} (divided out of all norms)")
        heading = f"  Phase {phase}: " if phase else "  "
        return [[heading + ", ".join(facts)], self._microbatch_table(stats), _layer_table(stats)]

    def _debug(self, loss: Loss, phase: str, microbatch: int, model: Any, batch: Any) -> Any:
        name = f"the loss of {phase}" if phase else "loss()"
        name = "encode_microbatch()" if self._phases[phase].whole_batch else name
        say(
            self._report,
            f"Stopping in {name} for microbatch "
            f"{microbatch}: examples {_spaced(self._examples[microbatch])}",
            "`a` shows the model and the batch, `c` finishes the step, and `q` quits.",
        )
        returned = pdb.Pdb(nosigint=True).runcall(loss, model, batch)
        if returned is None:  # runcall swallows the quit
            raise bdb.BdbQuit
        return returned

    def _microbatch_table(self, phase: _PhaseStats) -> list[str]:
        names = list(
            dict.fromkeys(n for stats in phase.microbatches.values() for n in stats.losses)
        )
        rows = [["microbatch", *names, "gradient norm", "examples"]]
        for number, stats in phase.microbatches.items():
            losses = [f"{stats.losses[n]:.6g}" if n in stats.losses else "" for n in names]
            examples = _spaced(self._examples[number])
            rows.append([str(number), *losses, f"{stats.gradient_norm:.4g}", examples])
        return table(rows)

    def _why_skipped(self, name: str, phase: _PhaseStats) -> list[str]:
        loss_is_finite = phase.result and math.isfinite(phase.result.loss)
        bad = [
            number
            for number, stats in phase.microbatches.items()
            if not math.isfinite(stats.gradient_norm if loss_is_finite else stats.losses["loss"])
        ]
        skipped = f"The update of {name} is skipped" if name else "The update is skipped"
        if phase.result and phase.result.cause:
            return [f"{skipped}: by skip_spike_ratio, its gradient norm is a spike."]
        if not bad:
            return [f"{skipped}: every microbatch is finite, but their sum overflows."]
        what = "is finite, but the gradients are not" if loss_is_finite else "is not finite"
        whole, bad = phase.whole_batch, phase.bad_rows or bad
        if whole and not phase.bad_rows and (whole.blames_backward or not loss_is_finite):
            found = "\n".join(whole.findings(bool(loss_is_finite)))
            reason = f"{skipped}: all rows are finite, and whole_batch_loss() {what}."
            return [reason, found if self._anomaly else "--anomaly finds where it begins."]
        where = numbered("microbatch", bad, 8, plural="microbatches")
        reason = f"{skipped}: the loss {what} in {where}."
        if loss_is_finite and self._state.scaler.is_enabled():
            reason += "\nUnder fp16 that is normal now and then, and halves the loss scale."
        first = bad[0]
        if self._anomaly:
            detail = "\n  ".join([f"In microbatch {first}:", *phase.microbatches[first].findings])
        else:
            detail = f"--anomaly finds where it begins. --pdb --microbatch {first} stops there."
        return [reason, detail]

    def _non_finite_weights(self) -> list[str]:
        weights = plain_state_dict(self._state.model, keep_vars=True).items()
        return [n for n, w in weights if isinstance(w, torch.nn.Parameter) and not is_finite(w)]


def _note_bad_rows(encoder: Loss, phase: _PhaseStats, number: int, model: Any, batch: Any) -> Any:
    if not all(map(is_finite, tensors_in(rows := encoder(model, batch)))):
        phase.bad_rows.append(number)
    return rows


def _layer_table(phase: _PhaseStats) -> list[str]:
    ranked = sorted(phase.layers.items(), key=lambda item: -_nan_as_infinity(item[1][0]))
    rows = [(name, f"{norm:.4g}", f"{size:.4g}") for name, (norm, size) in ranked]
    lines = table([("layer", "gradient norm", "weight norm"), *rows[:_MAX_LAYERS]])
    if rest := ranked[_MAX_LAYERS:]:
        bad = sum(not math.isfinite(norm) for _, (norm, _) in rest)
        lines.append(f"  and {len(rest)} more" + (f", {bad} of them not finite" if bad else ""))
    return lines


def _norm(tensors: Iterable[Tensor | None]) -> float:
    """Computed in float64, so that a huge but finite gradient does not overflow."""
    present = (tensor.detach().to_dense() for tensor in tensors if tensor is not None)
    norms = [float(tensor.abs().double().norm()) for tensor in present]
    return math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)


def _nan_as_infinity(norm: float) -> float:
    return math.inf if math.isnan(norm) else norm


def _spaced(examples: list[int]) -> str:
    return " ".join(map(str, examples))
