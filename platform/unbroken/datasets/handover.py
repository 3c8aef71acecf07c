"""Handing batches from loader workers to their parent, in shared memory that is used again.

torch makes new shared memory for each tensor, and sends it over a new connection. That takes a
millisecond a tensor, and a page fault for every 4 kB. What fits no slot still goes that way.
"""

import contextlib
import io
import mmap
import pickle
import sys
import weakref
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unbroken import torch_private
from unbroken.errors import InputError

Slot = tuple[int, int]  # the id of its Slots, and its number there

_SLOT_BYTES = 2**28  # only the pages that are written take memory
_SPARE_SLOTS = 2  # for the batches that are in use
_LEAST_LENT = 2**20  # a smaller storage is copied, so that keeping labels does not keep a slot
_ALIGNMENT = 64  # torch's own, which kernels heed

_all_slots: "weakref.WeakValueDictionary[int, Slots]" = weakref.WeakValueDictionary()


class Slots:
    """Make them before the workers are forked. Only the parent takes them and gives them back."""

    def __init__(self, under_way: int) -> None:
        self.memory: list[mmap.mmap] = []
        with contextlib.suppress(OSError):  # as under ulimit -v
            count = under_way + _SPARE_SLOTS if sys.platform == "linux" else 0
            self.memory = [mmap.mmap(-1, _SLOT_BYTES) for _ in range(count)]
        self.free = list(range(len(self.memory)))
        _all_slots[id(self)] = self

    def take(self) -> Slot | None:
        return (id(self), self.free.pop()) if self.free else None


@dataclass
class Parcel:
    """A batch whose storages, and then whose pickle, lie in these `spans` of a slot."""

    slot: Slot | None
    spans: list[tuple[int, int]]
    pickled: bytes | None  # if there was no room for it

    def opened(self, pin: bool = False) -> Any:
        """Large tensors stay in the slot, if another is free for the next batch."""
        if self.slot is None:
            return _Unpickler(self.pickled, []).load()
        slots, number = _all_slots[self.slot[0]], self.slot[1]
        memory, may_lend = np.frombuffer(slots.memory[number], np.uint8), slots.free and not pin
        weakref.finalize(memory, slots.free.append, number)  # once no tensor needs it
        parts = [memory[start:stop] for start, stop in self.spans]
        pickled = self.pickled or parts.pop()
        storages = [
            torch.from_numpy(part) if may_lend and len(part) >= _LEAST_LENT else _copied(part, pin)
            for part in parts
        ]
        return _Unpickler(pickled, storages).load()

    def pin_memory(self) -> Any:
        """DataLoader calls this on a thread of its own."""
        return torch_private.pinned(self.opened(pin=True))


def _copied(part: np.ndarray, pin: bool) -> Tensor:
    copy = torch.empty(len(part), dtype=torch.uint8, device="cpu", pin_memory=pin)
    copy.numpy()[:] = part
    return copy


def packed(batch: Any, slot: Slot | None) -> Parcel:
    """A loader worker drops a batch that it cannot pickle, and training would wait for ever."""
    memory = _all_slots[slot[0]].memory[slot[1]] if slot else bytearray()
    pickler = _Pickler(file := io.BytesIO(), memory)
    try:
        pickler.dump(batch)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(
            f"A loader worker cannot send this batch: {error}. "
            "Define its class at the top of an importable module, or set loader_workers=0."
        ) from None
    return Parcel(slot, pickler.spans, None if pickler.put(file.getbuffer()) else file.getvalue())


class _Pickler(ForkingPickler):
    """Whole storages are copied, so that views keep their strides and what they share."""

    def __init__(self, file: io.BytesIO, memory: mmap.mmap | bytearray) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._memory = memory
        self.spans: list[tuple[int, int]] = []
        # By address. A storage is held, or a temporary one could leave its address to another.
        self._known: dict[tuple[int, int], tuple[int, torch.UntypedStorage]] = {}

    def put(self, part: memoryview) -> bool:
        """False if there is no room."""
        start = -(-self.spans[-1][1] // _ALIGNMENT) * _ALIGNMENT if self.spans else 0
        if has_room := (stop := start + len(part)) <= len(self._memory):
            self._memory[start:stop] = part
            self.spans.append((start, stop))
        return has_room

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not Tensor or not _is_plain(value):
            return None
        storage = value.untyped_storage()
        if (place := (storage.data_ptr(), storage.nbytes())) not in self._known:
            whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
            # A view may be of a whole data set.
            if storage.nbytes() > 4 * value.nbytes or not self.put(whole.numpy().data):
                return None
            self._known[place] = len(self.spans) - 1, storage
        view = value.storage_offset(), tuple(value.shape), value.stride()
        return self._known[place][0], value.dtype, *view


def _is_plain(tensor: Tensor) -> bool:
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    is_dense = tensor.is_cpu and tensor.layout == torch.strided
    return is_dense and not (is_special or tensor.requires_grad) and tensor.numel() > 0


class _Unpickler(pickle.Unpickler):
    """For what one of this process's own workers has written."""

    def __init__(self, pickled: Any, storages: list[Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._storages = storages

    def persistent_load(self, saved: Any) -> Tensor:
        number, dtype, *view = saved
        storage = self._storages[number].untyped_storage()
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *view)
