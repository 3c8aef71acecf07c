"""Gathering blocks as they are used, outside training: for evaluations and `before_step`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from unbroken.parallel.group import WorkerGroup
from unbroken.parallel.sharding.block_weights import (
    BlockWeights,
    calls_through,
    rows_of,
    unobserved,
)
from unbroken.parallel.sharding.requests import Request, Requests
from unbroken.runtime.heap import Trimmer


class OnDemand:
    """A block is whole while it runs. One whose weights are used in any other way stays whole."""

    def __init__(
        self,
        blocks: Sequence[BlockWeights],
        group: WorkerGroup,
        trimmer: Trimmer,
        keeps_changes: bool,
    ) -> None:
        self._blocks, self._group, self._keeps_changes = blocks, group, keeps_changes
        self._requests = Requests(group, self._serve, trimmer)

    @contextlib.contextmanager
    def opened(self, layers: Mapping[int, nn.Module]) -> Iterator[None]:
        """`layers` are the blocks' own, by number. A block without one is gathered at once."""
        with contextlib.ExitStack() as undo:
            for number, block in enumerate(self._blocks):
                undo.callback(block.rest)
                undo.callback(self._keep_changes, block)
                self._hide(number)
            for number, layer in layers.items():
                undo.enter_context(calls_through(layer, functools.partial(self._call, number)))
            undo.enter_context(self._requests.serving())
            for number in sorted(set(range(len(self._blocks))) - layers.keys()):
                self._fetch(number)
            yield

    def _call(self, number: int, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._blocks[number].is_shown:
            return call(*args, **kwargs)
        self._fetch(number)
        result = call(*args, **kwargs)
        if not torch.is_grad_enabled():  # or a backward pass may follow
            self._keep_changes(self._blocks[number])
            self._hide(number)
        return result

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

    def _keep_changes(self, block: BlockWeights) -> None:
        if not (self._keeps_changes and block.is_shown):
            return
        with unobserved():
            for weight, rows in zip(block.weights, block.rows, strict=True):
                own = rows_of(len(weight), self._group.rank, self._group.size)
                rows.copy_(weight[own.start : own.stop])
