"""`cuda_graph=true`: replaying a microbatch's passes from a captured graph.

A replay launches the kernels that eager code would, and first copies the generator's seed and
offset to the device. So it has eager code's bits, and any microbatch may be computed either way.
"""

import collections
import contextlib
import copy
import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from unbroken import torch_private
from unbroken.determinism.digests import is_plain, leaves, tensors_in
from unbroken.errors import InputError, explain
from unbroken.monitoring.events import EventSink, Warned
from unbroken.parallel.background import on_stream
from unbroken.recipes.setup import Setup
from unbroken.training.frozen_inputs import FrozenInputs, attributes_read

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
    first_step: int
    last_step: int  # in which it was replayed


class CudaGraphs:
    """A graph for each phase and kind of batch. The first batch of a kind runs eagerly."""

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
        self._graphs: dict[Hashable, _Graph] = {}
        self._reads: dict[Hashable, set[str]] = {}  # the recipe's attributes, for each kind so far
        self._wasted: collections.Counter[Hashable] = collections.Counter()  # captures in a row
        self._has_warned = False

    def run(self, phase: str, passes: ForwardBackward, batch: Any, weight: float) -> dict[str, Any]:
        """As `passes(batch, weight)`. The next call overwrites the gradients that this leaves."""
        if self._settings is not self._setup.settings:  # a change in mid-run
            self._settings, self._graphs, self._reads = self._setup.settings, {}, {}
        kind = phase, _kind_of(batch)
        if (graph := self._graphs.get(kind)) and (name := graph.frozen.change()):
            self._drop(kind, name)
        if kind not in self._reads:
            return self._warm_up(kind, passes, batch, weight)
        if kind not in self._graphs:
            self._graphs[kind] = self._capture(passes, batch, self._reads[kind])
        return self._replay(self._graphs[kind], batch, weight)

    def _warm_up(
        self, kind: Hashable, passes: ForwardBackward, batch: Any, weight: float
    ) -> dict[str, Any]:
        """Libraries load, compile and choose kernels on first use, which no graph can capture."""
        if len(self._reads) >= _MOST_KINDS:
            if not self._has_warned:
                self._has_warned = True
                self._report(
                    Warned(
                        f"The batches have over {_MOST_KINDS} shapes, and the others run without "
                        "a CUDA graph. For more speed, pad them to a few shapes."
                    )
                )
            return passes(batch, weight)
        with (
            on_stream(self._stream, self._setup.device),
            attributes_read(self._setup.recipe) as names,
        ):
            losses = passes(batch, weight)
        _require_no_step(names)
        self._reads[kind] = names
        return losses

    def _capture(self, passes: ForwardBackward, batch: Any, reads: set[str]) -> _Graph:
        """No kernel runs meanwhile, and the GPU's generator stays where it is."""
        recipe, model = self._setup.recipe, self._setup.model
        trainable = [weight for weight in model.parameters() if weight.requires_grad]
        for weight in trainable:
            weight.grad = None  # or the graph would add to it
            if weight not in self._gradients:
                self._gradients[weight] = torch.empty_like(weight)
        inputs = tensors_in(batch := copy.deepcopy(batch))
        before, captured = FrozenInputs(recipe, reads, model), torch.cuda.CUDAGraph()
        # The graphs share their memory. That is safe, as results are copied out after each replay.
        pool = next((graph.captured.pool() for graph in self._graphs.values()), None)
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
            raise _refusal(f"a forward pass that changes {name}", _IN_PLACE)
        frozen = FrozenInputs(recipe, reads | names, model)
        return _Graph(captured, inputs, losses, [*gradients], frozen, recipe.step, recipe.step)

    @torch.no_grad()
    def _replay(self, graph: _Graph, batch: Any, weight: float) -> dict[str, Any]:
        for target, source in zip(graph.inputs, tensors_in(batch), strict=True):
            target.copy_(source)
        self._weight.fill_(weight)
        graph.captured.replay()
        graph.last_step = self._setup.recipe.step
        for each in graph.weights:
            each.grad = self._gradients[each]
        return {name: v.clone() if isinstance(v, Tensor) else v for name, v in graph.losses.items()}

    def _drop(self, kind: Hashable, changed: str) -> None:
        """A value that changes now and then costs a new capture. If it always does, refuse."""
        graph = self._graphs.pop(kind)
        del self._reads[kind]
        self._wasted[kind] = self._wasted[kind] + 1 if graph.last_step == graph.first_step else 0
        if self._wasted[kind] > 1:
            raise _refusal(f"a loss that uses {changed}, which changes in each step", _IN_PLACE)


def _kind_of(batch: Any) -> Hashable:
    """All of the batch but its tensors' values."""
    kind: list[Hashable] = []
    for path, leaf in leaves(batch):
        if isinstance(leaf, Tensor) and is_plain(leaf):
            kind.append((path, leaf.shape, leaf.stride(), leaf.dtype))
        elif leaf is None or isinstance(leaf, int | float):
            kind.append((path, repr(leaf)))
        else:
            place = "batch" + "".join(f"[{key!r}]" for key in path)
            raise _refusal(
                f"a batch that holds a {type(leaf).__name__}, as {place} is",
                "Turn it into a dense tensor in collate(), or leave it out",
            )
    return tuple(kind)


def _require_no_step(names: set[str]) -> None:
    if "step" in names:
        raise _refusal(
            "a loss that reads self.step",
            "Write what depends on it into a tensor on the GPU, in place, in before_step()",
        )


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
        if isinstance(first, torch.OutOfMemoryError):
            raise first from None
        refusal = _refusal(
            "this loss",
            "Leave out what makes the host wait or copy, such as .item(), an index by a mask, or "
            "a tensor that is made on the CPU",
        )
        raise InputError(f"{explain(first)}\n{refusal}") from None


def _refusal(what: str, cure: str) -> InputError:
    return InputError(f"cuda_graph=true cannot replay {what}. {cure}, or set cuda_graph=false.")
