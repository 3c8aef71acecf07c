"""The examples of step k follow from (seed, k) alone, so a resume seeks instead of replaying.

This module shuffles a whole data set. `arrangement` lets a data set choose another order: `windows`
for shards and `mixture` for weighted sets, both made of `lanes`. `buckets` regroups any order by
key, and `resizing` carries any order across a change of the batch size.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unbroken.determinism.microbatches import cut_batch
from unbroken.determinism.randomness import key_bytes

Indices = NDArray[np.int64]

_ROUNDS = 8
_CHUNK = 8192  # positions permuted at a time, to spread NumPy's overhead per call


def _mix(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser (Steele, Lea and Flood 2014)."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def permute(positions: Indices, size: int, seed: int | str, epoch: int) -> Indices:
    """Where the keyed permutation of range(size) sends `positions`, without a table of that size.

    A Feistel network permutes the smallest square that covers the range. Whatever lands outside
    the range goes through again until it is inside (Black and Rogaway 2002).
    """
    keys = np.frombuffer(key_bytes((seed, "order", epoch), 8 * _ROUNDS), "<u8")
    side = np.uint64(max(math.isqrt(size - 1) + 1, 4))
    values = positions.astype(np.uint64)
    outside = np.arange(len(values))
    while len(outside):
        left, right = np.divmod(values[outside], side)
        for key in keys:
            left, right = right, (left + _mix(right + key) % side) % side
        values[outside] = left * side + right
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)


@functools.lru_cache(maxsize=4)
def _permuted_chunk(start: int, stop: int, size: int, seed: int, epoch: int) -> Indices:
    return permute(np.arange(start, stop), size, seed, epoch)


@dataclass(frozen=True)
class DataOrder:
    """Which examples make up the batch of each step. Steps and epochs count from 0 here.

    This one shuffles the whole data set. Shards, mixtures and buckets have subclasses.
    """

    size: int
    batch_size: int
    seed: int
    shuffle: bool = True
    drop_last: bool = False
    microbatches: int = 1

    def shared_fields(self) -> tuple[int, int, int, bool, bool, int]:
        """The first arguments of any other order that is to have batches of the same sizes."""
        return (
            self.size,
            self.batch_size,
            self.seed,
            self.shuffle,
            self.drop_last,
            self.microbatches,
        )

    @functools.cached_property
    def epoch_size(self) -> int:
        return self.size - self.size % self.batch_size if self.drop_last else self.size

    @functools.cached_property
    def steps_per_epoch(self) -> int:
        return -(-self.epoch_size // self.batch_size)

    def examples_before(self, step: int) -> int:
        epoch, batch = divmod(step, self.steps_per_epoch)
        return epoch * self.epoch_size + batch * self.batch_size

    def position(self, step: int) -> tuple[int, int]:
        """The step's epoch, and the number of its batch in that."""
        return divmod(step, self.steps_per_epoch)

    def ends_epoch(self, step: int) -> bool:
        return (step + 1) % self.steps_per_epoch == 0

    def as_of(self, step: int) -> "DataOrder":
        """This order without the changes of batch size that come after `step`."""
        return self

    def batch_length(self, step: int) -> int:
        return min(self.batch_size, self.epoch_size - step % self.steps_per_epoch * self.batch_size)

    def batch(self, step: int) -> Indices:
        epoch, batch = divmod(step, self.steps_per_epoch)
        start = batch * self.batch_size
        stop = start + self.batch_length(step)
        if not self.shuffle:
            return np.arange(start, stop)
        chunk_size = max(_CHUNK // self.batch_size, 1) * self.batch_size
        first = start - start % chunk_size
        last = min(first + chunk_size, self.size)
        chunk = _permuted_chunk(first, last, self.size, self.seed, epoch)
        return chunk[start - first : stop - first]

    def cut(
        self, step: int, workers: int = 1, in_rounds: bool = False
    ) -> tuple[list[range], list[range]]:
        """Each microbatch's positions in that step's batch, and each worker's microbatches."""
        length = self.batch_length(step)
        return cut_batch(length, self.batch_size, self.microbatches, workers, in_rounds)

    def microbatch(self, step: int, number: int) -> Indices:
        own = self.cut(step)[0][number]
        return self.batch(step)[own.start : own.stop]

    def is_ragged(self, step: int) -> bool:
        """Whether the step has extra microbatches, of odd sizes. Only buckets make such steps."""
        return False

    def first_examples(self, steps: int) -> Indices:
        """The examples of the first `steps` batches, in an order that is cheap to read."""
        return np.concatenate([self.batch(step) for step in range(steps)])

    def sample(self, count: int, seed: int) -> Indices:
        """Examples from all over the data, whatever the run's own seed and `shuffle`."""
        return permute(np.arange(count), self.size, seed, epoch=-1)  # an epoch that no run has
