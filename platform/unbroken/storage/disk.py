"""A folder on a local or shared file system.

This uses the operating system directly, because pyarrow.fs has no fsync and no locks.
"""

import contextlib
import errno
import fcntl
import mmap
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from unbroken.storage.folder import UNFINISHED, Content, Entry, Folder, Log, Stamp
from unbroken.storage.location import Location
from unbroken.storage.segmented_log import SegmentedLog, segments_folder

_NOT_SUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EINVAL)
_BLOCK = 4 * 2**20
_DIRECT = getattr(os, "O_DIRECT", 0)
_lock_descriptors: set[int] = set()


def _drop_inherited_locks() -> None:
    # A forked loader worker outlives a killed parent by seconds, and would keep the run locked.
    while _lock_descriptors:
        os.close(_lock_descriptors.pop())


os.register_at_fork(after_in_child=_drop_inherited_locks)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _NOT_SUPPORTED:  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def _read(path: Path, start: int, stop: int | None) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(None if stop is None else max(stop - start, 0))


def _make_folder(path: Path, anchor: Path | None) -> None:
    if not path.is_dir():
        if anchor and not anchor.is_dir():
            raise FileNotFoundError(errno.ENOENT, "the folder is gone", str(anchor.parent))
        _make_folder(path.parent, anchor)
        path.mkdir(exist_ok=True)
        _sync(path.parent)


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns  # `cp -p` changes only ctime


def _walk(
    path: Path, prefix: str, skip: Callable[[str], bool], above: tuple[Path, ...]
) -> Iterator[tuple[str, Stamp]]:
    if (real := path.resolve()) in above:
        raise OSError(errno.ELOOP, "it links to a folder above it", str(path))
    with os.scandir(path) as found:
        for entry in found:
            if skip(entry.name):
                continue
            try:
                if entry.is_dir():
                    yield from _walk(Path(entry), f"{prefix}{entry.name}/", skip, (*above, real))
                else:
                    yield prefix + entry.name, _stamp(entry.stat())
            except FileNotFoundError as error:  # a live run may have just renamed it
                if os.path.lexists(error.filename):  # a link that leads nowhere
                    raise


class DiskLog(Log):
    def __init__(self, path: Path, anchor: Path | None) -> None:
        self._path = path
        self._anchor = anchor

    def size(self) -> int:
        return self._path.stat().st_size if self._path.exists() else 0

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        return _read(self._path, start, stop) if self._path.exists() else b""

    def append(self, offset: int, data: bytes) -> None:
        _make_folder(self._path.parent, self._anchor)
        with self._path.open("ab") as file:
            if file.tell() > offset:  # an earlier try got part of the way
                file.truncate(offset)
            file.write(data)

    def truncate(self, size: int) -> None:
        if self.size() > size:
            os.truncate(self._path, size)

    def replace(self, blocks: Iterable[bytes]) -> None:
        DiskFolder(self._path.parent, self._anchor).write_blocks(self._path.name, blocks)

    def sync(self) -> None:
        if self._path.exists():
            _sync(self._path)
            _sync(self._path.parent)

    def compact(self) -> None:
        """On a disk, the log is always one file."""

    def is_compact(self) -> bool:
        return True

    def stranded(self) -> list[str]:
        return []


class DiskFolder(Folder):
    moves_atomically = True

    def __init__(self, path: Path, anchor: Path | None = None) -> None:
        self.path = path
        self._anchor = anchor
        self.location = Location(str(path))

    def child(self, name: str) -> Folder:
        return DiskFolder(self.path / name, self._anchor)

    def anchor(self, name: str | None) -> None:
        self._anchor = None if name is None else self.path / name

    def list(self, name: str = "") -> dict[str, Entry]:
        entries = {}
        with contextlib.suppress(FileNotFoundError), os.scandir(self.path / name) as found:
            for entry in found:
                try:
                    entries[entry.name] = Entry(entry.stat().st_size, entry.is_dir())
                except OSError as error:
                    # A live run may have just renamed it, or it is a link that leads nowhere.
                    if error.errno not in (errno.ENOENT, errno.ELOOP, errno.ENOTDIR):
                        raise
        return entries

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        return _read(self.path / name, start, stop)

    def open(self, name: str) -> IO[bytes]:
        return (self.path / name).open("rb")

    def stamp(self, name: str) -> Stamp | None:
        path = self.path / name
        return _stamp(path.stat()) if path.is_file() else None

    def walk(self, skip: Callable[[str], bool], flat: bool = False) -> dict[str, Stamp]:
        def skips(name: str) -> bool:
            return skip(name) or (flat and (self.path / name).is_dir())

        return dict(_walk(self.path, "", skips, ())) if self.path.is_dir() else {}

    def write(self, name: str, content: Content, cached: bool = True) -> None:
        target = self.path / name
        _make_folder(target.parent, self._anchor)
        draft = target.with_name(f"{UNFINISHED}-{secrets.token_hex(4)}")
        try:
            with draft.open("wb") as file:
                sink = file if cached else UncachedSink(file.fileno())
                if isinstance(content, bytes):
                    sink.write(content)
                else:
                    content(sink)
                sink.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise
        _sync(target.parent)

    def copy(self, name: str, source: Folder, source_name: str) -> None:
        """As a hard link where there are any, which takes neither time nor space."""
        _make_folder((target := self.path / name).parent, self._anchor)
        with contextlib.suppress(OSError):
            if isinstance(source, DiskFolder):
                target.hardlink_to(source.path / source_name)
                _sync(target.parent)
                return
        super().copy(name, source, source_name)

    def delete(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def delete_folder(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.path / name)

    def move(self, source: str, target: str) -> None:
        _make_folder((self.path / target).parent, self._anchor)
        (self.path / source).rename(self.path / target)
        _sync((self.path / target).parent)

    def log(self, name: str) -> Log:
        if (self.path / segments_folder(name)).is_dir():  # it was copied from a bucket
            return SegmentedLog(self, name)
        return DiskLog(self.path / name, self._anchor)

    @contextlib.contextmanager
    def lock(self, name: str, timeout: float) -> Iterator[bool]:
        _make_folder((self.path / name).parent, self._anchor)
        descriptor = os.open(self.path / name, os.O_RDWR | os.O_CREAT, 0o666)
        _lock_descriptors.add(descriptor)
        try:
            yield _take_lock(descriptor, time.monotonic() + timeout)
        finally:
            with contextlib.suppress(OSError):  # a fork may hold a copy of the descriptor
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            _lock_descriptors.discard(descriptor)
            os.close(descriptor)


def _take_lock(descriptor: int, deadline: float) -> bool:
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise TimeoutError("another process holds the run's lock") from None
            time.sleep(0.002)
        except OSError as error:
            if error.errno not in (*_NOT_SUPPORTED, errno.ENOLCK):
                raise
            return False
        else:
            return True


class UncachedSink:
    """Writes whole blocks past the page cache, where the file system allows.

    Filling the cache takes several times the CPU of the copy itself, and evicts the training data.
    """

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
