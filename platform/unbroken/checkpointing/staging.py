"""Copying live state into reused host memory. Training waits for this part of a save."""

import sys
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unbroken import torch_private
from unbroken.checkpointing.rows import Rows
from unbroken.errors import InputError

_PLAIN = (type(None), bool, int, float, complex, bytes, torch.dtype, torch.device, torch.Size)
_SMALLEST_SLAB = 2**24
_ALIGNMENT = 512


class Staging:
    """A copy is valid until the next is made, and always opens with `weights_only=True`."""

    def __init__(self) -> None:
        self._reusable: dict[str, Tensor] = {}
        self._pinned = PinnedMemory()

    def copy(self, parts: Mapping[str, Any]) -> dict[str, Any]:
        self._used: dict[str, Tensor] = {}
        self._by_identity: dict[tuple[Any, ...], Tensor] = {}
        self._devices: set[torch.device] = set()
        copies = {name: self._copy(state, name) for name, state in parts.items()}
        for device in self._devices:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
        self._reusable = self._used
        return copies

    def _copy(self, value: Any, path: str) -> Any:
        if isinstance(value, Tensor):
            return self._copy_tensor(value.detach(), path)
        if isinstance(value, Rows):
            return Rows(self._copy_tensor(value.values.detach(), path), value.start, value.length)
        if isinstance(value, np.float64 | np.int64 | np.bool_):  # converts exactly
            return self._copy(value.item(), path)
        if type(value) is str:
            # pickle shares strings by identity, so intern them to give equal states equal files.
            return sys.intern(value)
        if type(value) in _PLAIN:
            return value
        if isinstance(value, Mapping):
            return self._copy_mapping(value, path)
        if type(value) in (list, tuple, set):
            return type(value)(self._copy(item, f"{path}[{i}]") for i, item in enumerate(value))
        raise InputError(
            f"Cannot save {path}, of type {type(value).__name__}. Checkpoints load without running "
            "code, so they hold only tensors, numbers, text, and lists and dicts of those."
        )

    def _copy_mapping(self, value: Mapping[Any, Any], path: str) -> dict[Any, Any]:
        items = {self._copy(k, path): self._copy(v, f"{path}[{k!r}]") for k, v in value.items()}
        if isinstance(value, Counter):  # MultiStepLR's milestones
            return Counter(items)
        if not isinstance(value, OrderedDict):
            return items
        ordered = OrderedDict(items)
        if (versions := torch_private.layer_versions(value)) is not None:
            torch_private.set_layer_versions(ordered, self._copy(versions, path))
        return ordered

    def _copy_tensor(self, tensor: Tensor, path: str) -> Tensor:
        if tensor.layout != torch.strided:
            return tensor.to("cpu", copy=True)
        identity = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if identity in self._by_identity:  # tied weights stay tied
            return self._by_identity[identity]
        target = self._reusable.get(path)
        if target is None or (target.shape, target.dtype) != (tensor.shape, tensor.dtype):
            target = self._allocate(tensor)
        target.copy_(tensor, non_blocking=tensor.is_cuda)
        self._devices.add(tensor.device)
        self._used[path] = self._by_identity[identity] = target
        return target

    def _allocate(self, like: Tensor) -> Tensor:
        if like.is_cuda and type(like) is Tensor and not like.is_quantized:
            return self._pinned.empty_like(like)
        return torch.empty_like(like, device="cpu")


class PinnedMemory:
    """Page-locked host memory, which a GPU can copy into at full speed.

    torch rounds each pinned allocation up to a power of two, which can double a checkpoint. So
    tensors are cut from slabs of such sizes. A slab is freed when its last tensor is.
    """

    def __init__(self) -> None:
        self._allocated = 0
        self._free = torch.UntypedStorage()

    def empty_like(self, tensor: Tensor) -> Tensor:
        """The result has its own storage, because torch.save writes a tensor's whole storage."""
        size = tensor.nbytes
        if not size:
            return torch.empty_like(tensor, device="cpu")
        space = self._free if size <= len(self._free) else self._new_slab(size)
        rest = space[min(-(-size // _ALIGNMENT) * _ALIGNMENT, len(space)) :]
        if space is self._free or len(rest) > len(self._free):
            self._free = rest
        strides = torch.empty_like(tensor, device="meta").stride()
        empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return empty.set_(space[:size], 0, tensor.shape, strides)

    def _new_slab(self, least: int) -> torch.UntypedStorage:
        # Slabs grow with the total, so that many tensors fit in each and little is left over.
        size = 1 << (max(least, self._allocated // 8, _SMALLEST_SLAB) - 1).bit_length()
        self._allocated += size
        return allocate_pinned(size).untyped_storage()


def allocate_pinned(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
