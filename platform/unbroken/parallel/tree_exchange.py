"""The collectives that finish a TreeSum whose subtrees lie on different workers.

Like a ring all-reduce, they are a reduce-scatter and then an all-gather. Unlike one, they add in
our order: a flat tensor is seen as a row for each rank, and each worker finishes the tree for its
row.

Between nodes, rows go through relays. The workers of a node each take a block of the rows. For its
block, a relay joins the siblings that the node holds before they leave, and later hands the totals
to the rest of the node. So a row crosses once in each direction, not once for each worker.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from unbroken.determinism.microbatches import share
from unbroken.determinism.tree import join_siblings
from unbroken.parallel.shared_memory import SharedMemory

Owned = Sequence[Sequence[range]]  # each rank's subtrees

# torch 2.13 renames this, and warns of the old name.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class TreeExchange:
    """Every worker must make the same calls in the same order, from one thread at a time."""

    def __init__(
        self,
        rank: int,
        nodes: Sequence[str],
        process_group: Any,
        has_gpus: bool,
        shared: SharedMemory | None = None,
    ) -> None:
        """`nodes` names the node of each rank. `shared` is for CPU workers that are all on one."""
        self._shared, self.shares_memory = shared, shared is not None
        self._rank, self._size = rank, len(nodes)
        self._process_group, self._has_gpus = process_group, has_gpus
        members: dict[str, list[int]] = {}
        for other, node in enumerate(nodes):
            members.setdefault(node, []).append(other)
        self._nodes = tuple(map(tuple, members.values()))
        self._has_relays = 1 < len(members) < len(nodes)
        blocks = {
            relay: share(len(nodes), place, len(node))
            for node in self._nodes
            for place, relay in enumerate(node)
        }
        self._block = blocks[rank]  # the rows that this worker relays
        self._local_blocks = {other: blocks[other] for other in members[nodes[rank]]}
        # The worker that relays this worker's row, for each node.
        self._relays = [next(r for r in node if rank in blocks[r]) for node in self._nodes]
        self._inboxes: dict[object, Tensor] = {}

    def all_reduce(self, owned: Owned, mine: Sequence[Tensor], out: Tensor) -> None:
        """Give each worker the root in `out`, which may be one of `mine`. Nothing else changes.

        `mine` holds this worker's sums of its subtrees. All are flat tensors whose length the
        group's size divides.
        """
        if [len(subtrees) for subtrees in owned] == [1, 1]:  # a + b equals b + a to the bit
            self._add_the_others(out.copy_(mine[0]))
            return
        count = max(subtrees[-1].stop for subtrees in owned if subtrees)
        (total,) = self.reduce_scatter(owned, mine, out, count).values()
        rows = out.view(self._size, -1)
        rows[self._rank].copy_(total)
        self.all_gather(rows)

    def _add_the_others(self, own: Tensor) -> None:
        if self._shared:
            swapped = {1 - self._rank: own}
            self._shared.all_to_all(swapped, swapped, own, Tensor.add_)
        else:
            dist.all_reduce(own, group=self._process_group)

    def reduce_scatter(
        self, owned: Owned, mine: Sequence[Tensor], like: Tensor, count: int | None = None
    ) -> dict[range, Tensor]:
        """This worker's row of each subtree, with siblings joined. The next call reuses the rows.

        `count` is as for `TreeSum`.
        """
        width = len(like) // self._size
        senders, destinations = dict(enumerate(owned)), range(self._size)
        if self._has_relays and (joined := _join_in_nodes(self._nodes, _frozen(owned), count)):
            lengths = {other: len(block) * width for other, block in self._local_blocks.items()}
            local = {other: owned[other] for other in lengths}
            turns, length = max(map(len, owned)), len(self._block) * width
            mine = [*self._deal("node", turns, mine, lengths, local, like[:length], count).values()]
            senders, destinations = dict(zip(self._relays, joined, strict=True)), self._block
        turns, lengths = max(map(len, senders.values())), dict.fromkeys(destinations, width)
        return self._deal("row", turns, mine, lengths, senders, like[:width], count)

    def _deal(
        self,
        stage: str,
        turns: int,
        mine: Sequence[Tensor],
        lengths: Mapping[int, int],
        senders: Mapping[int, Sequence[range]],
        like: Tensor,
        count: int | None,
    ) -> dict[range, Tensor]:
        """Cut each of `mine` into `lengths` for those ranks, and join the pieces that arrive."""
        received: dict[range, Tensor] = {}
        for turn in range(turns):
            arriving = {rank: own[turn] for rank, own in sorted(senders.items()) if turn < len(own)}
            inbox = self._inbox((stage, turn), like, len(arriving))
            outbox, sent = (mine[turn], lengths) if turn < len(mine) else (like[:0], {})
            if self._shared:
                pieces = dict(zip(sent, outbox.view(-1, len(like)), strict=True))
                self._shared.all_to_all(dict(zip(arriving, inbox, strict=True)), pieces, like)
            else:
                self._all_to_all(inbox, dict.fromkeys(arriving, len(like)), outbox, sent)
            received.update(zip(arriving.values(), inbox, strict=True))
        return join_siblings(received, Tensor.add_, count)

    def all_gather(self, rows: Tensor) -> None:
        """Fill in the other workers' rows. It uses no inbox, so any CUDA stream may call it."""
        if self._shared:
            arriving = dict(enumerate(rows.view(self._size, -1)))
            own = arriving.pop(self._rank)
            self._shared.all_to_all(arriving, dict.fromkeys(arriving, own), own)
        elif self._has_relays:
            self._all_gather_through_relays(rows)
        elif self._has_gpus:  # in place: given a list, NCCL would allocate a second gradient
            all_gather_single(rows.view(-1), rows[self._rank], self._process_group)
        else:  # on gloo, these broadcasts take less than half as long as one all-gather
            pending = [
                dist.broadcast(row, group=self._process_group, group_src=rank, async_op=True)
                for rank, row in enumerate(rows)
            ]
            for work in pending:
                work.wait()

    def _all_gather_through_relays(self, rows: Tensor) -> None:
        row = rows[self._rank].view(-1)
        block = row.new_empty(len(self._block) * len(row))
        self._send_copies(row, self._relays, block, dict.fromkeys(self._block, len(row)))
        lengths = {other: len(own) * len(row) for other, own in self._local_blocks.items()}
        self._send_copies(block, [*lengths], rows, lengths)

    def _send_copies(
        self, tensor: Tensor, ranks: Sequence[int], inbox: Tensor, arriving: Mapping[int, int]
    ) -> None:
        copies = tensor.repeat(len(ranks))
        self._all_to_all(inbox, arriving, copies, dict.fromkeys(ranks, len(tensor)))

    def _all_to_all(
        self, inbox: Tensor, arriving: Mapping[int, int], outbox: Tensor, sent: Mapping[int, int]
    ) -> None:
        """`arriving` and `sent` are lengths by rank. Each box holds its pieces in rank order."""
        dist.all_to_all_single(
            inbox.view(-1),
            outbox.view(-1),
            [arriving.get(rank, 0) for rank in range(self._size)],
            [sent.get(rank, 0) for rank in range(self._size)],
            self._process_group,
        )

    def _inbox(self, name: object, like: Tensor, rows: int) -> Tensor:
        key, length = (name, like.dtype), rows * len(like)
        if key not in self._inboxes or len(self._inboxes[key]) < length:
            self._inboxes[key] = like.new_empty(length)
        return self._inboxes[key][:length].view(rows, len(like))


def _frozen(owned: Owned) -> tuple[tuple[range, ...], ...]:
    return tuple(map(tuple, owned))


@functools.lru_cache(maxsize=64)
def _join_in_nodes(nodes: Sequence[Sequence[int]], owned: Owned, count: int | None) -> Owned | None:
    """Each node's subtrees once it has joined its siblings, or None if no node holds any."""
    held = [{subtree: 0 for rank in node for subtree in owned[rank]} for node in nodes]
    joined = [[*join_siblings(subtrees, max, count)] for subtrees in held]
    return joined if sum(map(len, joined)) < sum(map(len, held)) else None
