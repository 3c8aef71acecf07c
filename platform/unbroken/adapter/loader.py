"""A data loader that starts at any step without reading what came before."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import Dataset

from unbroken.adapter.ddp import current_group
from unbroken.datasets.batches import Batches, BatchRequest, Collate
from unbroken.datasets.order import DataOrder
from unbroken.determinism.randomness import generators_preserved
from unbroken.errors import InputError


class SeekableLoader:
    """Replaces a DataLoader with a DistributedSampler. It has no state to save.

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
        order = DataOrder(size, batch_size * group.size, seed, shuffle, True, group.size)
        self._order = arrangement.order(order, window=None)
        self._rank = group.rank
        self._num_workers = num_workers
        self._pin_memory = pin_memory

    @property
    def steps_per_epoch(self) -> int:
        return self._order.steps_per_epoch

    def steps(self, done: int, total: int) -> Iterator[tuple[int, Any]]:
        """(step, batch) for the steps `done + 1` to `total`, through any number of epochs."""
        order = self._order
        requests = (
            BatchRequest((order.seed, "data", step, self._rank), order.microbatch(step, self._rank))
            for step in range(done, total)
        )
        batches = self._batches.stream(requests, self._num_workers, self._pin_memory)
        for step in range(done + 1, total + 1):
            with generators_preserved():
                batch = next(batches).batch
            yield step, batch
