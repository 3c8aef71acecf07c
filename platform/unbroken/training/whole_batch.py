"""A loss over the whole batch, with the activations of one microbatch (GradCache, Gao et al. 2021).

Each microbatch is encoded, and only its rows are kept. Every worker gets all rows, and takes the
loss's gradient by them. Then each microbatch is encoded again under the same seed, and goes
backward from the gradients of its rows.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from unbroken import torch_private
from unbroken.determinism.numerics import autocast
from unbroken.determinism.randomness import generator_states, restore_generators
from unbroken.errors import InputError
from unbroken.monitoring.activity import Activity
from unbroken.parallel.buffers import Buffers
from unbroken.parallel.group import WorkerGroup
from unbroken.parallel.rows import gather_rows
from unbroken.parallel.sharding.layout import Watch
from unbroken.recipes.phase import Loss
from unbroken.recipes.setup import Setup
from unbroken.recipes.whole_batch import Encoded, concatenated
from unbroken.training.cuda_graphs import CudaGraphs
from unbroken.training.feed import Microbatch
from unbroken.training.phases import TrainingPhase

_ROUNDING = 2.0**-5  # between two passes, which deterministic=false allows even in bf16


@dataclass
class WholeBatch:
    """One phase of one step. All workers call `prepare`, then `backward` for their share."""

    setup: Setup
    group: WorkerGroup
    phase: TrainingPhase
    buffers: Buffers
    model: Any
    loss: Loss  # of the rows
    seed: Callable[[int | str], None]  # readies a pass of that microbatch
    forward_backward: Callable[..., dict[str, Any]]
    checks_repeat: bool  # which makes the host wait for the GPU
    may_keep: bool  # one microbatch's autograd graph, which then needs no second pass
    _kept: tuple[list[Tensor], dict[str, Any]] | None = None  # its rows, and the generators' states

    @property
    def encoder(self) -> Any:
        return self.setup.recipe.encode_microbatch

    def prepare(
        self, own: Iterable[Microbatch], extra: Iterable[Microbatch], graphs: CudaGraphs | None
    ) -> None:
        """The `extra` ones only answer the collectives in busier workers' passes."""
        ordered = [each for each in own if each.targets]
        if self.may_keep:  # the first to go backward, which must then be the last to be encoded
            ordered.reverse()
        mine = {
            each.number: self._encode(each, graphs, self.may_keep and each is ordered[-1])
            for each in ordered
        }
        for each in extra:
            self._encode(each, None)
        # A worker that has no microbatch learns the form from the others.
        forms = [form for _, form in mine.values()]
        forms = [form for theirs in self.group.gather(sorted({*forms})) for form in theirs]
        self._is_tuple = forms[0][0]
        self._rows = gather_rows(self.group, {number: rows for number, (rows, _) in mine.items()})
        self._is_trained = [*map(any, zip(*(flags for _, flags in forms), strict=False))]
        self.first = min(self._rows)
        self._differentiate(counts=self.first in mine)
        self.buffers.after_whole_batch()

    def prepare_again(self, microbatch: Microbatch) -> None:
        """So that an audit of this microbatch covers its first pass, and the loss."""
        self._rows[microbatch.number], _ = self._encode(microbatch, None)
        self._differentiate(counts=False)
        self.buffers.restore()

    def backward(
        self, encoder: Loss, batch: Any, number: int, watch: Watch | None, graphs: CudaGraphs | None
    ) -> dict[str, Any]:
        """Leave the seeded microbatch's gradients on the parameters. Returns the batch's losses."""
        gradients = self._row_gradients[number]
        if self._kept:
            (rows, generators), self._kept = self._kept, None
            restore_generators(generators)  # a backward pass may draw too
            _backward(_weighted_sum(rows, gradients))
        else:
            passes = functools.partial(self._second_pass, encoder, number)
            self._run(passes, {"batch": batch, "gradients": gradients}, number, watch, graphs)
        for weight, own in self._weight_gradients.items() if number == self.first else ():
            weight.grad = own.clone() if weight.grad is None else own + weight.grad
        return self._losses

    def _run(
        self,
        passes: Callable[..., Any],
        inputs: Any,
        number: int,
        watch: Watch | None,
        graphs: CudaGraphs | None,
    ) -> Any:
        if graphs:
            return graphs.run(self.phase, lambda given, _: passes(given, operator.call), inputs, 1)
        with self.phase.one_pass(number, watch) as call:
            return passes(inputs, call)

    def _encode(
        self, microbatch: Microbatch, graphs: CudaGraphs | None, keeps: bool = False
    ) -> tuple[list[Tensor], tuple[bool, tuple[bool, ...]]]:
        """The rows, whether they came as a tuple, and which of them need a gradient."""
        inputs = {"batch": microbatch.fetch()}
        self.group.clock.enter(Activity.COMPUTE)
        self.seed(microbatch.number)
        passes = functools.partial(self._first_pass, int(microbatch.targets), keeps)
        found = self._run(passes, inputs, microbatch.number, None, graphs)
        self.buffers.restore()
        return [found[f"rows {index}"] for index in range(len(found["form"][1]))], found["form"]

    def _first_pass(self, examples: int, keeps: bool, inputs: Any, call: Callable[..., Any]) -> Any:
        """Autograd stays on, also where its graph is dropped at once.

        Under no_grad, torch and its compiler may choose other kernels, which draw other dropout.
        """

        def compute() -> dict[str, Any]:
            returned = self.encoder(self.model, inputs["batch"])
            tensors, is_tuple = Encoded.checked(returned, self.group.device, examples)
            if keeps:
                self._kept = tensors, generator_states()
            # A view, such as a class token, would keep all of a layer's output alive.
            rows = (t.detach().clone(memory_format=torch.contiguous_format) for t in tensors)
            found = {f"rows {index}": each for index, each in enumerate(rows)}
            form = is_tuple, tuple(each.requires_grad for each in tensors)
            return found | {"form": form, "loss": tensors[0].new_empty(0)}

        with autocast(self.setup.settings, self.group.device):
            return call(compute)

    def _differentiate(self, counts: bool) -> None:
        """The weights' gradients are kept for the first microbatch, so that they count once."""
        phase, parts = self.phase, [Encoded(rows, self._is_tuple) for rows in self._rows.values()]
        leaves = concatenated(parts).tensors
        for leaf, is_trained in zip(leaves, self._is_trained, strict=True):
            leaf.requires_grad_(is_trained)
        copies = Encoded([leaf.clone() for leaf in leaves], self._is_tuple)  # to change in place
        self.group.clock.enter(Activity.COMPUTE)
        self.seed("whole batch")
        with contextlib.nullcontext() if counts else phase.gradients.repeating():
            with phase.one_pass(self.first, None) as call:
                self._losses = self.forward_backward(self.loss, copies.as_returned(), 1, call)
            found = {w: w.grad.to_dense() for w in phase.weights if w.grad is not None}
        self._weight_gradients = found
        for weight in found:
            weight.grad = None
        lengths = [len(rows[0]) for rows in self._rows.values()]
        split = [
            [None] * len(lengths) if leaf.grad is None else leaf.grad.split(lengths)
            for leaf in leaves
        ]
        self._row_gradients = dict(zip(self._rows, zip(*split, strict=True), strict=True))

    def _second_pass(
        self, encoder: Loss, number: int, inputs: Any, call: Callable[..., Any]
    ) -> Any:
        def compute() -> dict[str, Tensor]:
            rows = Encoded.checked(encoder(self.model, inputs["batch"]), self.group.device).tensors
            if self.checks_repeat:
                _require_repeated(self._rows[number], rows)
            return {"loss": _weighted_sum(rows, inputs["gradients"])}

        with autocast(self.setup.settings, self.group.device):
            total = call(compute)["loss"]
        _backward(total)
        return {}


def _weighted_sum(rows: list[Tensor], gradients: Iterable[Tensor | None]) -> Tensor:
    """Its gradients by the rows are the given ones, which have the loss scale in them already."""
    total = torch.zeros((), device=rows[0].device)
    for each, gradient in zip(rows, gradients, strict=True):
        if gradient is not None:
            total = total + (each * gradient.conj()).real.sum()
    return total


def _backward(total: Tensor) -> None:
    if total.requires_grad:  # unless only the weights of the loss train
        torch_private.backward(total)


@torch.no_grad()
def _require_repeated(first: list[Tensor], second: list[Tensor]) -> None:
    for old, new in zip(first, second, strict=True):
        if old.shape != new.shape or (
            old.is_floating_point()
            and (old.float() - new.float()).norm() > _ROUNDING * old.float().norm()
        ):
            raise InputError(
                "encode_microbatch() gave other rows in its second pass, so the gradient would be "
                "wrong. If it has a random generator of its own, call unbroken.reseed() on that "
                "before each use. If it keeps state between calls, move that to before_step()."
            )
