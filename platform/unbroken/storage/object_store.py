"""A folder in an object store, through pyarrow.fs."""

import contextlib
import errno
import functools
import io
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, TypeVar

import pyarrow
import pyarrow.fs

from unbroken.credentials import is_credential
from unbroken.errors import InputError
from unbroken.storage.folder import Content, Entry, Folder, Log, Stamp
from unbroken.storage.location import Location
from unbroken.storage.segmented_log import SegmentedLog

T = TypeVar("T")
R = TypeVar("R")

SCHEMES = ("s3", "gs", "gcs")
RETRY_WAITS = (0.2, 0.5, 1.0, 2.0, 4.0)
_READ_AHEAD = 2**20  # bytes; each read is a request
_REQUESTS_AT_ONCE = 24
_MOST_KEPT_OPEN = 4096  # files
UPLOAD_BUFFER_BYTES = 256 * 2**20
_PERMANENT = re.compile(
    "ACCESS_DENIED|NO_SUCH_BUCKET|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT"
    "|PERMISSION_DENIED|UNAUTHENTICATED"
)
_REPLACED = "the file was replaced or deleted while it was read"


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    """On GCS, a stream whose request failed counts as closed, and using it is a ValueError."""
    try:
        yield
    except MemoryError:
        raise
    except (ValueError, pyarrow.ArrowException) as error:
        raise OSError(f"the transfer broke off ({error})") from error


def _retried(operation: Callable[[], T]) -> T:
    for wait in RETRY_WAITS:
        try:
            with _as_os_errors():
                return operation()
        except OSError as error:
            if isinstance(error, FileNotFoundError) or _PERMANENT.search(str(error)):
                raise
            time.sleep(wait)
    with _as_os_errors():
        return operation()


def _connect(location: Location) -> tuple[pyarrow.fs.FileSystem, str]:
    address, query = location.address, location.query
    scheme = address.partition("://")[0]
    if scheme not in SCHEMES:
        raise InputError(f"{scheme}:// is not supported. Give a path, s3://... or gs://...")
    if is_credential("", f"{scheme}://?{query}"):
        raise InputError(
            f"{location.without_query()} is given with credentials after its `?`. Leave them out, "
            "and pass them in the environment, where the cloud's own tools look for them."
        )
    # S3 then sends a small file in one request, not three. GCS would retry for 15 minutes.
    extra = "allow_delayed_open=true" if scheme == "s3" else "retry_limit_seconds=15"
    if extra.partition("=")[0] not in query:
        query = f"{query}&{extra}" if query else extra
    host_end = address.find("/", max(address.rfind("@"), len(scheme) + 3))
    bucket_uri, key = (address, "") if host_end < 0 else (address[:host_end], address[host_end:])
    try:
        # The key stays out of the URI, where its spaces and accents would need escapes.
        filesystem, bucket = pyarrow.fs.FileSystem.from_uri(f"{bucket_uri}?{query}")
    except (pyarrow.ArrowException, OSError) as error:
        reason = (
            "it is not a valid URI" if "@" in os.fspath(location) and "://" in str(error) else error
        )
        raise InputError(f"Cannot open {location}: {reason}") from None
    return filesystem, (bucket + key).rstrip("/")


def _stamp(info: pyarrow.fs.FileInfo) -> Stamp:
    return info.size, info.mtime_ns or 0


def _read_range(file: pyarrow.NativeFile, start: int, most: int) -> bytes:
    """Never asks for a range that starts at the end, which GCS refuses."""
    count = min(most, file.size() - start)
    try:
        data = file.read_at(count, start) if count > 0 else b""
    except FileNotFoundError:  # on GCS, only the version that was opened is gone
        raise OSError(_REPLACED) from None
    if len(data) < count:
        raise OSError(_REPLACED)
    return data


class _RetriedReader(io.RawIOBase):
    """Keeps its own position, because on GCS each seek starts a download."""

    def __init__(self, file: pyarrow.NativeFile) -> None:
        self._file = file
        self._size: int = file.size()
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        if origin + offset < 0:
            raise OSError(errno.EINVAL, "cannot seek before the start of a file")
        self._position = origin + offset
        return self._position

    def readall(self) -> bytes:
        return self._take(self._size)

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _take(self, most: int) -> bytes:
        data = _retried(lambda: _read_range(self._file, self._position, most))
        self._position += len(data)
        return data

    def close(self) -> None:
        self._file.close()
        super().close()


class _Upload:
    """Arrow sends a file's parts to S3 in the background, and would queue all of it in memory."""

    def __init__(self, stream: pyarrow.NativeFile) -> None:
        self._stream = stream
        self._room = UPLOAD_BUFFER_BYTES

    def write(self, data: bytes) -> None:
        rest = memoryview(data).cast("B")
        with _as_os_errors():
            while rest:
                count = self._stream.write(rest[: self._room])
                rest, self._room = rest[count:], self._room - count
                if not self._room:
                    self._stream.flush()  # waits for the parts that are under way
                    self._room = UPLOAD_BUFFER_BYTES


class ObjectFolder(Folder):
    moves_atomically = False

    def __init__(self, location: Location) -> None:
        self.location = location
        self._filesystem, self._root = _connect(location)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    def child(self, name: str) -> Folder:
        return ObjectFolder(self.location.child(name))

    def anchor(self, name: str | None) -> None:
        """An object store has no folders to create."""

    def list(self, name: str = "") -> dict[str, Entry]:
        # On GCS, Arrow's flat listing leaves out the folders that have no marker object.
        entries = {}
        for path, info in self._find(name, recursive=self._filesystem.type_name == "gcs").items():
            child, slash, _ = path.partition("/")
            is_folder = bool(slash) or not info.is_file
            entries[child] = Entry(0 if is_folder else info.size, is_folder)
        return entries

    def _find(self, name: str, recursive: bool) -> dict[str, pyarrow.fs.FileInfo]:
        """The entries of a sub-folder, by their paths relative to it."""
        base = self._path(name)
        selector = pyarrow.fs.FileSelector(base, allow_not_found=True, recursive=recursive)
        found = _retried(lambda: self._filesystem.get_file_info(selector))
        return {info.path[len(base) + 1 :]: info for info in found}

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        def download() -> bytes:
            with self._filesystem.open_input_file(self._path(name)) as file:
                return _read_range(file, start, file.size() if stop is None else stop - start)

        return _retried(download)

    def read_part(self, name: str, start: int, stop: int) -> bytes:
        with contextlib.suppress(OSError), _as_os_errors():
            if len(part := _read_range(self._kept_open(name), start, stop - start)) == stop - start:
                return part
        self._kept_open.cache_clear()  # the file may have been replaced
        return self.read(name, start, stop)  # which retries, and tells a missing file from a fault

    @functools.cached_property
    def _kept_open(self) -> Any:
        """Opening a file takes a request. On GCS none is kept, since each holds a connection."""
        filesystem, root = self._filesystem, self._root
        kept = functools.lru_cache(_MOST_KEPT_OPEN if filesystem.type_name == "s3" else 0)
        return kept(lambda name: filesystem.open_input_file(f"{root}/{name}"))

    def open(self, name: str) -> IO[bytes]:
        raw = _retried(lambda: _RetriedReader(self._filesystem.open_input_file(self._path(name))))
        return io.BufferedReader(raw, _READ_AHEAD)

    def stamp(self, name: str) -> Stamp | None:
        info = _retried(lambda: self._filesystem.get_file_info(self._path(name)))
        return _stamp(info) if info.is_file else None

    def walk(self, skip: Callable[[str], bool], flat: bool = False) -> dict[str, Stamp]:
        found = self._find("", recursive=not flat)
        files = {path: _stamp(info) for path, info in found.items() if info.is_file}
        return {name: stamp for name, stamp in files.items() if not any(map(skip, name.split("/")))}

    def write(self, name: str, content: Content, cached: bool = True) -> None:
        def upload() -> None:
            with self._filesystem.open_output_stream(self._path(name), compression=None) as stream:
                if isinstance(content, bytes):
                    _Upload(stream).write(content)
                else:
                    content(_Upload(stream))

        _retried(upload)

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            _retried(lambda: self._filesystem.delete_file(self._path(name)))

    def delete_folder(self, name: str) -> None:
        def delete_if_present() -> None:  # on GCS, a missing folder is a plain OSError
            if (
                self._filesystem.get_file_info(self._path(name)).type
                != pyarrow.fs.FileType.NotFound
            ):
                self._filesystem.delete_dir(self._path(name))

        with contextlib.suppress(FileNotFoundError):
            _retried(delete_if_present)

    def move(self, source: str, target: str) -> None:
        for name in self.child(source).walk(lambda _: False):  # S3's own copy stops at 5 GB
            self.write(f"{target}/{name}", self.read(f"{source}/{name}"))
        self.delete_folder(source)

    def each(self, request: Callable[[T], R], items: Sequence[T]) -> Sequence[R]:
        if len(items) < 2:
            return super().each(request, items)
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "unbroken-storage") as pool:
            return list(pool.map(request, items))

    def log(self, name: str) -> Log:
        return SegmentedLog(self, name)

    def lock(self, name: str, timeout: float) -> contextlib.AbstractContextManager[bool]:
        return contextlib.nullcontext(False)
