"""Stock FSDP2 beside a recipe's model, which it leaves with its own classes and parameters.

FSDP2 wraps a small module for each block, which holds the block's weights. It gathers, prefetches,
frees and reduce-scatters them as usual, and the block's own parameters follow along.

FSDP2 learns how far a backward pass has come from nodes that it puts around a module's inputs and
outputs. Here those are empty tokens, so the model's graph is that of an unsharded run. Autograd
runs the newest node first, so it comes to a block's tokens just before and after its own nodes.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from unbroken import torch_private
from unbroken.parallel.group import WorkerGroup
from unbroken.parallel.sharding import escapes
from unbroken.parallel.sharding.block_weights import (
    BlockWeights,
    calls_through,
    padded_numel,
    unobserved,
)
from unbroken.runtime.heap import Trimmer, unaligned_empty
from unbroken.torch_private import tree_map_only

# The holes that a CPU's heap may have. With less, more of each pass goes to page faults.
_SLACK_BLOCKS, _LEAST_SLACK_BYTES = 12, 2**26


class Collectives(Protocol):
    """What takes the place of FSDP2's own during a pass."""

    def all_gather(self, block: int, packed: Tensor) -> None:
        """Fill in the other workers' rows, which are bytes."""

    def note_gradient(self, weight: Tensor, gradient: Tensor) -> None:
        """It is whole, and will be in a reduce-scatter later."""

    def reduce_scatter(self, weights: Sequence[Tensor], packed: Tensor) -> None:
        """Take these weights' gradients, which have one dtype, with a row for each worker."""


class Fsdp:
    """`add` each block and then the rest of the model. Then run each microbatch in `one_pass`."""

    def __init__(self, group: WorkerGroup) -> None:
        self.group = group
        self.units: list[Unit] = []
        self.other_blocks: list[BlockWeights] = []  # a teacher's, numbered after the units
        self.trimmer = Trimmer()
        self.collectives: Collectives | None = None  # during a pass
        self.is_in_forward = False
        self.tokens: list[Tensor] = []  # of the blocks that the backward pass will need

    def add(self, weights: Sequence[Tensor], layer: nn.Module | None, mesh: DeviceMesh) -> None:
        """Cut the whole `weights` to this worker's rows. The root comes last, with no `layer`."""
        if self.group.device.type == "cpu":
            slack = _SLACK_BLOCKS * sum(weight.nbytes for weight in weights)
            self.trimmer.slack = max(self.trimmer.slack, slack, _LEAST_SLACK_BYTES)
        self.units.append(Unit(self, weights, layer, mesh))
        if layer is None:
            with torch.no_grad():
                self.units[-1].holder(lambda: None)  # FSDP2 sets itself up in its root's first call
                for unit in self.units:
                    unit.learn_whole_weights()

    def block(self, number: int) -> BlockWeights:
        count = len(self.units)
        return self.units[number].block if number < count else self.other_blocks[number - count]

    @contextlib.contextmanager
    def one_pass(self, collectives: Collectives) -> Iterator[Callable[..., Any]]:
        """Wrap a forward and a backward pass. Gives a function through which to run the first."""
        self.collectives = collectives
        with contextlib.ExitStack() as undo:
            undo.callback(setattr, self, "collectives", None)
            for unit in self.units:
                undo.enter_context(unit.in_use())
            yield self._forward
            for unit in reversed(self.units):
                unit.send_leftovers(collectives)

    def _forward(self, compute: Callable[[], Mapping[str, Any]]) -> Mapping[str, Any]:
        losses: dict[str, Any] = {}

        def run() -> Tensor:
            # A value may be a view of a weight, whose memory is freed before the value is read.
            losses.update(tree_map_only(Tensor, Tensor.clone, dict(compute())))
            return _tied(losses["loss"], self.tokens)

        self.is_in_forward = True
        try:
            losses["loss"] = self.units[-1].holder(run)
        finally:
            self.is_in_forward, self.tokens = False, []
        return losses


class Unit:
    """One block, or the rest of the model, with the module that FSDP2 wraps for it."""

    def __init__(
        self, fsdp: Fsdp, weights: Sequence[Tensor], layer: nn.Module | None, mesh: DeviceMesh
    ) -> None:
        self._fsdp, self._number, self.layer = fsdp, len(fsdp.units), layer
        self.holder: Any = _Holder(weights, [] if layer else [unit.holder for unit in fsdp.units])
        fully_shard(self.holder, mesh=mesh, reshard_after_forward=layer is not None)
        self._use_our_collectives()
        shapes = [tuple(weight.shape) for weight in weights]
        self._hooks: list[Any] = []
        pairs: Any = zip(weights, self.holder.parameters(recurse=False), strict=True)
        for index, (weight, sharded) in enumerate(pairs):
            weight.data = sharded.detach().to_local().data
            if sharded.requires_grad:
                hand_over = functools.partial(self._hand_over, index)
                self._hooks.append(weight.register_post_accumulate_grad_hook(hand_over))
                sharded.register_post_accumulate_grad_hook(_drop_gradient)
        self.block = BlockWeights(weights, shapes)
        self._whole: list[Tensor] = []  # FSDP2's, whose memory comes and goes
        self._handed_over: set[int] = set()
        self._is_pinned = False
        self._views: list[Tensor] = []  # of whole weights, which the recipe can still reach
        self._token = torch.empty(0, device=fsdp.group.device, requires_grad=True)

    def _use_our_collectives(self) -> None:
        if self._fsdp.group.size == 1:  # FSDP2 then skips both collectives, but not this hook
            self.holder.set_all_reduce_hook(self._reduce_scatter)
            return
        self.holder.set_custom_all_gather(_Collective(lambda out, _: self._all_gather(out)))
        self.holder.set_custom_reduce_scatter(_Collective(lambda _, own: self._reduce_scatter(own)))
        self.holder.set_gradient_divide_factor(1.0)
        self.holder.set_force_sum_reduction_for_comms(True)

    def learn_whole_weights(self) -> None:
        self.holder.unshard()
        self._whole = list(self.holder.parameters(recurse=False))
        self.holder.reshard()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        wrapping = calls_through(self.layer, self._call) if self.layer else contextlib.nullcontext()
        for hook in self._hooks:  # it takes the gradient away, so any of the recipe's go first
            torch_private.run_last(hook)
        self.block.hide(self._pin)
        self.holder.on_swap = self._follow
        try:
            with wrapping:
                yield
        finally:
            self.holder.on_swap = None
            self.block.rest()
            while self._views:  # reading one after its memory has gone would crash the process
                view = self._views.pop()
                view.data = view.data.clone()
            if self._is_pinned:
                self._set_pinned(False)
            self.holder.reshard()

    def _follow(self, is_whole: bool) -> None:
        if is_whole:
            self.block.show([whole.data for whole in self._whole])
        else:
            self.block.hide(self._pin)

    def _call(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self.block.is_shown and torch_private.are_functorch_transforms_active():
            self._pin()  # no token can pass through torch.func
        if self.block.is_shown:  # it is pinned, or is being computed again for its backward pass
            result = call(*args, **kwargs)
            self._note_views([*escapes.returned(result)])
            return result
        result = None
        has_graph = False

        def run(token: Tensor) -> Tensor:
            nonlocal result, has_graph
            nodes = torch_private.next_node_number()
            with torch_private.with_torch_function():
                result = call(*args, **kwargs)
            has_graph = torch.is_grad_enabled() and torch_private.next_node_number() != nodes
            self._watch([*escapes.returned(result)])
            return token.clone()

        with torch_private.without_torch_function():
            token = self.holder(run, self._token)
        if has_graph and torch_private.is_in_backward():
            # A reentrant checkpoint is computing it again, and will start from these outputs.
            return tree_map_only(Tensor, lambda output: _tied(output, [token]), result)
        if has_graph:
            self._fsdp.tokens.append(token)
        return result

    def _watch(self, outputs: list[Tensor]) -> None:
        if self._note_views(outputs):
            self._pin()
        for output in outputs:
            if output.grad_fn:
                output.register_hook(self._pin_if_in_forward)

    def _note_views(self, outputs: list[Tensor]) -> bool:
        """Whether the call has let a view of a weight out."""
        memories = {whole.untyped_storage().data_ptr() for whole in self._whole}
        views = [
            tensor
            for tensor in (*outputs, *escapes.kept(self.layer or self.holder))
            if not isinstance(tensor, nn.Parameter)  # which follows its block by itself
            and torch_private.has_storage(tensor)
            and tensor.untyped_storage().data_ptr() in memories
        ]
        self._views += views
        return bool(views)

    def _pin_if_in_forward(self, _: Tensor) -> None:
        """The loss itself takes a gradient through the block, as a gradient penalty does."""
        if self._fsdp.is_in_forward:
            self._pin()

    def _pin(self) -> None:
        """Keep the block whole until the pass ends, since no token says when it is needed."""
        self._set_pinned(True)
        with unobserved():
            self.holder.unshard()

    def _set_pinned(self, is_pinned: bool) -> None:
        self._is_pinned = is_pinned
        self.holder.set_reshard_after_forward(bool(self.layer) and not is_pinned, recurse=False)
        self.holder.set_reshard_after_backward(not is_pinned, recurse=False)

    def _all_gather(self, flat: Tensor) -> None:
        if collectives := self._fsdp.collectives:  # outside a pass, no value is looked at
            packed = flat.view(torch.uint8).view(self._fsdp.group.size, -1)
            collectives.all_gather(self._number, packed)

    def _hand_over(self, index: int, weight: Tensor) -> None:
        """Move a gradient to where FSDP2 looks for it."""
        if not self._fsdp.collectives or weight.grad is None:
            return
        gradient, weight.grad, whole = weight.grad.to_dense(), None, self._whole[index]
        self._fsdp.collectives.note_gradient(weight, gradient)
        whole.grad = gradient if whole.grad is None else whole.grad + gradient
        self._handed_over.add(index)

    def _reduce_scatter(self, flat: Tensor) -> None:
        assert self._fsdp.collectives
        weights = [self.block.weights[index] for index in sorted(self._handed_over)]
        self._handed_over.clear()
        self._fsdp.collectives.reduce_scatter(weights, flat.view(self._fsdp.group.size, -1))

    def send_leftovers(self, collectives: Collectives) -> None:
        """The gradients that came after FSDP2 had left the block, or have another dtype."""
        by_dtype: dict[torch.dtype, dict[Tensor, Tensor]] = collections.defaultdict(dict)
        for weight, whole in zip(self.block.weights, self._whole, strict=True):
            if whole.grad is not None:
                by_dtype[whole.dtype][weight], whole.grad = whole.grad, None
            elif not whole.requires_grad and weight.grad is not None:
                by_dtype[whole.dtype][weight], weight.grad = weight.grad.to_dense(), None
                collectives.note_gradient(weight, by_dtype[whole.dtype][weight])
        self._handed_over.clear()
        size = self._fsdp.group.size
        for gradients in by_dtype.values():
            values = [gradient.detach() for gradient in gradients.values()]
            packed = values[0].new_empty(size, sum(padded_numel(v.shape, size) for v in values))
            collectives.reduce_scatter(
                [*gradients], torch_private.chunk_cat(values, 0, size, out=packed)
            )


class _Holder(nn.Module):
    """FSDP2 assigns it whole or sharded parameters, and it tells its Unit."""

    on_swap: Callable[[bool], None] | None = None

    def __init__(self, weights: Sequence[Tensor], inner: Sequence[nn.Module]) -> None:
        super().__init__()
        self.inner = nn.ModuleList(inner)
        self._last = f"weight{len(weights) - 1}"
        sizes: collections.Counter[torch.dtype] = collections.Counter()
        for weight in weights:
            sizes[weight.dtype] += weight.numel() * weight.requires_grad
        for index, weight in enumerate(weights):
            # FSDP2 reduces only one dtype in a module.
            is_reduced = weight.requires_grad and weight.dtype == sizes.most_common(1)[0][0]
            held = nn.Parameter(weight.data.contiguous(), is_reduced)
            vars(self)[torch_private.PARAMETERS][f"weight{index}"] = held

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in (parameters := vars(self).get(torch_private.PARAMETERS, {})):
            super().__setattr__(name, value)
            return
        parameters[name] = value
        if name == self._last and self.on_swap:
            self.on_swap(type(value) is nn.Parameter)

    def forward(self, run: Callable[..., Any], *tokens: Tensor) -> Any:
        return run(*tokens)


class _Collective:
    """Has the interface of FSDP2's custom all-gather and reduce-scatter."""

    def __init__(self, run: Callable[[Tensor, Tensor], None]) -> None:
        self._run = run

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return unaligned_empty(size, dtype, device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self._run(output_tensor, input_tensor)


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor, *tokens: Tensor) -> Tensor:
        context.nothings = [token.detach() for token in tokens]
        return value.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient, *context.nothings


def _tied(value: Tensor, tokens: Sequence[Tensor]) -> Tensor:
    """The same value, from which a backward pass also comes to the tokens."""
    return _Tie.apply(value, *tokens) if value.requires_grad else value


def _drop_gradient(sharded: Tensor) -> None:
    """FSDP2 would add up the microbatches here, in an order that depends on the worker count."""
    sharded.grad = None


@contextlib.contextmanager
def mesh_of(group: WorkerGroup) -> Iterator[DeviceMesh]:
    """FSDP2 needs a process group while it is set up, even on one worker."""
    with contextlib.ExitStack() as undo:
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            undo.callback(dist.destroy_process_group)
        world: Any = dist.group.WORLD
        yield DeviceMesh.from_group(world, group.device.type)
