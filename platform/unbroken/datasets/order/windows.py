"""Shuffling examples that are fetched in blocks: first the blocks, then within a window of them.

Each epoch lines the blocks up in a new order, and gives each lane one stretch of that line. A lane
cuts its stretch into windows of whole blocks, and permutes the examples of each window. Only a
block in which two stretches meet is needed by two lanes. The tables have one entry for each block.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from unbroken.datasets.order import DataOrder, Indices, permute
from unbroken.datasets.order.arrangement import Arrangement, Block, digest, groups_of
from unbroken.datasets.order.lanes import LaneOrder, Shuffling, StoredOrder, Stream


class InBlocks(Arrangement):
    def __init__(
        self,
        counts: Indices,
        block_at: Callable[[int], Block],
        fingerprint: str,
        stored: Indices | None = None,
    ) -> None:
        """`counts` are the examples in each block.

        If the examples are not numbered block by block, as in a shuffled subset, `stored` lists
        their indices in that order.
        """
        super().__init__(int(counts.sum()), fingerprint)
        self._counts, self._ends = counts, counts.cumsum()
        self._block_at, self._stored = block_at, stored
        self._places = None if stored is None else stored.argsort()

    @property
    def has_blocks(self) -> bool:
        return True

    def order(self, plain: DataOrder, window: int | None) -> DataOrder:
        return (LaneOrder if plain.shuffle else StoredOrder).like(plain, self.stream, window)

    def stream(self, shuffling: Shuffling) -> Stream:
        if shuffling.seed is None:
            return super().stream(shuffling)
        take = _Windows(self._counts, shuffling).take
        if (stored := self._stored) is None:
            return take
        return lambda lane, start, stop: stored[take(lane, start, stop)]

    def subset(self, rows: Indices) -> Arrangement:
        numbers = self._numbers(rows)
        kept, counts = np.unique(numbers, return_counts=True)  # only the blocks that it touches
        block_at = functools.partial(_block_among, self._block_at, kept)
        stored = numbers.argsort(kind="stable") if (np.diff(numbers) < 0).any() else None
        return InBlocks(counts, block_at, digest(self.fingerprint, rows), stored)

    def blocks(self, indices: Indices) -> list[Block]:
        return list(map(self._block_at, dict.fromkeys(self._numbers(indices).tolist())))

    def in_stored_order(self, indices: Indices) -> Indices:
        return indices[self._numbers(indices).argsort(kind="stable")]

    def _numbers(self, indices: Indices) -> Indices:
        places = indices if self._places is None else self._places[indices]
        return self._ends.searchsorted(places, "right")


def _block_among(block_at: Callable[[int], Block], kept: Indices, number: int) -> Block:
    return block_at(int(kept[number]))


class _Windows:
    def __init__(self, counts: Indices, shuffling: Shuffling) -> None:
        self._counts, self._starts = counts[counts > 0], (counts.cumsum() - counts)[counts > 0]
        self._size = int(counts.sum())
        self._lanes, self._seed = shuffling.lanes, shuffling.seed
        self._window = math.ceil(shuffling.window)
        self._line = functools.lru_cache(2)(self._line_up)

    def take(self, lane: int, start: int, stop: int) -> Indices:
        found = []
        while start < stop:
            epoch = int(self._lanes.positions(lane, start, start + 1)[0]) // self._size
            before = self._lanes.counts_below(epoch * self._size)
            lengths = self._lanes.counts_below((epoch + 1) * self._size) - before
            first = int(lengths[:lane].sum())
            stretch = range(first, first + lengths[lane])
            wanted = stretch[start - before[lane] : stop - before[lane]]
            found.append(self._shuffled(epoch, stretch, np.arange(wanted.start, wanted.stop)))
            start += len(wanted)
        return np.concatenate(found)

    def _line_up(self, epoch: int) -> tuple[Indices, Indices]:
        """The blocks in the epoch's order, and where each ends in that line of examples."""
        count = len(self._counts)
        blocks = permute(np.arange(count), count, f"{self._seed}/blocks", epoch)
        return blocks, self._counts[blocks].cumsum()

    def _shuffled(self, epoch: int, stretch: range, places: Indices) -> Indices:
        """The examples at these `places` of the epoch's line, all in one lane's `stretch`."""
        blocks, ends = self._line(epoch)
        first, last = ends.searchsorted([stretch.start, stretch.stop - 1], "right").tolist()
        count = last - first + 1
        windows = math.ceil(count / self._window)
        inner_edges = ends[first + np.arange(1, windows) * count // windows - 1]
        edges = np.concatenate([[stretch.start], inner_edges, [stretch.stop]])
        for window, own in groups_of(edges.searchsorted(places, "right") - 1):
            low, high = edges[window : window + 2].tolist()
            seed = f"{self._seed}/window/{low}"
            places[own] = low + permute(places[own] - low, high - low, seed, epoch)

        slots = ends.searchsorted(places, "right")
        counts = self._counts[blocks[slots]]
        rows = places - (ends[slots] - counts)
        for slot in {first, last}:  # lanes that share a block each get a random part of it
            own, seed = np.flatnonzero(slots == slot), f"{self._seed}/block/{slot}"
            rows[own] = permute(rows[own], int(self._counts[blocks[slot]]), seed, epoch)
        return self._starts[blocks[slots]] + rows
