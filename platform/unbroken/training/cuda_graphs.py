"""`cuda_graph=true`: replaying a microbatch's passes from a captured graph.

A replay launches the kernels that eager code would, and first copies the generator's seed and
offset to the device. So it has eager code's bits, and any microbatch may be computed either way.
"""

import contextlib
import copy
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from unbroken import torch_private
from unbroken.determinism.digests import is_plain, leaves, tensors_in
from unbroken.errors import InputError, explain
from unbroken.monitoring.events import EventSink, Warned
from unbroken.parallel.background import on_stream
from unbroken.recipes.phase import Loss
from unbroken.recipes.setup import Setup
from unbroken.training.frozen_inputs import FrozenInputs, attributes_read
from unbroken.training.phases import TrainingPhase

ForwardBackward = Callable[[Any, float | Tensor], dict[str, Any]]  # takes a batch and its weight

_MOST_KINDS = 128  # of batch, over all phases
_IN_PLACE = "Keep it in a tensor on the GPU, and change that in place"


@dataclass
class _Graph:
    captured: torch.cuda.CUDAGraph
    inputs: list[Tensor]  # where it reads the batch's tensors
    losses: dict[str, Any]  # where it writes them
    weights: list[Tensor]  # those that get a gradient
    frozen: FrozenInputs
    step: int  # in which it was captured


@dataclass
class _Kind:
    """One phase with one shape of batch. It runs eagerly twice, and is then captured."""

    reads: set[str] = field(default_factory=set)  # the recipe's attributes that the loss uses
    eager_passes: int = 0
    graph: _Graph | None = None


class CudaGraphs:
    def __init__(self, setup: Setup, report: EventSink) -> None:
        if setup.settings.sharding == "model":
            raise _refusal(
                "sharding=model, whose workers talk in every pass", "Shard the optimizer"
            )
        self._setup, self._report, self._settings = setup, report, setup.settings
        # CUDA cannot capture the default stream.
        self._stream = torch.get_device_module(setup.device).Stream()
        self._weight = torch.ones((), dtype=torch.float64, device=setup.device)
        self._gradients: dict[Tensor, Tensor] = {}  # where every graph writes each weight's
        self._kinds: dict[Hashable, _Kind] = {}
        self._wasted = 0  # captures in a row that were stale in the next step
        self._has_warned = False
        self.has_replayed = False

    def run(
        self, phase: TrainingPhase, passes: ForwardBackward, batch: Any, weight: float
    ) -> dict[str, Any]:
        """As `passes(batch, weight)`. The next call overwrites the gradients that this leaves."""
        if self._settings is not self._setup.settings:  # a change in mid-run
            self._settings, self._kinds = self._setup.settings, {}
        key = phase.name, _shapes_of(batch, self._setup.device)
        if key in self._kinds and (graph := self._kinds[key].graph):
            self._drop_if_stale(graph)
            del graph  # so that a stale one's memory is free for the eager pass
        if key not in self._kinds and len(self._kinds) == _MOST_KINDS:
            self._warn_of_many_shapes()
            return passes(batch, weight)
        kind = self._kinds.get(key) or self._kinds.setdefault(key, _Kind())
        if kind.eager_passes < 2:
            return self._warm_up(kind, passes, batch, weight)
        kind.graph = kind.graph or self._capture(phase.loss, passes, batch, kind.reads)
        return self._replay(kind.graph, batch, weight)

    def _warm_up(
        self, kind: _Kind, passes: ForwardBackward, batch: Any, weight: float
    ) -> dict[str, Any]:
        """The first pass lets libraries load, compile and choose kernels, which no graph can hold.

        The second must not make the host wait. A capture would not always show that: transformers
        sees it, and skips the branches that depend on a value.
        """
        with (
            on_stream(self._stream, self._setup.device),
            attributes_read(self._setup.recipe) as names,
            _without_waits() if kind.eager_passes else contextlib.nullcontext(),
        ):
            losses = passes(batch, weight)
        _require_no_step(names)
        kind.reads |= names
        kind.eager_passes += 1
        return losses

    def _capture(self, loss: Loss, passes: ForwardBackward, batch: Any, reads: set[str]) -> _Graph:
        """No kernel runs meanwhile, and the GPU's generator stays where it is."""
        recipe, model = self._setup.recipe, self._setup.model
        trainable = [weight for weight in model.parameters() if weight.requires_grad]
        for weight in trainable:
            weight.grad = None  # or the graph would add to it
            if weight not in self._gradients:
                self._gradients[weight] = torch.empty_like(weight)
        inputs = tensors_in(batch := copy.deepcopy(batch))
        before, captured = FrozenInputs(recipe, reads, model, loss), torch.cuda.CUDAGraph()
        # The graphs share their memory. That is safe, as results are copied out after each replay.
        pool = next((k.graph.captured.pool() for k in self._kinds.values() if k.graph), None)
        with (
            _failure_explained(),
            on_stream(self._stream, self._setup.device),
            attributes_read(recipe) as names,
            # DataLoader's thread pins memory meanwhile, which the default mode would forbid.
            torch.cuda.graph(captured, pool, self._stream, capture_error_mode="thread_local"),
        ):
            losses = passes(batch, self._weight)
            gradients = {w: w.grad.detach().to_dense() for w in trainable if w.grad is not None}
            if gradients:
                torch_private.foreach_copy_(
                    [self._gradients[w] for w in gradients], [*gradients.values()]
                )
        _require_no_step(names)
        if name := before.generator_used():
            raise _refusal(f"a loss that draws from {name}", "Draw with torch on self.device")
        if name := before.change():
            other = "Take spectral_norm and weight_norm from torch.nn.utils.parametrizations"
            cure = other if name.endswith(".weight") else _IN_PLACE
            raise _refusal(f"a forward pass that changes {name}", cure)
        frozen = FrozenInputs(recipe, reads | names, model, loss)
        return _Graph(captured, inputs, losses, [*gradients], frozen, recipe.step)

    @torch.no_grad()
    def _replay(self, graph: _Graph, batch: Any, weight: float) -> dict[str, Any]:
        for target, source in zip(graph.inputs, tensors_in(batch), strict=True):
            target.copy_(source)
        self._weight.fill_(weight)
        graph.captured.replay()
        self.has_replayed = True
        for each in graph.weights:
            each.grad = self._gradients[each]
        return {name: v.clone() if isinstance(v, Tensor) else v for name, v in graph.losses.items()}

    def _drop_if_stale(self, graph: _Graph) -> None:
        """A value that changes now and then costs new captures. If it always does, refuse."""
        if not (name := graph.frozen.change()):
            return
        self._kinds = {}  # all, since destroying one frees cuBLAS's workspace, which they share
        self._wasted = self._wasted + 1 if self._setup.recipe.step <= graph.step + 1 else 0
        if self._wasted > 1:
            raise _refusal(f"a loss that uses {name}, which keeps changing", _IN_PLACE)

    def _warn_of_many_shapes(self) -> None:
        if not self._has_warned:
            others = "the others run without a CUDA graph. For more speed, pad them to a few"
            self._report(Warned(f"The batches have over {_MOST_KINDS} shapes, and {others}."))
        self._has_warned = True


def _shapes_of(batch: Any, device: torch.device) -> Hashable:
    """All of the batch but its tensors' values."""
    kind: list[Hashable] = []
    for path, leaf in leaves(batch):
        if isinstance(leaf, Tensor) and is_plain(leaf) and leaf.device == device:
            kind.append((path, leaf.shape, leaf.stride(), leaf.dtype))
        elif leaf is None or isinstance(leaf, int | float):
            kind.append((path, repr(leaf)))
        else:
            place = "batch" + "".join(f"[{key!r}]" for key in path)
            raise _refusal(
                f"a batch that holds a {type(leaf).__name__}, as {place} is",
                "Make it a dense tensor in collate(), which then goes to the GPU, or leave it out",
            )
    return tuple(kind)


def _require_no_step(names: set[str]) -> None:
    if "step" in names:
        raise _refusal(
            "a loss that reads self.step",
            "Write what depends on it into a tensor on the GPU, in place, in before_step()",
        )


@contextlib.contextmanager
def _without_waits() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "called a synchronizing CUDA operation" not in str(error):
            raise
        cure = (
            "Leave out what does, such as .item(), an index by a mask, a tensor that is made on "
            "the CPU, or an attention_mask for transformers"
        )
        raise _refusal("a loss that makes the host wait for the GPU", cure, error) from None
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextlib.contextmanager
def _failure_explained() -> Iterator[None]:
    """The same passes have run eagerly, so an error now is the capture's."""
    handled = sys.exception()
    try:
        yield
    except RuntimeError as error:
        first: BaseException = error  # the end of a failed capture raises a second error
        while first.__context__ not in (None, handled):
            first = first.__context__ or first
        is_full = isinstance(first, torch.OutOfMemoryError)
        cure = "Leave more memory free" if is_full else "Avoid that call"
        raise _refusal("this loss, whose capture has failed", cure, first) from None


def _refusal(what: str, cure: str, cause: BaseException | None = None) -> InputError:
    text = f"cuda_graph=true cannot replay {what}. {cure}, or set cuda_graph=false."
    return InputError(f"{explain(cause)}\n{text}" if cause else text)
