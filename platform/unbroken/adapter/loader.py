"""A data loader that starts at any step without reading what came before."""

import functools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import Dataset

from unbroken.adapter.ddp import current_group
from unbroken.adapter.places import Place, keep, take_up
from unbroken.datasets.batches import Batches, BatchRequest, Collate
from unbroken.datasets.order import DataOrder, Indices
from unbroken.datasets.order.resizing import ResizedOrder
from unbroken.determinism.randomness import generators_preserved
from unbroken.errors import InputError


class SeekableLoader:
    """Replaces a DataLoader with a DistributedSampler. An open Checkpointer saves its place.

    `batch_size` is per worker, as in a DataLoader. Each epoch has a new order and drops its short
    last batch, so that all workers have equal shares. Augmentation that draws from the global
    generators is seeded by step and rank, and leaves those generators as they were.
    """

    def __init__(
        self,
        dataset: Dataset[Any],
        batch_size: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        num_workers: int = 0,
        collate_fn: Collate | None = None,
        pin_memory: bool = False,
    ) -> None:
        group = current_group()
        self._batches = Batches(dataset, collate_fn)
        arrangement = self._batches.arrangement
        if not 0 < batch_size * group.size <= (size := arrangement.size):
            raise InputError(f"{size} examples cannot fill {group.size} batches of {batch_size}.")
        if arrangement.key_names:
            raise InputError(
                "SeekableLoader gives a worker one batch a step, and Buckets needs several in some "
                "steps. Train it with a Recipe."
            )
        self._seed, self._shuffle = seed, shuffle
        self._rank, self._workers, self._own_batch_size = group.rank, group.size, batch_size
        self._num_workers = num_workers
        self._pin_memory = pin_memory
        data = repr((size, arrangement.fingerprint, seed, shuffle))
        self._place = Place(data, group.size, [[0, batch_size * group.size]])
        self._has_begun = False

    @property
    def steps_per_epoch(self) -> int:
        return self._order_for(self._workers, self._place.batch_size).steps_per_epoch

    def steps(
        self, done: int | None, total: int, *, read_ahead: int = 0
    ) -> Iterator[tuple[int, Any]]:
        """(step, batch) for the steps `done + 1` to `total`, through any number of epochs.

        After a restore it goes on where it was in the data, also with another batch size, and also
        if `done` is the checkpoint's step and that counts updates of several batches. None stands
        for the last step that it gave. `read_ahead` is the number of batches that your loop may
        have fetched and not yet used when it saves.
        """
        if not self._has_begun:
            self._place, done = take_up(self._place, done, read_ahead)
            self._has_begun = True
        place, order = self._place, self._order()
        done = place.number if done is None else done
        shift = place.taken - place.number
        requests = (
            BatchRequest((self._seed, "data", step, self._rank), self._own_examples(order, step))
            for step in range(done + shift, total + shift)
        )
        batches = self._batches.stream(requests, self._num_workers, self._pin_memory)
        for step in range(done + 1, total + 1):
            with generators_preserved():
                batch = next(batches).batch
            place.taken, place.number = step + shift, step
            keep(place)
            yield step, batch

    def _order(self) -> DataOrder:
        order_for = functools.cache(functools.partial(self._order_for, self._place.workers))
        first, *later = [(taken, size) for taken, size in self._place.batch_sizes]
        order = order_for(first[1])
        return ResizedOrder.after(order, order_for, later) if later else order

    def _order_for(self, workers: int, batch_size: int) -> DataOrder:
        arrangement = self._batches.arrangement
        plain = DataOrder(arrangement.size, batch_size, self._seed, self._shuffle, True, workers)
        return arrangement.order(plain, window=None)

    def _own_examples(self, order: DataOrder, step: int) -> Indices:
        if self._workers == self._place.workers:
            return order.microbatch(step, self._rank)
        # The order of shards depends on the count of workers, so it keeps the first count.
        start = self._rank * self._own_batch_size
        return order.batch(step)[start : start + self._own_batch_size]
