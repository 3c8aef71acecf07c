"""Writing a large file past the page cache.

Filling the cache takes several times the CPU of the copy itself, and pushes out the training data.
"""

import errno
import fcntl
import mmap
import os

_BLOCK = 4 * 2**20
_DIRECT = getattr(os, "O_DIRECT", 0)


class UncachedSink:
    """Whole blocks go straight to the device, where the file system allows. The rest is cached."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        self._block = memoryview(mmap.mmap(-1, _BLOCK))  # starts on a page, as direct writes must
        self._filled = 0
        self._may_go_direct = True

    def write(self, data: bytes) -> None:
        rest = memoryview(data).cast("B")
        while rest:
            count = min(len(rest), _BLOCK - self._filled)
            self._block[self._filled : self._filled + count] = rest[:count]
            self._filled, rest = self._filled + count, rest[count:]
            if self._filled == _BLOCK:
                self.flush()

    def flush(self) -> None:
        unwritten, self._filled = self._block[: self._filled], 0
        while unwritten:
            direct = self._may_go_direct and len(unwritten) == _BLOCK
            try:
                fcntl.fcntl(self._descriptor, fcntl.F_SETFL, self._flags | _DIRECT * direct)
                unwritten = unwritten[os.write(self._descriptor, unwritten) :]
            except OSError as error:
                if not (direct and error.errno == errno.EINVAL):
                    raise
                self._may_go_direct = False
