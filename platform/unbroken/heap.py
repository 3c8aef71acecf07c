"""Having glibc keep the memory that one step frees for the next, as CUDA's allocator does.

By default it returns the free end of its heap to the kernel. Each step then page-faults its
gradients and activations in again.
"""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator

_MB = 2**20
# By the variable with which a user would set it: mallopt's number, the value for a training, and
# the value afterwards. Once any is set glibc stops adapting them, so those are where it would end.
_PARAMETERS = {
    "MALLOC_TRIM_THRESHOLD_": (-1, 1024 * _MB, 64 * _MB),
    "MALLOC_TOP_PAD_": (-2, 64 * _MB, _MB // 8),  # a thread's heaps, as on Ray, heed only this
    "MALLOC_MMAP_THRESHOLD_": (-3, 32 * _MB, 32 * _MB),  # larger tensors are never kept
}


@contextlib.contextmanager
def freed_memory_kept() -> Iterator[None]:
    """Does nothing with another C library, or where the user has tuned glibc's allocator."""
    is_tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if is_tuned or _PARAMETERS.keys() & os.environ.keys() or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for number, value, _ in _PARAMETERS.values():
        libc.mallopt(number, value)
    try:
        yield
    finally:
        for number, _, value in _PARAMETERS.values():
            libc.mallopt(number, value)
