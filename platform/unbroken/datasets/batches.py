"""Loading batches, in this process or in DataLoader workers, with the same result either way."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import Dataset, TensorDataset, default_collate

from unbroken import torch_private
from unbroken.datasets.loader_workers import BATCHES_AHEAD, prefetched
from unbroken.datasets.order import Indices
from unbroken.datasets.order.arrangement import arrangement_of, groups_of, items_of
from unbroken.datasets.prefetch import with_blocks_fetched
from unbroken.determinism.digests import joint_digest
from unbroken.determinism.randomness import CPU, keyed, private_generators, seed_generators
from unbroken.errors import DamagedExampleError
from unbroken.monitoring.events import EventSink, ignore

Collate = Callable[[list[Any]], Any]

_PASSES_SORTED_AT_ONCE = 256


class BatchRequest(NamedTuple):
    key: tuple[int | str, ...]  # seeds the augmentation
    indices: Indices


class Damaged(NamedTuple):
    position: int  # the example's index in the data set
    text: str  # its name, and what is wrong with it


class Loaded(NamedTuple):
    batch: Any  # None if every example was damaged
    damaged: tuple[Damaged, ...] = ()  # the examples that were left out


class Batches(Dataset[Loaded]):
    """A data set indexed by BatchRequest. Each collated batch depends on its request alone."""

    def __init__(
        self,
        dataset: Any,
        collate: Collate | None = None,
        role: str = "training",
        skips_damaged: bool = False,
    ) -> None:
        self.dataset, self.arrangement = dataset, arrangement_of(dataset, role)
        self._collate, self._skips_damaged = collate, skips_damaged
        self._generators, self._has_fetched = private_generators(dataset), False

    def __getitem__(self, request: BatchRequest) -> Loaded:
        dataset = self.dataset
        if type(dataset) is TensorDataset and self._collate is None:
            rows = torch.from_numpy(request.indices)
            return Loaded([t.index_select(0, to_device(rows, t.device)) for t in dataset.tensors])
        with _one_thread():
            examples, damaged = self.examples(request)
            is_lost = len(damaged) == len(request.indices)
            with torch_private.collating_in_own_memory():
                batch = None if is_lost else (self._collate or default_collate)(examples)
            return Loaded(batch, damaged)

    def collated(self, examples: list[Any], key: tuple[int | str, ...]) -> Any:
        seed_generators(*key)
        return (self._collate or default_collate)(examples)

    def examples(self, request: BatchRequest) -> tuple[list[Any], tuple[Damaged, ...]]:
        """The data set's private generators are seeded by the request, as the global ones are."""
        if not self._generators:
            return self._examples(request)
        if not self._has_fetched:  # a table that it draws on first use must not depend on a key
            with keyed(self._generators, None):
                self._examples(request._replace(indices=request.indices[:1]))
            self._has_fetched = True
        with keyed(self._generators, (*request.key, "private")):
            return self._examples(request)

    def draws_privately(self, request: BatchRequest) -> bool:
        """Whether the examples depend on those seeds, which a call of `reseed` replaces."""
        if not self._generators:
            return False
        usual = joint_digest(self.examples(request))
        with keyed(self._generators, request.key):
            return joint_digest(self._examples(request)) != usual

    def _examples(self, request: BatchRequest) -> tuple[list[Any], tuple[Damaged, ...]]:
        seed_generators(*request.key)
        try:
            return items_of(self.dataset, request.indices.tolist()), ()
        except DamagedExampleError:
            if not self._skips_damaged:
                raise
        seed_generators(*request.key)
        examples, damaged = [], []
        for index in request.indices.tolist():
            try:
                examples += items_of(self.dataset, [index])
            except DamagedExampleError as error:
                damaged.append(Damaged(index, f"{error.example}: {error.reason}"))
        return examples, tuple(damaged)

    def passes(self, indices: Indices, size: int) -> list[Indices]:
        """`indices` in batches of at most `size`, each within one bucket."""
        # Sorting all of them by key would go through the shards once for each key.
        length = _PASSES_SORTED_AT_ONCE * size
        spans = (indices[start : start + length] for start in range(0, len(indices), length))
        keys = self.arrangement.keys
        buckets = [span[own] for span in spans for _, own in groups_of(keys(span))]
        return [own[start : start + size] for own in buckets for start in range(0, len(own), size)]

    def fetched(
        self, requests: Iterable[BatchRequest], in_use: int = 1, report: EventSink = ignore
    ) -> Generator[BatchRequest, None, None]:
        """The requests, each once it needs nothing from storage. See `with_blocks_fetched`."""
        if not self.arrangement.has_blocks:
            yield from requests
        else:
            blocks = self.arrangement.blocks
            yield from with_blocks_fetched(requests, lambda r: blocks(r.indices), in_use, report)

    def stream(
        self,
        requests: Iterable[BatchRequest],
        processes: int,
        pin: bool = False,
        report: EventSink = ignore,
    ) -> Generator[Loaded, None, None]:
        """The batches in order, decoded ahead by `processes` loader workers if that is not 0."""
        tensors = self.dataset.tensors if isinstance(self.dataset, TensorDataset) else ()
        if not all(tensor.is_cpu for tensor in tensors):  # forks cannot use CUDA
            processes = 0
        in_use = BATCHES_AHEAD * processes + 1
        with contextlib.closing(self.fetched(requests, in_use, report)) as ready:
            if processes:
                yield from prefetched(self, ready, processes, pin, report)
            else:
                yield from map(self.__getitem__, ready)


def _pinned(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Pin a tensor, since a copy from pageable memory may make the host wait for the GPU."""
    is_plain = tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
    if device.type != "cuda" or not is_plain or tensor.is_pinned():
        return tensor
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)


def to_device(batch: Any, device: torch.device) -> Any:
    if device == CPU:
        return batch
    if isinstance(batch, torch.Tensor):
        return _pinned(batch, device).to(device, non_blocking=True)
    if hasattr(batch, "to"):
        return batch.to(device)
    if dataclasses.is_dataclass(batch):
        moved = copy.copy(batch)
        for field in dataclasses.fields(batch):  # object.__setattr__ also sets frozen fields
            object.__setattr__(moved, field.name, to_device(getattr(batch, field.name), device))
        return moved
    if isinstance(batch, Mapping):
        values = copy.copy(batch) if isinstance(batch, dict) else {}
        values.update((key, to_device(value, device)) for key, value in batch.items())
        return values
    if isinstance(batch, list | tuple):
        rebuild = getattr(batch, "_make", type(batch))  # named tuples have _make
        return rebuild(to_device(value, device) for value in batch)
    return batch


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """Use one thread, as DataLoader workers do, because the thread count changes the bits."""
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)
