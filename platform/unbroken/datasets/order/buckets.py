"""`unbroken.Buckets`: keeping each microbatch to examples of one shape or length.

Buckets rearrange another order, one span of steps at a time. Within a span, each microbatch number
keeps the examples that it had, and so the blocks that it reads. It gives a microbatch whenever a
bucket has filled. What is left in the buckets comes at the span's end, in steps that are cut into
extra microbatches. So every step has the batch size that it had, and no example is lost.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from unbroken.datasets.order import DataOrder, Indices
from unbroken.datasets.order.arrangement import (
    Arranged,
    Arrangement,
    Block,
    arrangement_of,
    check_wrapper,
    digest,
    groups_of,
    items_of,
)
from unbroken.datasets.order.lanes import Shuffling, Stream
from unbroken.errors import InputError
from unbroken.settings import limits
from unbroken.wording import shortened

# The most examples and steps in a span. Stored runs depend on both numbers.
_SPAN_EXAMPLES = 2**20
_SPAN_STEPS = 4096
_KEYS_AT_A_TIME = 2**16


class Buckets(Arranged[Any]):
    """`dataset`, with each microbatch and validation pass kept to examples of one key.

    `keys` has a value for each example, such as its (height, width) or its padded length.
    """

    fingerprint: str
    """A hash of the data set's fingerprint, and of which examples share a key."""

    def __init__(self, dataset: Any, keys: Any) -> None:
        self._dataset = dataset
        inner = arrangement_of(dataset, "bucketed", is_part=True)
        check_wrapper(dataset)
        if inner.key_names:
            raise InputError("That data has buckets already. Give one Buckets pairs as its keys.")
        self._arrangement = _Keyed(inner, *_numbered(keys, inner.size))
        self.fingerprint = str(self._arrangement.fingerprint)

    def __getitem__(self, index: int) -> Any:
        return self._dataset[index]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        return items_of(self._dataset, list(indices))

    def __repr__(self) -> str:
        return f"<Buckets: {len(self._arrangement.key_names):,} keys, {len(self):,} examples>"


def _numbered(keys: Any, size: int) -> tuple[Indices, list[Hashable]]:
    """Each example's bucket, numbered in order of appearance, and the key of each number."""
    if isinstance(keys, str | dict) or not all(
        hasattr(keys, a) for a in ("__len__", "__getitem__")
    ):
        raise InputError(
            f"Buckets takes a list or an array as its keys, not a {type(keys).__name__}."
        )
    if len(keys) != size:
        raise InputError(f"Buckets needs a key for each of {size:,} examples, not {len(keys):,}.")
    numbers: dict[Hashable, int] = collections.defaultdict(itertools.count().__next__)
    codes = np.empty(size, np.uint16)
    for start in range(0, size, _KEYS_AT_A_TIME):
        some = keys[start : start + _KEYS_AT_A_TIME]
        some = some.tolist() if hasattr(some, "tolist") else list(some)
        found = [numbers[key if type(key) in (int, str) else _plain(key)] for key in some]
        limits.BUCKETS.check(len(numbers), "The data")
        codes[start : start + len(found)] = found
    return codes, list(numbers)  # type: ignore[return-value]


def _plain(key: Any) -> Hashable:
    """The key as numbers and tuples. Tensors are hashed by identity, and lists not at all."""
    key = key.tolist() if hasattr(key, "tolist") else key
    if isinstance(key, list | tuple):
        return tuple(map(_plain, key))
    if not isinstance(key, Hashable) or key != key:
        raise InputError(
            f"{shortened(repr(key))} cannot be a bucket's key. Use numbers, text or tuples."
        )
    return key


class _Keyed(Arrangement):
    shapes_batches = True

    def __init__(self, inner: Arrangement, codes: Indices, names: Sequence[Hashable]) -> None:
        super().__init__(inner.size, digest(inner.fingerprint, codes))
        self._inner, self._codes, self.key_names = inner, codes, names

    @property
    def has_blocks(self) -> bool:
        return self._inner.has_blocks

    def order(self, plain: DataOrder, window: int | None) -> DataOrder:
        return BucketOrder.around(self._inner.order(plain, window), self.keys)

    def stream(self, shuffling: Shuffling) -> Stream:
        return self._inner.stream(shuffling)

    def subset(self, rows: Indices) -> Arrangement:
        return _Keyed(self._inner.subset(rows), self._codes[rows], self.key_names)

    def blocks(self, indices: Indices) -> list[Block]:
        return self._inner.blocks(indices)

    def in_stored_order(self, indices: Indices) -> Indices:
        return self._inner.in_stored_order(indices)

    def keys(self, indices: Indices) -> Indices:
        return self._codes[indices].astype(np.int64)


class _Span(NamedTuple):
    indices: Indices
    extra_cuts: dict[int, list[int]]  # by step, where the key changes within a microbatch


@dataclass(frozen=True, kw_only=True)
class BucketOrder(DataOrder):
    inner: DataOrder
    keys: Callable[[Indices], Indices]

    @classmethod
    def around(cls, inner: DataOrder, keys: Callable[[Indices], Indices]) -> Self:
        return cls(*inner.shared_fields(), inner=inner, keys=keys)

    @functools.cached_property
    def epoch_size(self) -> int:
        return self.inner.epoch_size

    def batch(self, step: int) -> Indices:
        steps = self._steps_around(step)
        start = (step - steps.start) * self.batch_size
        return self._span(steps).indices[start : start + self.batch_size]

    def cut(
        self, step: int, workers: int = 1, in_rounds: bool = False
    ) -> tuple[list[range], list[range]]:
        positions, shares = super().cut(step, workers, in_rounds)
        if not (extra := self._span(self._steps_around(step)).extra_cuts.get(step)):
            return positions, shares
        usual = [0, *(own.stop for own in positions)]
        edges = sorted(usual + extra)
        positions = list(itertools.starmap(range, itertools.pairwise(edges)))
        if in_rounds:
            return positions, [range(rank, len(positions), workers) for rank in range(workers)]
        # A worker keeps the examples that it had, since its node has fetched those.
        number = {edge: number for number, edge in enumerate(edges)}
        return positions, [range(number[usual[s.start]], number[usual[s.stop]]) for s in shares]

    def is_ragged(self, step: int) -> bool:
        return step in self._span(self._steps_around(step)).extra_cuts

    def first_examples(self, steps: int) -> Indices:
        return self.inner.first_examples(steps)

    def sample(self, count: int, seed: int) -> Indices:
        return self.inner.sample(count, seed)

    def _steps_around(self, step: int) -> range:
        """The step's span. An epoch is cut into spans of about equal length."""
        longest = max(min(_SPAN_EXAMPLES // self.batch_size, _SPAN_STEPS), 1)
        length = -(-self.steps_per_epoch // -(-self.steps_per_epoch // longest))
        batch = step % self.steps_per_epoch
        first = batch - batch % length
        return range(step - batch, step - batch + self.steps_per_epoch)[first : first + length]

    @functools.cached_property
    def _span(self) -> Callable[[range], _Span]:
        """Keeps three, since prefetching looks ahead of training."""
        return functools.lru_cache(3)(self._rearranged)

    def _rearranged(self, steps: range) -> _Span:
        indices = np.concatenate([self.inner.batch(step) for step in steps])
        full, last = (list(map(len, self.inner.cut(step)[0])) for step in (steps[0], steps[-1]))
        of_full, of_last = (np.repeat(np.arange(len(sizes)), sizes) for sizes in (full, last))
        numbers = np.concatenate([np.tile(of_full, len(steps) - 1), of_last])
        for number, places in groups_of(numbers):
            own = indices[places]
            indices[places] = own[_in_runs(self.keys(own), full[number])]

        extra_cuts: dict[int, list[int]] = {}
        is_mixed = (np.diff(self.keys(indices)) != 0) & (np.diff(numbers) == 0)
        for place in (np.flatnonzero(is_mixed) + 1).tolist():
            offset, position = divmod(place, self.batch_size)
            if position:
                extra_cuts.setdefault(steps[offset], []).append(position)
        return _Span(indices, extra_cuts)


def _in_runs(keys: Indices, length: int) -> Indices:
    """Places in `keys`: runs of `length` with one key, as they fill up, and then the rest."""
    by_key, counts = keys.argsort(kind="stable"), np.bincount(keys)
    rank_in_key = np.arange(len(keys)) - np.repeat(counts.cumsum() - counts, counts)
    is_in_run = rank_in_key < np.repeat(counts - counts % length, counts)
    runs = by_key[is_in_run].reshape(-1, length)
    return np.concatenate([runs[runs[:, -1].argsort()].ravel(), by_key[~is_in_run]])
