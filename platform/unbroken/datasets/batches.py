"""Loading batches, in this process or in DataLoader workers, with the same result either way."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import Dataset, IterableDataset, TensorDataset, default_collate

from unbroken.datasets.loader_workers import prefetched
from unbroken.datasets.order import Indices
from unbroken.errors import InputError
from unbroken.events import EventSink, ignore
from unbroken.randomness import CPU, seed_generators

Collate = Callable[[list[Any]], Any]


class BatchRequest(NamedTuple):
    key: tuple[int | str, ...]  # seeds the augmentation
    indices: Indices


def dataset_size(dataset: Any, role: str) -> int:
    indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, IterableDataset) or not indexable:
        raise InputError(
            f"The {role} data is a {type(dataset).__name__}. It must be a map-style data set, with "
            "__len__ and __getitem__, because a resume seeks to its examples."
        )
    if len(dataset) == 0:
        raise InputError(f"The {role} data is empty.")
    return len(dataset)


class Batches(Dataset[Any]):
    """A data set indexed by BatchRequest. Each collated batch depends on its request alone."""

    def __init__(self, dataset: Any, collate: Collate | None = None) -> None:
        self.dataset = dataset
        self._collate = collate

    def __getitem__(self, request: BatchRequest) -> Any:
        dataset = self.dataset
        if type(dataset) is TensorDataset and self._collate is None:
            rows = torch.from_numpy(request.indices)
            return [t.index_select(0, to_device(rows, t.device)) for t in dataset.tensors]
        seed_generators(*request.key)
        indices = request.indices.tolist()
        with _one_thread():
            fetch_many = getattr(dataset, "__getitems__", None)
            examples = fetch_many(indices) if fetch_many else [dataset[i] for i in indices]
            return (self._collate or default_collate)(examples)

    def stream(
        self,
        requests: Iterable[BatchRequest],
        processes: int,
        pin: bool = False,
        report: EventSink = ignore,
    ) -> Generator[Any, None, None]:
        """The batches in order, prefetched by `processes` loader workers if that is not 0."""
        tensors = self.dataset.tensors if isinstance(self.dataset, TensorDataset) else ()
        if not processes or not all(tensor.is_cpu for tensor in tensors):  # forks cannot use CUDA
            yield from map(self.__getitem__, requests)
        else:
            yield from prefetched(self, requests, processes, pin, report)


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
