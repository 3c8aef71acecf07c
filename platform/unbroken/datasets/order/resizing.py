"""The data order of a run whose batch size or `microbatches` changes.

After a change, what is left of the epoch is cut into batches of the new size, so the epoch still
gives each example once. From the next epoch on, the order is that of a run with the new size.
"""

import bisect
import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from unbroken.datasets.order import DataOrder, Indices
from unbroken.datasets.order.buckets import BucketOrder
from unbroken.datasets.order.lanes import LaneOrder, StoredOrder
from unbroken.determinism.microbatches import microbatch_count


class _Piece(NamedTuple):
    """From step `start` on, the run takes the steps of `order`, beginning with `first`."""

    start: int
    order: DataOrder
    first: int = 0
    examples: int = 0  # that the run has used before it
    origin: tuple[int, int] = (0, 0)  # the run's epoch and batch at step 0 of `order`


@dataclass(frozen=True, kw_only=True)
class ResizedOrder(DataOrder):
    """The fields and attributes that it inherits are those of the first batch size."""

    first: DataOrder
    order_for: Callable[..., DataOrder]
    sizes: Sequence[tuple[int, ...]]  # each change's step, and then its arguments for `order_for`

    @classmethod
    def after(
        cls,
        first: DataOrder,
        order_for: Callable[..., DataOrder],
        sizes: Sequence[tuple[int, ...]],
    ) -> Self:
        return cls(*first.shared_fields(), first=first, order_for=order_for, sizes=sizes)

    def as_of(self, step: int) -> DataOrder:
        return dataclasses.replace(self, sizes=[size for size in self.sizes if size[0] <= step])

    def examples_before(self, step: int) -> int:
        return _examples_before(_piece_of(self._pieces, step), step)

    def position(self, step: int) -> tuple[int, int]:
        return _position(_piece_of(self._pieces, step), step)

    def ends_epoch(self, step: int) -> bool:
        order, own = self._locate(step)
        return order.ends_epoch(own)

    def batch_length(self, step: int) -> int:
        order, own = self._locate(step)
        return order.batch_length(own)

    def batch(self, step: int) -> Indices:
        order, own = self._locate(step)
        return order.batch(own)

    def cut(
        self, step: int, workers: int = 1, in_rounds: bool = False
    ) -> tuple[list[range], list[range]]:
        order, own = self._locate(step)
        return order.cut(own, workers, in_rounds)

    def microbatch(self, step: int, number: int) -> Indices:
        order, own = self._locate(step)
        return order.microbatch(own, number)

    def is_ragged(self, step: int) -> bool:
        order, own = self._locate(step)
        return order.is_ragged(own)

    def _locate(self, step: int) -> tuple[DataOrder, int]:
        piece = _piece_of(self._pieces, step)
        return piece.order, step - piece.start + piece.first

    @functools.cached_property
    def _pieces(self) -> list[_Piece]:
        pieces = [_Piece(0, self.first)]
        for step, *arguments in self.sizes:
            piece, order = _piece_of(pieces, step), self.order_for(*arguments)
            if _cut_of(order) == _cut_of(piece.order):
                continue
            pieces = [earlier for earlier in pieces if earlier.start < step]
            (epoch, batch), examples = _position(piece, step), _examples_before(piece, step)
            if batch:
                rest = _rest_of_epoch(piece.order, step - piece.start + piece.first, order)
                pieces.append(_Piece(step, rest, 0, examples, (epoch, batch)))
                step, examples = step + rest.steps_per_epoch, examples + rest.epoch_size
            pieces.append(
                _Piece(step, order, (epoch + bool(batch)) * order.steps_per_epoch, examples)
            )
        return pieces


def _cut_of(order: DataOrder) -> dict[str, Any]:
    return {"batch_size": order.batch_size, "microbatches": order.microbatches}


def _piece_of(pieces: Sequence[_Piece], step: int) -> _Piece:
    return pieces[bisect.bisect_right(pieces, step, key=operator.attrgetter("start")) - 1]


def _examples_before(piece: _Piece, step: int) -> int:
    before = piece.order.examples_before
    return piece.examples + before(step - piece.start + piece.first) - before(piece.first)


def _position(piece: _Piece, step: int) -> tuple[int, int]:
    epoch, batch = piece.order.position(step - piece.start + piece.first)
    return piece.origin[0] + epoch, piece.origin[1] + batch


def _rest_of_epoch(order: DataOrder, step: int, like: DataOrder) -> DataOrder:
    """An order of one epoch, with the examples that `order` has left in that of `step`."""
    batch = order.position(step)[1]
    used = batch * order.batch_size
    if isinstance(order, _Rest):
        left, start = order.size - used, order.start + used
        return dataclasses.replace(order, size=left, start=start, **_cut_of(like))
    fields = order.epoch_size - used, *like.shared_fields()[1:]
    rest = _Rest(*fields, whole=order, first_step=step - batch, start=used)
    return BucketOrder.around(rest, order.keys) if isinstance(order, BucketOrder) else rest


@dataclass(frozen=True, kw_only=True)
class _Rest(DataOrder):
    whole: DataOrder
    first_step: int  # of the epoch, in `whole`
    start: int  # the examples of that epoch that are used up

    def batch(self, step: int) -> Indices:
        return self._cached_batch(step)

    @functools.cached_property
    def _cached_batch(self) -> Callable[[int], Indices]:
        """Cached, since each microbatch of a step asks for the step's batch."""
        return functools.lru_cache(2)(self._cut_anew)

    def _cut_anew(self, step: int) -> Indices:
        whole, length = self.whole, self.batch_length(step)
        first, skipped = divmod(self.start + step * self.batch_size, whole.batch_size)
        count = -(-(skipped + length) // whole.batch_size)
        batches = [whole.batch(self.first_step + first + number) for number in range(count)]
        dealt = np.concatenate([old[self._by_lane(whole, len(old)).argsort()] for old in batches])
        return dealt[skipped : skipped + length][self._by_lane(self, length)]

    def _by_lane(self, order: DataOrder, length: int) -> Indices:
        """The permutation that deals a batch's examples to its microbatches in turn, like cards.

        The old batches are interleaved by its inverse, and the new ones are dealt by it. So each
        microbatch goes on in its own lane, whose blocks its node has fetched, as long as the batch
        sizes are multiples of `microbatches`.
        """
        if not isinstance(self.whole, LaneOrder | BucketOrder) or isinstance(
            self.whole, StoredOrder
        ):
            return np.arange(length)
        lanes = microbatch_count(length, order.batch_size, order.microbatches)
        return (np.arange(length) % lanes).argsort(kind="stable")
