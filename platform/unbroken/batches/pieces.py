"""How a batch is cut into microbatches, and how those are shared among workers."""

import functools


def share(count: int, index: int, among: int) -> range:
    """Part `index` of range(count) cut into `among` near-equal runs. The first is never empty."""
    return range(-(-index * count // among), -(-(index + 1) * count // among))


def piece_count(batch_length: int, batch_size: int, microbatches: int) -> int:
    """A short batch gets fewer pieces, not tiny ones: BatchNorm cannot train on one example."""
    return -(-batch_length * microbatches // batch_size)


@functools.lru_cache(maxsize=8)
def cut_batch(
    length: int, batch_size: int, microbatches: int, workers: int
) -> tuple[list[range], list[range]]:
    """Each piece's positions in a batch of `length`, and each worker's pieces."""
    count = piece_count(length, batch_size, microbatches)
    pieces = [share(length, piece, count) for piece in range(count)]
    return pieces, [share(count, rank, workers) for rank in range(workers)]
