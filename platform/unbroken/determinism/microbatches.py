"""How a batch is cut into microbatches, and how those are shared among workers."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def share(count: int, index: int, among: int) -> range:
    """Part `index` of range(count) cut into `among` near-equal ranges. Part 0 is never empty."""
    return range(-(-index * count // among), -(-(index + 1) * count // among))


def microbatch_count(batch_length: int, batch_size: int, microbatches: int) -> int:
    """A short batch gets fewer microbatches, not tiny ones: BatchNorm needs two examples."""
    return -(-batch_length * microbatches // batch_size)


@functools.lru_cache(maxsize=8)
def cut_batch(
    length: int, batch_size: int, microbatches: int, workers: int, in_rounds: bool = False
) -> tuple[list[range], list[range]]:
    """Each microbatch's positions in a batch of `length`, and each worker's microbatches.

    A worker gets consecutive ones, unless they are dealt `in_rounds` like cards.
    """
    count = microbatch_count(length, batch_size, microbatches)
    positions = [share(length, index, count) for index in range(count)]
    if in_rounds:
        return positions, [range(rank, count, workers) for rank in range(workers)]
    return positions, [share(count, rank, workers) for rank in range(workers)]


def in_order(values: Iterable[T], shares: Iterable[Sequence[int]]) -> list[T]:
    """One value for each microbatch, given worker by worker, sorted by microbatch."""
    by_number = dict(zip(itertools.chain(*shares), values, strict=True))
    return [by_number[number] for number in sorted(by_number)]
