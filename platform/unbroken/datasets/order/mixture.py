"""`unbroken.Mixture`: drawing from several data sets by weight."""

import dataclasses
import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from fractions import Fraction
from typing import Any

import numpy as np

from unbroken.datasets.order import DataOrder, Indices
from unbroken.datasets.order.arrangement import (
    Arranged,
    Arrangement,
    Block,
    arrangement_of,
    check_wrapper,
    checked_indices,
    digest,
    groups_of,
    items_of,
    text_in,
)
from unbroken.datasets.order.buckets import BucketOrder
from unbroken.datasets.order.lanes import EndlessOrder, Shuffling, Stream
from unbroken.determinism.randomness import key_bytes
from unbroken.errors import InputError
from unbroken.wording import listed, shortened

# Weights are rounded to whole parts of this, so that no float decides which set an example is from.
_WHOLE = 2**32
_NO_BUCKET = ("no bucket",)  # the key of a set without buckets, in a mixture that has some


class Mixture(Arranged[Any]):
    """Training draws from each set in proportion to its weight, whatever its size.

    `datasets` and `weights` have the same keys. Each set is gone through again and again, each time
    in a new order. Indexing ignores the weights, and gives the sets one after another.
    """

    fingerprint: str
    """A hash of the names, the weights, and each set's size and fingerprint."""

    def __init__(self, datasets: Mapping[Any, Any], weights: Mapping[Any, float]) -> None:
        shares = _shares(datasets, weights)
        self._datasets = list(datasets.values())
        parts = [
            Arrangement(0, None)  # as for a class that the data happens to lack
            if not share and isinstance(dataset, Sized) and not len(dataset)
            else arrangement_of(dataset, repr(name), is_part=True)
            for (name, dataset), share in zip(datasets.items(), shares, strict=True)
        ]
        for dataset in self._datasets:
            check_wrapper(dataset)
        if len({own.vocabulary for each in self._datasets for own in text_in(each)} - {""}) > 1:
            raise InputError(
                "The sets of the Mixture have different vocabularies. Load them with one "
                "tokenizer, as in load_text(location, first.tokenizer, length), or with bytes."
            )
        described = [(part.size, part.fingerprint) for part in parts]
        self.fingerprint = digest(list(map(str, datasets)), shares, described)
        self._arrangement = self._mixed = _Mixed(parts, shares, self.fingerprint)

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        items: list[Any] = [None] * len(indices)
        for part, places, own in self._mixed.split(checked_indices(indices, len(self), "Mixture")):
            found = items_of(self._datasets[part], own.tolist())
            for place, item in zip(places.tolist(), found, strict=True):
                items[place] = item
        return items

    def __repr__(self) -> str:
        return f"<Mixture of {len(self._datasets):,} sets, {len(self):,} examples>"


def _shares(datasets: Any, weights: Any) -> list[int]:
    """The weights as whole numbers, in the order of `datasets`."""
    if not (isinstance(datasets, Mapping) and isinstance(weights, Mapping) and datasets):
        raise InputError(
            'Mixture takes two dicts, as in Mixture({"a": a, "b": b}, {"a": 3, "b": 1}).'
        )
    if odd := [name for name in {**datasets, **weights} if (name in datasets) != (name in weights)]:
        raise InputError(f"Mixture needs a set and a weight for {listed(map(repr, odd))}.")
    exact = []
    for name in datasets:
        weight = weights[name].tolist() if hasattr(weights[name], "tolist") else weights[name]
        if not (isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf):
            given = shortened(repr(weight))
            raise InputError(f"The weight of {name!r} is {given}. Give a number of 0 or more.")
        exact.append(Fraction(float(weight)))
    if not (total := sum(exact)):
        raise InputError("Every weight of the Mixture is 0. Give at least one set a weight.")
    return [max(round(weight / total * _WHOLE), int(weight > 0)) for weight in exact]


class _Mixed(Arrangement):
    shapes_batches = True

    def __init__(self, parts: list[Arrangement], shares: list[int], fingerprint: str) -> None:
        self._parts, self._shares = parts, shares
        self._starts = np.cumsum([0, *(part.size for part in parts)])
        super().__init__(int(self._starts[-1]), fingerprint)
        if any(part.key_names for part in parts):  # equal keys of two sets make one bucket
            names = [part.key_names or [_NO_BUCKET] for part in parts]
            self.key_names = list(dict.fromkeys(itertools.chain(*names)))
            codes = {name: code for code, name in enumerate(self.key_names)}
            self._codes = [np.array([codes[name] for name in own]) for own in names]

    @property
    def has_blocks(self) -> bool:
        return any(part.has_blocks for part in self._parts)

    def order(self, plain: DataOrder, window: int | None) -> DataOrder:
        order = EndlessOrder.like(plain, self.stream, window)
        return BucketOrder.around(order, self.keys) if self.key_names else order

    def stream(self, shuffling: Shuffling) -> Stream:
        seed, total = shuffling.seed, sum(self._shares)
        streams = [
            part.stream(
                dataclasses.replace(
                    shuffling,
                    seed=seed and f"{seed}/set/{number}",
                    window=shuffling.window * share / total,
                )
            )
            for number, (part, share) in enumerate(zip(self._parts, self._shares, strict=True))
        ]

        def take(lane: int, start: int, stop: int) -> Indices:
            def phase(sets: range) -> int:
                return int.from_bytes(key_bytes((str(seed), lane, sets.start, sets.stop), 8))

            indices = np.empty(stop - start, np.int64)
            places, sets = np.arange(stop - start), range(len(streams))
            for part, own, first in _deal(self._shares, sets, places, start, phase):
                indices[own] = self._starts[part] + streams[part](lane, first, first + len(own))
            return indices

        return take

    def subset(self, rows: Indices) -> Arrangement:
        raise InputError("A Subset of a Mixture has no weights. Take subsets first, and mix those.")

    def blocks(self, indices: Indices) -> list[Block]:
        return [b for part, _, own in self.split(indices) for b in self._parts[part].blocks(own)]

    def in_stored_order(self, indices: Indices) -> Indices:
        if not self.has_blocks:
            return indices
        split = self.split(indices)
        return np.concatenate(
            [self._starts[part] + self._parts[part].in_stored_order(own) for part, _, own in split]
        )

    def keys(self, indices: Indices) -> Indices:
        keys = super().keys(indices)
        for part, places, own in self.split(indices) if self.key_names else ():
            keys[places] = self._codes[part][self._parts[part].keys(own)]
        return keys

    def split(self, indices: Indices) -> Iterator[tuple[int, Indices, Indices]]:
        """For each set among `indices`: its number, its places in them, and its own indices."""
        for part, places in groups_of(self._starts.searchsorted(indices, "right") - 1):
            yield part, places, indices[places] - self._starts[part]


def _deal(
    shares: list[int], sets: range, places: Indices, start: int, phase: Callable[[range], int]
) -> Iterator[tuple[int, Indices, int]]:
    """Deal the draws from the `start`-th on, which will stand at `places`, to the `sets`.

    Yields each set with its places, and the number of draws that it got before `start`. The sets
    are halved, and of the first t draws the left half gets floor((t·left + phase) / both), as a
    line is drawn in pixels. So no count needs a replay, and none strays from its weight.
    """
    if not len(places):
        return
    if len(sets) == 1:
        yield sets.start, places, start
        return
    halves = sets[: len(sets) // 2], sets[len(sets) // 2 :]
    left, right = (sum(shares[half.start : half.stop]) for half in halves)
    before, rest = divmod(start * left + phase(sets) % (left + right), left + right)
    goes_left = np.diff((rest + np.arange(len(places) + 1) * left) // (left + right)) > 0
    yield from _deal(shares, halves[0], places[goes_left], before, phase)
    yield from _deal(shares, halves[1], places[~goes_left], start - before, phase)
