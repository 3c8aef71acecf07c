"""An order made of lanes. A lane is an endless sequence of examples, and microbatch m of every
step takes the next examples of lane m.

The lanes depend on `microbatches`, and not on the workers. A worker computes the same microbatches
in every step, so it needs only the data that their lanes pass through.
"""

import bisect
import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from unbroken.datasets.order import DataOrder, Indices
from unbroken.determinism.microbatches import share

# A function of (lane, start, stop) that gives the lane's examples from `start` to `stop`.
Stream = Callable[[int, int, int], Indices]

_WINDOW, _WINDOW_OF_A_LANE = 128, 4  # blocks, by default. Stored runs depend on both.
_CHUNK = 8192  # positions of a lane worked out at a time, to spread NumPy's overhead per call


class Lanes:
    """Deals the positions 0, 1, 2, ... like cards. In each round, lane m gets `widths[m]`.

    A round goes on in turns, each of which gives one position to every lane that wants more.
    """

    def __init__(self, widths: Sequence[int]) -> None:
        self._widths, self._round = np.array(widths, np.int64), sum(widths)

    def positions(self, lane: int, start: int, stop: int) -> Indices:
        """The positions that the lane gets as its `start`-th to its `stop`-th."""
        rounds, turns = np.divmod(np.arange(start, stop), self._widths[lane])
        positions = rounds * self._round
        for width in np.unique(self._widths):  # there are only a few
            alike = self._widths == width
            positions += alike.sum() * turns.clip(max=width) + alike[:lane].sum() * (turns < width)
        return positions

    def counts_below(self, position: int) -> Indices:
        """How many of the positions below this one each lane gets."""
        rounds, rest = divmod(position, self._round)

        def dealt(turns: int) -> int:
            return int(self._widths.clip(max=turns).sum())

        turns = bisect.bisect_right(range(self._widths.max()), rest, key=dealt) - 1
        wants_more = self._widths > turns
        got_more = wants_more & (wants_more.cumsum() <= rest - dealt(turns))
        return rounds * self._widths + self._widths.clip(max=turns) + got_more


@dataclass(frozen=True)
class Shuffling:
    """All that a stream depends on, besides its data."""

    lanes: Lanes
    seed: str | None  # None keeps the stored order
    window: float  # the blocks that one lane shuffles together


@dataclass(frozen=True, kw_only=True)
class LaneOrder(DataOrder):
    """Each epoch gives every example to one lane, once."""

    stream_for: Callable[[Shuffling], Stream]
    window: int  # the blocks that all lanes shuffle together

    @classmethod
    def like(
        cls, plain: DataOrder, stream_for: Callable[[Shuffling], Stream], window: int | None
    ) -> Self:
        window = window or max(_WINDOW, _WINDOW_OF_A_LANE * plain.microbatches)
        return cls(*plain.shared_fields(), stream_for=stream_for, window=window)

    def batch(self, step: int) -> Indices:
        numbers = range(len(self.cut(step)[0]))
        return np.concatenate([self.microbatch(step, number) for number in numbers])

    def microbatch(self, step: int, number: int) -> Indices:
        epoch, batch = divmod(step, self.steps_per_epoch)
        width = len(share(self.batch_size, number, self.microbatches))
        start = epoch * self._per_epoch[number] + batch * width
        stop = start + len(self.cut(step)[0][number])
        length = max(min(_CHUNK, self._per_epoch[number]), width)
        first, last = start // length, (stop - 1) // length
        parts = (
            self._cached_stream(number, at, at + length)[max(start - at, 0) : stop - at]
            for at in range(first * length, last * length + 1, length)
        )
        return np.concatenate(list(parts))

    def first_examples(self, steps: int) -> Indices:
        """Lane by lane, so that a worker with a contiguous part of them reads few blocks."""
        lanes: list[list[Indices]] = [[] for _ in range(self.microbatches)]
        for step in range(steps):
            for number in range(len(self.cut(step)[0])):
                lanes[number].append(self.microbatch(step, number))
        return np.concatenate([examples for lane in lanes for examples in lane])

    @functools.cached_property
    def _per_epoch(self) -> list[int]:
        """How many examples each lane gives in an epoch."""
        steps = self.steps_per_epoch
        counts = [(steps - 1) * width for width in self._widths]
        for number, positions in enumerate(self.cut(steps - 1)[0]):
            counts[number] += len(positions)
        return counts

    @property
    def _widths(self) -> list[int]:
        return [len(share(self.batch_size, m, self.microbatches)) for m in range(self.microbatches)]

    def _lanes(self) -> Lanes:
        """A round is an epoch. What `drop_last` leaves out goes to a lane that nobody reads."""
        return Lanes([*self._per_epoch, self.size - self.epoch_size])

    @functools.cached_property
    def _cached_stream(self) -> Stream:
        """Keeps three chunks a lane, since prefetching looks ahead of training."""
        seed = str(self.seed) if self.shuffle else None
        shuffling = Shuffling(self._lanes(), seed, self.window / self.microbatches)
        return functools.lru_cache(3 * self.microbatches)(self.stream_for(shuffling))


class StoredOrder(LaneOrder):
    """For shards with shuffle=false."""

    batch = DataOrder.batch
    microbatch = DataOrder.microbatch
    first_examples = DataOrder.first_examples


class EndlessOrder(LaneOrder):
    """For a mixture, whose lanes run on from epoch to epoch. So it has no short batch."""

    @functools.cached_property
    def epoch_size(self) -> int:
        batches, rest = divmod(self.size, self.batch_size)
        return (batches + (rest > 0 and not self.drop_last)) * self.batch_size

    def _lanes(self) -> Lanes:
        """A round is a step, so that the lanes go through a small set together."""
        return Lanes(self._widths)

    def sample(self, count: int, seed: int) -> Indices:
        """By the sets' weights. The window holds every block, since shards may be sorted."""
        return self.like(DataOrder(self.size, count, seed), self.stream_for, sys.maxsize).batch(0)
