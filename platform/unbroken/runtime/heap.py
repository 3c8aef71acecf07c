"""Telling glibc what to do with the memory of freed CPU tensors."""

import contextlib
import ctypes
import math
import os
import platform
from collections.abc import Iterator, Sequence

import numpy as np
import psutil
import torch

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_MB = 2**20
# By the variable with which a user would set it: mallopt's number, the value for a training, and
# the value afterwards. Once any is set glibc stops adapting them, so those are where it would end.
_PARAMETERS = {
    "MALLOC_TRIM_THRESHOLD_": (-1, 1024 * _MB, 64 * _MB),
    "MALLOC_TOP_PAD_": (-2, 64 * _MB, _MB // 8),  # a thread's heaps, as on Ray, heed only this
    "MALLOC_MMAP_THRESHOLD_": (-3, 32 * _MB, 32 * _MB),  # larger tensors are never kept
}


def keep_freed_memory() -> bool:
    """Keep what one step frees for the next, as CUDA's allocator does.

    By default glibc returns the free end of its heap to the kernel, so each step page-faults its
    gradients and activations in again. Returns False, and leaves it, if the user has tuned it.
    """
    is_tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if is_tuned or _PARAMETERS.keys() & os.environ.keys() or not _GLIBC:
        return False
    for number, value, _ in _PARAMETERS.values():
        _GLIBC.mallopt(number, value)
    return True


@contextlib.contextmanager
def freed_memory_kept() -> Iterator[None]:
    if not (_GLIBC and keep_freed_memory()):
        yield
        return
    try:
        yield
    finally:
        for number, _, value in _PARAMETERS.values():
            _GLIBC.mallopt(number, value)


def trim() -> None:
    """Return the pages of the heap's holes to the kernel.

    glibc cannot put an aligned block into a hole of exactly its size. So a process that keeps
    freeing and allocating tensors of one size fills up with holes, several times the model's size.
    """
    if _GLIBC:
        _GLIBC.malloc_trim(0)


class Trimmer:
    """Keeps the process within `slack` bytes of the most memory that it has had in use."""

    def __init__(self) -> None:
        self.slack = 0  # for never
        self._limit, self._process = 0, psutil.Process()

    def trim_if_grown(self) -> None:
        if self.slack and self._process.memory_info().rss > self._limit:
            trim()
            self._limit = max(self._limit, self._process.memory_info().rss + self.slack)


def unaligned_empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """It fits into any hole of its size. Use it only to copy through, as kernels heed alignment."""
    if device.type != "cpu" or not (count := math.prod(shape)):
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.empty(count * dtype.itemsize, np.uint8)).view(dtype).view(shape)
