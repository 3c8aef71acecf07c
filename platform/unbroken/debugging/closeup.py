"""The step that a replay shows: what is measured in it, and how that is told."""

import bdb
import functools
import math
import pdb
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from unbroken.checkpointing.plain_names import plain_state_dict
from unbroken.debugging.anomalies import Anomalies, is_finite
from unbroken.debugging.text import say, table
from unbroken.events import Report
from unbroken.training.losses import as_floats
from unbroken.training.progress import StepResult
from unbroken.training.state import State
from unbroken.wording import listed

_MOST_LAYERS = 10


@dataclass(frozen=True)
class _Piece:
    losses: dict[str, float]
    gradient_norm: float
    findings: list[str]


class Closeup:
    """A probe for the state's next step. `examples` are those of each microbatch."""

    def __init__(
        self,
        state: State,
        examples: list[list[int]],
        report: Report,
        anomaly: bool,
        debug_piece: int | None,
    ) -> None:
        self._state = state
        self._examples = examples
        self._report = report
        self._anomaly = anomaly
        self._debug_piece = debug_piece
        self._scale = state.scaler.get_scale()
        self._bad_before = self._bad_weights()
        self._anomalies: Anomalies | None = None
        self._pieces: list[_Piece] = []
        self._layers: dict[str, tuple[float, float]] = {}  # the norms of gradients and weights

    def loss(self, piece: int, model: Any, batch: Any) -> Any:
        loss = functools.partial(self._state.recipe.loss, model, batch)
        if piece == self._debug_piece:
            loss = functools.partial(self._debug, piece, model, batch)
        if not self._anomaly:
            return loss()
        self._anomalies = Anomalies(self._state.model)
        return self._anomalies.watch(loss, batch, self._examples[piece])

    def after_backward(self, piece: int, losses: Mapping[str, Any], weight: float) -> None:
        values = as_floats(losses)
        norm = _norm(p.grad for p in self._state.model.parameters())
        norm = norm / weight / self._scale if self._scale else math.nan
        found = self._anomalies.findings(math.isfinite(values["loss"])) if self._anomalies else []
        self._pieces.append(_Piece(values, norm, found))

    def before_update(self) -> None:
        layers: dict[str, list[Tensor]] = {}
        for name, weight in self._state.model.named_parameters():
            if weight.grad is not None:
                layers.setdefault(name.rpartition(".")[0] or name, []).append(weight)
        for name, weights in layers.items():
            self._layers[name] = _norm(weight.grad for weight in weights), _norm(weights)

    def describe(self, result: StepResult) -> list[str]:
        """After the step."""
        limit = self._state.recipe.settings.max_grad_norm
        facts = [f"{name} {value:.6g}" for name, value in result.values.items()]
        facts.append(f"gradient norm {result.grad_norm:.4g}")
        if not result.skipped and limit is not None and result.grad_norm > limit:
            facts[-1] += f" (clipped to {limit:g})"
        facts.append(f"lr {result.lr:.4g}")
        if self._state.scaler.is_enabled():
            facts.append(f"loss scale {self._scale:g} (divided out of all norms)")
        lines = [f"  {', '.join(facts)}", "", *self._piece_table(), "", *self._layer_table()]
        return lines + [line for note in self._notes(result) for line in ("", note)]

    def _debug(self, piece: int, model: Any, batch: Any) -> Any:
        say(
            self._report,
            f"Stopping in loss() for microbatch {piece}: examples {_spaced(self._examples[piece])}",
            "`a` shows the model and the batch, `c` finishes the step, and `q` quits.",
        )
        returned = pdb.Pdb(nosigint=True).runcall(self._state.recipe.loss, model, batch)
        if returned is None:  # runcall swallows the quit
            raise bdb.BdbQuit
        return returned

    def _piece_table(self) -> list[str]:
        names = list(dict.fromkeys(name for piece in self._pieces for name in piece.losses))
        rows = [["microbatch", *names, "gradient norm", "examples"]]
        for index, (piece, examples) in enumerate(zip(self._pieces, self._examples, strict=True)):
            losses = [f"{piece.losses[name]:.6g}" if name in piece.losses else "" for name in names]
            rows.append([str(index), *losses, f"{piece.gradient_norm:.4g}", _spaced(examples)])
        return table(rows)

    def _layer_table(self) -> list[str]:
        ranked = sorted(self._layers.items(), key=lambda item: -_nan_first(item[1][0]))
        rows = [(name, f"{norm:.4g}", f"{size:.4g}") for name, (norm, size) in ranked]
        lines = table([("layer", "gradient norm", "weight norm"), *rows[:_MOST_LAYERS]])
        if rest := ranked[_MOST_LAYERS:]:
            bad = sum(not math.isfinite(norm) for _, (norm, _) in rest)
            lines.append(f"  and {len(rest)} more" + (f", {bad} of them not finite" if bad else ""))
        return lines

    def _notes(self, result: StepResult) -> list[str]:
        notes = []
        if self._bad_before:
            notes.append(f"Not finite before this step already: {listed(self._bad_before)}.")
        if spoilt := [name for name in self._bad_weights() if name not in self._bad_before]:
            notes.append(f"Not finite since this step: {listed(spoilt)}.")
        if result.skipped:
            notes += self._why_skipped(loss_is_finite=math.isfinite(result.values["loss"]))
        elif self._anomaly:
            notes.append("No anomaly: the loss and all gradients are finite.")
        return notes

    def _why_skipped(self, loss_is_finite: bool) -> list[str]:
        values = [p.gradient_norm if loss_is_finite else p.losses["loss"] for p in self._pieces]
        bad = [index for index, value in enumerate(values) if not math.isfinite(value)]
        if not bad:
            return ["The update is skipped: every microbatch is finite, but their sum overflows."]
        what = (
            "the loss is finite, but the gradients are not"
            if loss_is_finite
            else "the loss is not finite"
        )
        where = f"microbatch{'es' * (len(bad) > 1)} {listed(bad, 8)}"
        notes = [f"The update is skipped: {what} in {where}."]
        if loss_is_finite and self._state.scaler.is_enabled():
            notes[0] += "\nUnder fp16 that is normal now and then, and halves the loss scale."
        if self._anomaly:
            return [
                *notes,
                "\n  ".join([f"In microbatch {bad[0]}:", *self._pieces[bad[0]].findings]),
            ]
        return [
            *notes,
            f"--anomaly finds where it begins. --pdb --microbatch {bad[0]} stops there.",
        ]

    def _bad_weights(self) -> list[str]:
        weights = plain_state_dict(self._state.model, keep_vars=True).items()
        return [n for n, w in weights if isinstance(w, torch.nn.Parameter) and not is_finite(w)]


def _norm(tensors: Iterable[Tensor | None]) -> float:
    """In double precision, so that a huge gradient does not pass for an infinite one."""
    present = (tensor.detach().to_dense() for tensor in tensors if tensor is not None)
    norms = [float(tensor.abs().double().norm()) for tensor in present]
    return math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)


def _nan_first(norm: float) -> float:
    return math.inf if math.isnan(norm) else norm


def _spaced(examples: list[int]) -> str:
    return " ".join(map(str, examples))
