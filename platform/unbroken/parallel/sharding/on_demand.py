"""Gathering blocks as they are used: for evaluations, `before_step` and an EMA teacher."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from unbroken import torch_private
from unbroken.parallel.group import WorkerGroup
from unbroken.parallel.sharding.block_weights import (
    BlockWeights,
    calls_through,
    rows_of,
    unobserved,
)
from unbroken.parallel.sharding.fsdp import Fsdp
from unbroken.parallel.sharding.requests import Request, Requests
from unbroken.runtime.heap import Trimmer


class OnDemand:
    """A block is whole while it runs. One whose weights are used in any other way stays whole."""

    def __init__(self, group: WorkerGroup, trimmer: Trimmer, keeps_changes: bool) -> None:
        self._group, self._keeps_changes = group, keeps_changes
        self._requests = Requests(group, self._serve, trimmer)
        self._blocks: list[BlockWeights] = []
        self._fetched: set[int] = set()

    @contextlib.contextmanager
    def holding(self, block: BlockWeights, layer: nn.Module | None) -> Iterator[None]:
        """Hide the block, so that a use of its weights or a call of its layer gathers it."""
        self._blocks.append(block)
        number = len(self._blocks) - 1
        with contextlib.ExitStack() as undo:
            undo.callback(block.rest)
            undo.callback(self._keep_changes, block)
            self._hide(number)
            if layer is not None:
                undo.enter_context(calls_through(layer, functools.partial(self._call, number)))
            yield

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """The blocks that are held can be used in here. Afterwards all are hidden again."""
        with self._requests.serving():
            yield
        for number in sorted(self._fetched):
            self._put_away(number)

    @contextlib.contextmanager
    def opened(self, blocks: Sequence[tuple[BlockWeights, nn.Module | None]]) -> Iterator[None]:
        """Hold and serve them all. A block without a layer is gathered at once."""
        with contextlib.ExitStack() as undo:
            for block, layer in blocks:
                undo.enter_context(self.holding(block, layer))
            undo.enter_context(self._requests.serving())
            for number, (_, layer) in enumerate(blocks):
                if layer is None:
                    self._fetch(number)
            yield

    def _call(self, number: int, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._blocks[number].is_shown:
            return call(*args, **kwargs)
        self._fetch(number)
        nodes = torch_private.next_node_number()
        result = call(*args, **kwargs)
        has_graph = torch.is_grad_enabled() and torch_private.next_node_number() != nodes
        if not has_graph:  # or a backward pass may follow
            self._put_away(number)
        return result

    def _put_away(self, number: int) -> None:
        self._keep_changes(self._blocks[number])
        self._hide(number)
        self._fetched.discard(number)

    def _hide(self, number: int) -> None:
        with unobserved():
            self._blocks[number].hide(functools.partial(self._fetch, number))

    def _fetch(self, number: int) -> None:
        with unobserved():
            self._requests.make(Request(number), own=True)

    def _serve(self, request: Request, senders: dict[int, int], own: Any) -> None:
        block = self._blocks[request.block]
        self._group.all_gather_rows(packed := block.packed(self._group.rank, self._group.size))
        if own:
            block.show(block.unpacked(packed))
            self._fetched.add(request.block)

    def _keep_changes(self, block: BlockWeights) -> None:
        if not (self._keeps_changes and block.is_shown):
            return
        with unobserved():
            for weight, rows in zip(block.weights, block.rows, strict=True):
                own = rows_of(len(weight), self._group.rank, self._group.size)
                rows.copy_(weight[own.start : own.stop])


class InPasses(OnDemand):
    """During a step, when the workers listen only to the requests of the model's own passes."""

    def __init__(self, fsdp: Fsdp) -> None:
        super().__init__(fsdp.group, fsdp.trimmer, keeps_changes=False)
        self._fsdp, fsdp.other_blocks = fsdp, self._blocks

    def _fetch(self, number: int) -> None:
        fsdp, block = self._fsdp, self._blocks[number]
        assert fsdp.collectives
        with unobserved():
            packed = block.packed(self._group.rank, self._group.size)
            fsdp.collectives.all_gather(len(fsdp.units) + number, packed)
            block.show(block.unpacked(packed))
