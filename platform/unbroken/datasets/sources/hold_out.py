"""Which examples validate when the data has no split for that. Stored runs depend on all of it."""

from typing import NamedTuple

import numpy as np

from unbroken.datasets.order import Indices, permute
from unbroken.datasets.rules import Rules

_ONE_IN, _MOST = 10, 2000
_LEAST_BLOCKS = 64
_FIRST_KEY, _SECOND_KEY = -1, -2  # as epochs, which no run has, so no data order repeats them


class ShardLayout(NamedTuple):
    stored_bytes: int
    counts: Indices  # the examples in each block


def held_out_rows(count: int, shards: ShardLayout | None, rules: Rules) -> Indices:
    """A random tenth of `count` examples, in order: at most 2,000, and none of a single one.

    The choice depends on neither the run's seed nor on whether the data is streamed. But a streamed
    validation fetches every block that holds one of its examples, so large shards give few blocks.
    """
    wanted = min(max(count // _ONE_IN, 1), _MOST, count - 1)
    if shards and rules.are_large(shards.stored_bytes):
        return _from_few_blocks(wanted, shards.counts)
    return np.sort(permute(np.arange(wanted), count, seed=0, epoch=_FIRST_KEY))


def _from_few_blocks(wanted: int, counts: Indices) -> Indices:
    """From 64 random blocks, or from more if over half of their examples would be taken."""
    blocks = permute(np.arange(len(counts)), len(counts), seed=0, epoch=_FIRST_KEY)
    enough = int(counts[blocks].cumsum().searchsorted(2 * wanted)) + 1
    blocks = blocks[: max(enough, _LEAST_BLOCKS)]
    ends = counts[blocks].cumsum()
    places = permute(np.arange(wanted), int(ends[-1]), seed=0, epoch=_SECOND_KEY)
    slots = ends.searchsorted(places, "right")
    return np.sort(counts.cumsum()[blocks[slots]] - ends[slots] + places)
