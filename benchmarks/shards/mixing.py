"""How well each order mixes data that is sorted by class. It needs no files."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from benchmarks.timing import print_row
from unbroken.datasets.order import DataOrder
from unbroken.datasets.order.windows import InBlocks

# As ImageNet's JPEGs lie in shards: 110 kB each, so 76 to a block of 8 MiB, and 1,024 shards.
SIZE, CLASSES, IN_A_BLOCK, IN_A_SHARD = 1_280_000, 1000, 76, 1250
BATCH_SIZE, MICROBATCHES, STEPS = 256, 8, 1000


def _ours(window: int) -> Iterator[np.ndarray]:
    in_a_shard = np.diff([*range(0, IN_A_SHARD, IN_A_BLOCK), IN_A_SHARD])
    blocks = InBlocks(np.tile(in_a_shard, SIZE // IN_A_SHARD), int, "")
    order = blocks.order(DataOrder(SIZE, BATCH_SIZE, 0, microbatches=MICROBATCHES), window)
    return map(order.batch, itertools.count())


def _buffered(buffer: int) -> Iterator[np.ndarray]:
    """webdataset's own shuffle, with a reader for each microbatch."""
    import webdataset

    shards = np.random.RandomState(0).permutation(SIZE // IN_A_SHARD) * IN_A_SHARD

    def reader(number: int) -> Iterator[int]:
        examples = (s + row for s in shards[number::MICROBATCHES] for row in range(IN_A_SHARD))
        return webdataset.shuffle(buffer, initial=buffer, seed=number)(examples)

    readers = list(map(reader, range(MICROBATCHES)))
    while True:
        yield np.ravel([list(itertools.islice(r, BATCH_SIZE // MICROBATCHES)) for r in readers])


def _classes_in(batches: Iterable[np.ndarray], at_a_time: int) -> float:
    labels = np.array(list(itertools.islice(batches, STEPS))) // (SIZE // CLASSES)
    return float(np.mean([len(set(own)) for own in labels.reshape(STEPS // at_a_time, -1)]))


def mixing(rounds: int = 1) -> None:
    orders = {
        "A full shuffle": lambda: map(DataOrder(SIZE, BATCH_SIZE, 0).batch, itertools.count()),
        **{f"shuffle_window={n}": lambda n=n: _ours(n) for n in (32, 128, 512, 2048)},
        "webdataset, 8 buffers of 1,216": lambda: _buffered(128 * IN_A_BLOCK // MICROBATCHES),
    }
    print(f"\nDistinct classes, of {CLASSES:,}\n")
    print_row("", "In a batch", "In 10 batches", "In 100 batches")
    print_row(*["---"] * 4)
    for name, batches in orders.items():
        print_row(name, *(f"{_classes_in(batches(), count):.0f}" for count in (1, 10, 100)))
