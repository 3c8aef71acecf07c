"""A folder in an object store, through pyarrow.fs."""

import contextlib
import io
import re
import time
from collections.abc import Callable
from typing import IO, Any, TypeVar

import pyarrow
import pyarrow.fs

from unbroken.errors import InputError
from unbroken.storage.folder import Content, Entry, Folder, Log, Stamp
from unbroken.storage.segmented_log import SegmentedLog
from unbroken.storage.uris import without_credentials

T = TypeVar("T")

SCHEMES = ("s3", "gs", "gcs")
RETRY_WAITS = (0.2, 0.5, 1.0, 2.0, 4.0)
_READ_AHEAD = 2**20  # bytes; each read is a request
_PERMANENT = re.compile(
    "ACCESS_DENIED|NO_SUCH_BUCKET|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT|PERMISSION_DENIED"
)


def _retried(operation: Callable[[], T]) -> T:
    for wait in RETRY_WAITS:
        try:
            return operation()
        except OSError as error:
            if isinstance(error, FileNotFoundError) or _PERMANENT.search(str(error)):
                raise
            time.sleep(wait)
    return operation()


def _connect(uri: str) -> tuple[pyarrow.fs.FileSystem, str]:
    scheme = uri.partition("://")[0]
    if scheme not in SCHEMES:
        raise InputError(f"{scheme}:// is not supported. Give a path, s3://... or gs://...")
    address, _, query = uri.partition("?")
    # One request for a small file, not three; and time-outs, so that a retry gets its turn.
    extra = "allow_delayed_open=true" if scheme == "s3" else "retry_limit_seconds=15"
    if extra.partition("=")[0] not in query:
        query = f"{query}&{extra}" if query else extra
    host_end = address.find("/", max(address.rfind("@"), len(scheme) + 3))
    bucket_uri, key = (address, "") if host_end < 0 else (address[:host_end], address[host_end:])
    try:
        # The key stays out of the URI, where its spaces and accents would need escapes.
        filesystem, bucket = pyarrow.fs.FileSystem.from_uri(f"{bucket_uri}?{query}")
    except (pyarrow.ArrowException, OSError) as error:
        reason = "it is not a valid URI" if "@" in uri and "://" in str(error) else error
        raise InputError(f"Cannot open {without_credentials(uri)}: {reason}") from None
    return filesystem, (bucket + key).rstrip("/")


def _stamp(info: pyarrow.fs.FileInfo) -> Stamp:
    return info.size, info.mtime_ns or 0


class _RetriedReader(io.RawIOBase):
    def __init__(self, file: pyarrow.NativeFile) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readall(self) -> bytes:
        return self.read(self._file.size() - self.tell()) or b""

    def readinto(self, buffer: Any) -> int:
        start = self._file.tell()
        data = _retried(lambda: self._file.read_at(len(buffer), start))
        buffer[: len(data)] = data
        self._file.seek(start + len(data))
        return len(data)

    def close(self) -> None:
        self._file.close()
        super().close()


class ObjectFolder(Folder):
    moves_atomically = False

    def __init__(self, uri: str) -> None:
        self.location = uri
        self._filesystem, self._root = _connect(uri)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    def _uri(self, name: str) -> str:
        address, mark, query = self.location.partition("?")
        return f"{address.rstrip('/')}/{name}".rstrip("/") + mark + query

    def show(self, name: str = "") -> str:
        return self.uri(name).partition("?")[0] if name else self.uri(name)

    def uri(self, name: str) -> str:
        return without_credentials(self._uri(name)).rstrip("?&")

    def child(self, name: str) -> Folder:
        return ObjectFolder(self._uri(name))

    def list(self, name: str = "") -> dict[str, Entry]:
        selector = pyarrow.fs.FileSelector(self._path(name), allow_not_found=True)
        found = _retried(lambda: self._filesystem.get_file_info(selector))
        return {info.base_name: Entry(info.size or 0, not info.is_file) for info in found}

    def read(self, name: str, start: int = 0) -> bytes:
        def download() -> bytes:
            with self._filesystem.open_input_file(self._path(name)) as file:
                return file.read_at(max(file.size() - start, 0), min(start, file.size()))

        return _retried(download)

    def open(self, name: str) -> IO[bytes]:
        file = _retried(lambda: self._filesystem.open_input_file(self._path(name)))
        return io.BufferedReader(_RetriedReader(file), _READ_AHEAD)

    def stamp(self, name: str) -> Stamp | None:
        info = _retried(lambda: self._filesystem.get_file_info(self._path(name)))
        return _stamp(info) if info.is_file else None

    def walk(self, skip: Callable[[str], bool]) -> dict[str, Stamp]:
        selector = pyarrow.fs.FileSelector(self._root, allow_not_found=True, recursive=True)
        found = _retried(lambda: self._filesystem.get_file_info(selector))
        files = {info.path[len(self._root) + 1 :]: _stamp(info) for info in found if info.is_file}
        return {name: stamp for name, stamp in files.items() if not any(map(skip, name.split("/")))}

    def write(self, name: str, content: Content, cached: bool = True) -> None:
        def upload() -> None:
            with self._filesystem.open_output_stream(self._path(name), compression=None) as stream:
                if isinstance(content, bytes):
                    stream.write(content)
                else:
                    content(stream)

        _retried(upload)

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            _retried(lambda: self._filesystem.delete_file(self._path(name)))

    def delete_folder(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            _retried(lambda: self._filesystem.delete_dir(self._path(name)))

    def move(self, source: str, target: str) -> None:
        for name in self.list(source):  # through this process: S3 copies no more than 5 GB
            self.write(f"{target}/{name}", self.read(f"{source}/{name}"))
        self.delete_folder(source)

    def log(self, name: str) -> Log:
        return SegmentedLog(self, name)

    def lock(self, name: str, patience: float) -> contextlib.AbstractContextManager[bool]:
        return contextlib.nullcontext(False)
