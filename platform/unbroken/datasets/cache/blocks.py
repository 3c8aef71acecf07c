"""The entries of fetched blocks, which the node's processes share and which have a size limit.

An entry is named by its block's checksum, and has a row for each example. One that a power cut or
a disk has damaged is simply fetched again.

Files are added and evicted under one lock. `usage` is raised before a file is written, so a kill
can only leave it too high, and it is counted anew before anything is evicted.
"""

import collections
import contextlib
import errno
import fcntl
import functools
import math
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

import xxhash

from unbroken.datasets.cache.entries import Found, find
from unbroken.datasets.cache.folder import BLOCKS, VARIABLE, own_folder, using_cache
from unbroken.errors import InputError
from unbroken.storage.disk import DiskFolder
from unbroken.storage.folder import UNFINISHED

LIMIT_VARIABLE = "UNBROKEN_CACHE_GB"
FETCHING_THREADS = 32  # they mostly wait for the storage
MOST_BYTES_UNDER_WAY = 2**27  # or two blocks. Each takes several times its size in memory.

_DEFAULT_SHARE, _DEFAULT_MOST = 0.25, 100e9  # of the disk's free space, and in bytes
_EVICTED_AT_ONCE = 0.05  # of the limit, since each eviction lists the whole cache


def node_cache() -> "BlockCache":
    return _cache_of(os.getpid(), *map(os.environ.get, (VARIABLE, LIMIT_VARIABLE)))


@functools.cache
def _cache_of(process: int, folder: str | None, limit: str | None) -> "BlockCache":
    """One for each process, since a fork inherits neither pins nor threads."""
    try:
        most = float(limit) * 1e9 if limit else None
    except ValueError:
        most = math.nan
    if most is not None and not 0 < most < math.inf:
        raise InputError(f"{LIMIT_VARIABLE}={limit}: it should be gigabytes, such as 50 or 0.5.")
    return BlockCache(own_folder(BLOCKS), most)


class BlockCache:
    def __init__(self, path: Path, limit: float | None) -> None:
        self._folder, self._files = DiskFolder(path), f"{path}/blocks/"
        self._usage = path / "usage"
        self._pinned: collections.Counter[str] = collections.Counter()
        self._pinning = threading.Lock()
        self._writing = threading.Lock()  # so that only one thread polls for the folder's lock
        with self._errors():
            (path / "blocks").mkdir(parents=True, exist_ok=True)
            # A pin is a shared lock on one byte of this file, so it ends with its process.
            self._pins = os.open(path / "pins", os.O_RDWR | os.O_CREAT, 0o666)
            room = shutil.disk_usage(path).free + (self._recorded_usage() or 0)
        self.limit = limit or min(_DEFAULT_SHARE * room, _DEFAULT_MOST)

    def has(self, key: str) -> bool:
        return os.access(self._files + key, os.F_OK)

    def read(self, key: str, row: int) -> Found | None:
        """None if the block is absent or damaged."""
        try:
            file = os.open(self._files + key, os.O_RDONLY)
        except OSError:
            return None
        try:
            return find(functools.partial(os.pread, file), os.lseek(file, 0, os.SEEK_END), row)
        except OSError:
            return None
        finally:
            os.close(file)

    def downloading(self, key: str) -> contextlib.AbstractContextManager[object]:
        """Held while a block is fetched, so that the node's other processes wait for that copy."""
        return self._locked(f"locks/{key[:3]}")

    def pin(self, key: str) -> None:
        with self._pinning:
            self._pinned[key] += 1
            self._lock_pin(key, fcntl.LOCK_SH)

    def unpin(self, key: str) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._files + key)  # the least recently used is evicted first
        with self._pinning:
            self._pinned[key] -= 1
            if not self._pinned[key]:
                del self._pinned[key]
                self._lock_pin(key, fcntl.LOCK_UN)

    def put(self, key: str, entry: bytes, is_urgent: bool) -> bool:
        """False if there is no room. Only an urgent block may evict pinned ones to make some."""
        if len(entry) > self.limit:
            raise InputError(
                f"A block of the shards takes {len(entry) / 1e6:,.1f} MB, and the cache may hold "
                f"{self.limit / 1e6:,.1f} MB. Raise {LIMIT_VARIABLE}, or use smaller row groups."
            )
        has_room = True  # if the cache is deleted meanwhile, readers fetch the block again
        with (
            self._writing,
            self._locked("lock"),
            self._errors(),
            contextlib.suppress(FileNotFoundError),
        ):
            if not os.access(self._files, os.F_OK):
                Path(self._files).mkdir(parents=True, exist_ok=True)
            usage = self._recorded_usage()
            if usage is None or usage + len(entry) > self.limit:
                usage = self._evict_for(len(entry), is_urgent)
            has_room = usage + len(entry) <= self.limit
            self._record_usage(usage + has_room * len(entry))
            if has_room:
                draft = Path(f"{self._files}{UNFINISHED}-{os.getpid()}-{key}")
                draft.write_bytes(entry)
                draft.replace(self._files + key)
        return has_room

    def _evict_for(self, size: int, is_urgent: bool) -> int:
        """Returns the bytes that are left."""
        self._folder.clear_unfinished("blocks")
        stamps = self._folder.child("blocks").walk(lambda name: False)
        sizes = {key: stamps[key][0] for key in sorted(stamps, key=lambda key: stamps[key][1])}
        usage, pinned = sum(sizes.values()), []
        if usage + size <= self.limit:
            return usage
        for key in sizes:
            if usage + size <= (1 - _EVICTED_AT_ONCE) * self.limit:
                break
            if self._is_pinned(key):
                pinned.append(key)
            else:
                usage -= self._delete(key, sizes)
        while is_urgent and usage + size > self.limit:
            usage -= self._delete(pinned.pop(), sizes)  # the one fetched last is needed last
        return usage

    def _delete(self, key: str, sizes: dict[str, int]) -> int:
        Path(self._files + key).unlink(missing_ok=True)
        return sizes[key]

    def _is_pinned(self, key: str) -> bool:
        with self._pinning:  # a process's own locks never stand in its way
            if key in self._pinned or not self._lock_pin(key, fcntl.LOCK_EX | fcntl.LOCK_NB):
                return True
            self._lock_pin(key, fcntl.LOCK_UN)
        return False

    def _lock_pin(self, key: str, how: int) -> bool:
        """False if another process has pinned it. Without locks, only pins of this one count."""
        try:
            fcntl.lockf(self._pins, how, 1, xxhash.xxh3_64_intdigest(key.encode()) >> 2)
        except OSError as error:
            return error.errno not in (errno.EAGAIN, errno.EACCES)
        return True

    def _recorded_usage(self) -> int | None:
        with contextlib.suppress(FileNotFoundError, ValueError):
            return int(self._usage.read_text())
        return None

    def _record_usage(self, usage: int) -> None:
        """In place, since ext4 flushes a file that is truncated and written again."""
        with os.fdopen(os.open(self._usage, os.O_WRONLY | os.O_CREAT, 0o666), "w") as file:
            file.write(f"{usage:20d}")

    @contextlib.contextmanager
    def _locked(self, name: str) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with self._errors(), contextlib.suppress(FileNotFoundError):  # it is being deleted
                if not os.access(self._files, os.F_OK):  # it was deleted
                    self._folder.path.mkdir(0o700, parents=True, exist_ok=True)
                stack.enter_context(self._folder.lock(name, math.inf))
            yield

    def _errors(self) -> contextlib.AbstractContextManager[None]:
        return using_cache(f"{LIMIT_VARIABLE} limits the room that fetched blocks take.")
