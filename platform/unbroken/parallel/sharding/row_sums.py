"""The gradients of `sharding=model`: each worker adds up its rows of every microbatch's.

Microbatches are dealt in rounds, so they arrive nearly in order, and few partial sums wait.
"""

import collections
import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from unbroken import torch_private
from unbroken.errors import InputError
from unbroken.parallel.background import on_stream
from unbroken.parallel.gathered_sum import GatheredSum
from unbroken.parallel.group import WorkerGroup
from unbroken.parallel.sharding.block_weights import padded_numel
from unbroken.parallel.sharding.layout import Watch
from unbroken.parallel.sharding.requests import Request, Requests
from unbroken.parallel.unordered_tree import UnorderedTreeSum

if TYPE_CHECKING:  # FSDP2 takes a second to import
    from unbroken.parallel.sharding.fsdp import Fsdp


class RowSums:
    """Has GradientSum's interface. Passes run in `one_pass`, and all of them within `serving`."""

    def __init__(
        self, weights: Sequence[nn.Parameter], fsdp: "Fsdp", group: WorkerGroup, model: nn.Module
    ) -> None:
        self._weights, self._fsdp, self._group, self._model = weights, fsdp, group, model
        self._indices: dict[Tensor, int] = {weight: i for i, weight in enumerate(weights)}
        buckets: dict[tuple[int, torch.dtype], dict[Tensor, int]] = collections.defaultdict(dict)
        for number, unit in enumerate(fsdp.units):
            for weight, shape in zip(unit.block.weights, unit.block.shapes, strict=True):
                if weight in self._indices:
                    buckets[number, weight.dtype][weight] = padded_numel(shape, group.size)
        self._buckets = list(buckets.values())  # the weights that travel together, and their widths
        self._bucket_of = {w: number for number, bucket in enumerate(self._buckets) for w in bucket}
        self._unsplit = [weight for weight in weights if weight not in self._bucket_of]
        self._unsplit_sum = GatheredSum(self._unsplit, group)
        self._requests = Requests(group, self._serve, fsdp.trimmer)
        self.serving = self._requests.serving
        # A worker may serve a request from any of FSDP2's streams, but the sums need just one.
        self._stream = torch.get_device_module(group.device).Stream()
        self._counts = True
        self.stale: set[int] = set()  # a gradient that comes late is sent by itself
        self.begin()

    def begin(self) -> None:
        # By bucket, and by `Request.time`.
        self._trees: dict[tuple[int, int], UnorderedTreeSum] = collections.defaultdict(
            UnorderedTreeSum
        )
        # By microbatch, since a whole-batch loss gives the first one a second backward pass.
        self._counted: dict[int, collections.Counter[int]] = {}
        self.unused = set(range(len(self._weights)))
        self._unsplit_sum.begin()
        for weight in self._weights:
            weight.grad = None

    @contextlib.contextmanager
    def one_pass(self, microbatch: int, watch: Watch | None) -> Iterator[Callable[..., Any]]:
        self._microbatch, self._watch = microbatch, watch
        counted = self._counted if self._counts else {}
        self._sent = counted.setdefault(microbatch, collections.Counter())
        versions = {
            w: torch_private.version_of(w) for unit in self._fsdp.units for w in unit.block.weights
        }
        with self._fsdp.one_pass(self) as forward:
            yield forward
        if changed := {
            weight for weight, was in versions.items() if torch_private.version_of(weight) != was
        }:
            name = next(name for name, w in self._model.named_parameters() if w in changed)
            raise InputError(
                f"The forward pass changes the parameter {name}, and with sharding=model that "
                "change would be lost. Move it to before_step()."
            )

    def overlap(self, shares: Sequence[range]) -> None:
        """Each block's gradients leave during the backward pass anyway."""

    def collect(self, microbatch: int) -> None:
        self.unused -= {self._indices[w] for w in self._unsplit if w.grad is not None}
        self._unsplit_sum.collect(microbatch)

    @contextlib.contextmanager
    def repeating(self) -> Iterator[None]:
        self._counts = False
        try:
            yield
        finally:
            self._counts = True
        for weight in self._unsplit:
            weight.grad = None

    def send(self, shares: Sequence[range]) -> None:
        """The split weights' gradients have been sent by now."""
        self._unsplit_sum.send(shares)

    def finish(self, unused: Collection[int], stale: Collection[int] = ()) -> list[Tensor]:
        totals: dict[int, Tensor] = {}
        with on_stream(self._stream, self._group.device):
            for bucket, time in sorted(self._trees):
                total = self._trees.pop((bucket, time)).total()
                totals[bucket] = totals[bucket].add_(total) if bucket in totals else total
        for bucket, total in totals.items():
            widths = self._buckets[bucket]
            for weight, room in zip(widths, total.split([*widths.values()]), strict=True):
                if self._indices[weight] not in unused:
                    weight.grad = room[: weight.numel()].view(weight.shape)
        self._unsplit_sum.finish(
            {i for i, weight in enumerate(self._unsplit) if self._indices[weight] in unused}
        )
        return [weight.grad for weight in self._weights if weight.grad is not None]

    def all_gather(self, block: int, packed: Tensor) -> None:
        self._requests.make(Request(block, 0, self._microbatch), packed)

    def note_gradient(self, weight: Tensor, gradient: Tensor) -> None:
        if self._watch:
            self._watch(weight, gradient)

    def reduce_scatter(self, weights: Sequence[Tensor], packed: Tensor) -> None:
        known = [weight for weight in weights if weight in self._bucket_of]
        if not known:  # they were unfrozen in mid-run
            return
        bucket = self._bucket_of[known[0]]
        if self._counts:
            self.unused -= {self._indices[weight] for weight in known}
        if len(weights) != len(known) or len(known) != len(self._buckets[bucket]):
            packed = self._with_gaps_filled(bucket, weights, packed)
        self._sent[bucket] += 1
        # A repeat asks too, and so keeps in step with any collectives of the recipe's own.
        request = Request(bucket, self._sent[bucket], self._microbatch, self._counts)
        self._requests.make(request, packed if self._counts else None)

    def _with_gaps_filled(self, bucket: int, weights: Sequence[Tensor], packed: Tensor) -> Tensor:
        """x + -0.0 is x to the bit for every x, so that is what an unused weight sends."""
        widths = [padded_numel(weight.shape, len(packed)) for weight in weights]
        given = dict(zip(weights, packed.split(widths, dim=1), strict=True))
        columns = [
            given[weight] if weight in given else packed.new_full((len(packed), width), -0.0)
            for weight, width in self._buckets[bucket].items()
        ]
        return torch.cat(columns, dim=1)

    def _serve(self, request: Request, senders: dict[int, int], own: Tensor | None) -> None:
        rank, size = self._group.rank, self._group.size
        if not request.time:
            block = self._fsdp.block(request.block)
            self._group.all_gather_rows(block.packed(rank, size) if own is None else own)
        elif senders:
            with on_stream(self._stream, self._group.device):
                rows = self._scatter(self._buckets[request.block], senders, own)
                first_of_round = min(senders.values()) // size * size
                self._trees[request.block, request.time].push(rows, first_of_round)

    def _scatter(
        self, widths: dict[Tensor, int], senders: dict[int, int], own: Tensor | None
    ) -> dict[range, Tensor]:
        leaves = {rank: range(number, number + 1) for rank, number in senders.items()}
        mine = [] if own is None else [own.view(-1)]
        if (size := self._group.size) == 1:
            if mine[0].is_cuda:  # FSDP2 would reuse its memory without waiting for our stream
                mine[0].record_stream(self._stream)
            return {leaves[0]: mine[0]}
        owned = [[leaves[rank]] if rank in leaves else [] for rank in range(size)]
        dtype, length = next(iter(widths)).dtype, size * sum(widths.values())
        like = mine[0] if mine else torch.empty(length, dtype=dtype, device=self._group.device)
        return self._group.scatter_sums(owned, mine, like)
