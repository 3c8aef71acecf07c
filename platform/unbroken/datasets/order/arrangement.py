"""What the data order and prefetching know about a data set, besides its size.

Shards, mixtures and buckets each have a subclass of `Arrangement`, and these nest as the data sets
do. Any other data set gets the base class: its examples can be read in any order.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import xxhash
from torch.utils.data import Dataset, IterableDataset, Subset

from unbroken.datasets.order import DataOrder, Indices, permute
from unbroken.datasets.order.lanes import Shuffling, Stream
from unbroken.datasets.rules import rules_for
from unbroken.errors import InputError

T_co = TypeVar("T_co", covariant=True)

_SEARCHED_DEPTH = 3  # of wrappers within wrappers
_SEARCHED_ITEMS = 100  # a longer list holds examples, and not data sets


class Block(Hashable, Protocol):
    """Examples that are fetched together, into the node's cache."""

    @property
    def size(self) -> int:
        """In bytes, as stored."""

    def is_cached(self) -> bool: ...

    def pin(self) -> None:
        """Keep it in the cache until `unpin`, or the end of this process."""

    def unpin(self) -> None: ...

    def download(self, take: Callable[[bytes], object]) -> None:
        """Fetch it for `take`, unless the cache has it. Others who want it wait meanwhile."""

    def store(self, entry: bytes, is_urgent: bool) -> bool:
        """Put it in the cache, if there is room. An urgent block may evict pinned ones."""


class Arrangement:
    key_names: Sequence[Hashable] = ()  # of the buckets, if there are any
    shapes_batches = False  # whether its order decides what is learned, and not just the speed

    def __init__(self, size: int, fingerprint: str | None) -> None:
        self.size, self.fingerprint = size, fingerprint

    @property
    def has_blocks(self) -> bool:
        return False

    def order(self, plain: DataOrder, window: int | None) -> DataOrder:
        """The order for this data, with the batches and the seed of `plain`."""
        return plain

    def stream(self, shuffling: Shuffling) -> Stream:
        """Pass after pass through the examples, each in a new order, dealt to the lanes."""
        return functools.partial(self._take, shuffling)

    def _take(self, shuffling: Shuffling, lane: int, start: int, stop: int) -> Indices:
        epochs, indices = np.divmod(shuffling.lanes.positions(lane, start, stop), self.size)
        if shuffling.seed is not None:
            for epoch, own in groups_of(epochs):
                indices[own] = permute(indices[own], self.size, shuffling.seed, epoch)
        return indices

    def subset(self, rows: Indices) -> "Arrangement":
        return Arrangement(len(rows), digest(self.fingerprint, rows))

    def blocks(self, indices: Indices) -> list[Block]:
        """The blocks that hold these examples."""
        return []

    def in_stored_order(self, indices: Indices) -> Indices:
        """These examples, such that those of a block are together."""
        return indices

    def keys(self, indices: Indices) -> Indices:
        """For each of these examples, the place of its bucket in `key_names`."""
        return np.zeros(len(indices), np.int64)


class Arranged(Dataset[T_co]):
    """A data set that says how it is arranged."""

    _arrangement: Arrangement

    def __len__(self) -> int:
        return self._arrangement.size


def arrangement_of(dataset: Any, role: str, is_part: bool = False) -> Arrangement:
    """`role` names the data set in messages, as in "The training data".

    A Subset of a plain set gets a fingerprint only if it `is_part` of a mixture, buckets or
    `precompute`. Stored runs have no fingerprint for any other Subset.
    """
    if isinstance(dataset, Arranged):
        return dataset._arrangement
    size = _size_of(dataset, role)
    whole = _under_subsets(dataset)
    if isinstance(whole, Arranged) or (is_part and whole is not dataset):
        inner = arrangement_of(dataset.dataset, role, is_part)
        if isinstance(dataset.indices, range) and dataset.indices == range(inner.size):
            return inner
        return inner.subset(checked_indices(dataset.indices, inner.size, type(whole).__name__))
    fingerprint = getattr(dataset, "fingerprint", None)
    return Arrangement(size, fingerprint if isinstance(fingerprint, str) else None)


def _under_subsets(dataset: Any) -> Any:
    return _under_subsets(dataset.dataset) if isinstance(dataset, Subset) else dataset


def _size_of(dataset: Any, role: str) -> int:
    indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, IterableDataset) or not indexable:
        raise InputError(
            f"The {role} data is a {type(dataset).__name__}. It must be a map-style data set, with "
            "__len__ and __getitem__, because a resume seeks to its examples. To stream tar or "
            "Parquet shards, use unbroken.load_shards. docs/shards.md says how."
        )
    if len(dataset) == 0:
        raise InputError(f"The {role} data is empty.")
    return len(dataset)


def check_wrapper(dataset: Any) -> None:
    """A wrapper hides shards, a mixture or buckets, and their order is then lost."""
    if isinstance(_under_subsets(dataset), Arranged):
        return
    held = [value for value in _held_by(dataset, _SEARCHED_DEPTH) if isinstance(value, Arranged)]
    inner = max(held, key=lambda each: each._arrangement.shapes_batches, default=None)
    if inner is None:
        return
    found = f"A {type(dataset).__name__} wraps a {type(inner).__name__}, and is shuffled as a whole"
    if inner._arrangement.shapes_batches and rules_for(None, False).refuses_hidden_order:
        raise InputError(
            f"{found}, which ignores its weights or buckets. "
            f"Wrap the data sets inside the {type(inner).__name__} instead."
        )
    warnings.warn(
        f"{found}. Shards are then fetched many times over, and weights and buckets are ignored. "
        "Pass transform= to load_shards, join sets with Mixture, or derive from torch's Subset.",
        stacklevel=3,
    )


@dataclasses.dataclass(frozen=True)
class AboutText:
    """A set of `load_text` holds one, by which it is found in subsets, mixtures and wrappers."""

    vocabulary: str  # a hash, or empty if the tokens came with no tokenizer
    has_documents: bool  # so that its sequences differ in their numbers of targets
    tokenizer: Any  # a library's own object, if there is one


def text_in(dataset: Any) -> list[AboutText]:
    """One for each set of `load_text` that the data is made of."""
    return [own for own in _held_by(dataset, _SEARCHED_DEPTH + 2) if isinstance(own, AboutText)]


def _held_by(value: Any, depth: int) -> Iterator[Any]:
    for attribute in getattr(value, "__dict__", {}).values() if depth else ():
        items = attribute.values() if isinstance(attribute, dict) else attribute
        is_few = isinstance(attribute, dict | list | tuple) and len(attribute) <= _SEARCHED_ITEMS
        for item in items if is_few else [attribute]:
            yield item
            if hasattr(type(item), "__getitem__"):
                yield from _held_by(item, depth - 1)


def checked_indices(indices: Any, size: int, kind: str) -> Indices:
    """Indices as a list takes them: a negative one counts from the end."""
    found = np.asarray(indices)
    if found.size and found.dtype.kind not in "iu":
        raise TypeError(f"A {kind} takes whole numbers as indices, not {found.dtype}.")
    found = found.astype(np.int64)
    if found.size and not -size <= found.min() <= found.max() < size:
        raise IndexError(f"An index is out of range for a {kind} of {size:,} examples.")
    return found % size


def groups_of(values: Indices) -> Iterator[tuple[int, Indices]]:
    """Each distinct value, from the least, with the places that hold it, in order."""
    places = values.argsort(kind="stable")
    for own in np.split(places, np.flatnonzero(np.diff(values[places])) + 1):
        if len(own):
            yield int(values[own[0]]), own


def items_of(dataset: Any, indices: list[int]) -> list[Any]:
    """The items at `indices`, in one call if the data set offers that, as DataLoader does."""
    fetch_many = getattr(dataset, "__getitems__", None)
    return fetch_many(indices) if fetch_many else [dataset[index] for index in indices]


def digest(*values: object) -> str:
    """A fingerprint of arrays, and of values that `repr` shows alike in every process."""
    state = xxhash.xxh3_128()
    for value in values:
        part = value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode()
        state.update(xxhash.xxh3_128_digest(part))
    return state.hexdigest()
