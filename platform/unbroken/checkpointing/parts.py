"""One part of a checkpoint as one `.th` file, checksummed on the way out and on the way in."""

import contextlib
import errno
import io
import pickle
from collections.abc import Iterator
from typing import Any

import xxhash

from unbroken.checkpointing.manifest import FileRecord
from unbroken.errors import DamageError, UnbrokenError
from unbroken.storage.folder import Folder, Sink

_VERIFY_BYTES = 16 * 2**20


class HashingSink:
    """Counts and hashes bytes as it passes them on, so that no file has to be read back."""

    def __init__(self, sink: Sink | None) -> None:
        self._sink = sink
        self.hash = xxhash.xxh3_128()
        self.size = 0
        self.failure: OSError | None = None

    def write(self, data: Any) -> int:
        # Raised later, as torch would turn "disk full" into one about zip offsets.
        if self._sink is not None and self.failure is None:
            try:
                self._sink.write(data)
            except OSError as error:
                self.failure = error
        self.hash.update(data)
        self.size += len(data)
        return len(data)

    def flush(self) -> None:
        """The folder syncs the file when it is complete."""

    def record(self) -> FileRecord:
        if self.failure:
            raise self.failure
        return FileRecord(size=self.size, xxh3_128=self.hash.hexdigest())


def write_part(folder: Folder, path: str, state: Any) -> FileRecord:
    records = []
    folder.write(path, lambda sink: records.append(_serialise(state, sink)), cached=False)
    return records[-1]


def record_of(state: Any) -> FileRecord:
    """The size and checksum that `write_part` would give."""
    return _serialise(state, None)


def _serialise(state: Any, sink: Sink | None) -> FileRecord:
    import torch  # imported late, so that `status` can read manifests without waiting for it

    hashing = HashingSink(sink)
    torch.save(state, hashing)  # type: ignore[arg-type]
    return hashing.record()


def read_committed(folder: Folder, path: str, start: int = 0, stop: int | None = None) -> bytes:
    with _errors_as_damage(folder, path):
        return folder.read(path, start, stop)


@contextlib.contextmanager
def _errors_as_damage(folder: Folder, path: str) -> Iterator[None]:
    """A missing file or a bad sector is a DamageError. An unreachable store is not."""
    try:
        yield
    except FileNotFoundError:
        raise DamageError(f"{folder.show(path)} is missing") from None
    except OSError as error:
        if error.errno not in (errno.EIO, errno.EBADMSG, errno.EISDIR, errno.ELOOP):
            raise UnbrokenError(f"Cannot read {folder.show(path)}: {error}") from None
        raise DamageError(f"{folder.show(path)} is unreadable ({error.strerror})") from None


def read_verified(folder: Folder, path: str, record: FileRecord) -> bytes:
    data = read_committed(folder, path)
    if len(data) != record.size:
        raise DamageError(f"{folder.show(path)} has {len(data)} bytes, not {record.size}")
    if xxhash.xxh3_128_hexdigest(data) != record.xxh3_128:
        raise DamageError(f"{folder.show(path)} does not match its checksum")
    return data


def check_size(folder: Folder, path: str, record: FileRecord) -> None:
    with _errors_as_damage(folder, path):
        if not (stamp := folder.stamp(path)):
            raise FileNotFoundError(path)
    if stamp[0] != record.size:
        raise DamageError(f"{folder.show(path)} has {stamp[0]} bytes, not {record.size}")


def verify_streaming(folder: Folder, path: str, record: FileRecord) -> None:
    """For a file that may be too large to hold in memory."""
    check_size(folder, path, record)
    hashing = HashingSink(None)
    for start in range(0, record.size, _VERIFY_BYTES):
        hashing.write(read_committed(folder, path, start, start + _VERIFY_BYTES))
    if hashing.record() != record:
        raise DamageError(f"{folder.show(path)} does not match its checksum")


def read_part(folder: Folder, path: str, record: FileRecord) -> Any:
    import torch

    data = read_verified(folder, path, record)
    try:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError) as error:
        message = f"{folder.show(path)} is intact, but holds more than tensors and plain values"
        raise UnbrokenError(f"{message}, so it is not loaded.") from error
