"""One part of a checkpoint as one `.th` file, checksummed on the way out and on the way in."""

import errno
import io
import pickle
from typing import Any

import xxhash

from unbroken.checkpointing.manifest import FileRecord
from unbroken.errors import DamageError, UnbrokenError
from unbroken.storage.folder import Folder, Sink

SUFFIX = ".th"


class _Meter:
    """Passes bytes on while it counts and hashes them, so no file is read back."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self.hash = xxhash.xxh3_128()
        self.size = 0
        self.failure: OSError | None = None

    def write(self, data: bytes) -> int:
        # Kept for later: torch would turn "no space left" into a complaint about zip offsets.
        if self.failure is None:
            try:
                self._sink.write(data)
            except OSError as error:
                self.failure = error
        self.hash.update(data)
        self.size += len(data)
        return len(data)

    def flush(self) -> None:
        """The folder syncs the file when it is complete."""


def write_part(folder: Folder, path: str, state: Any) -> FileRecord:
    import torch  # only here, so that reading manifests does not wait for it

    records = []

    def serialise(sink: Sink) -> None:
        meter = _Meter(sink)
        torch.save(state, meter)  # type: ignore[arg-type]
        if meter.failure:
            raise meter.failure
        records.append(FileRecord(size=meter.size, xxh3_128=meter.hash.hexdigest()))

    folder.write(path, serialise, cached=False)
    return records[-1]


def read_committed(folder: Folder, path: str) -> bytes:
    """A file that is gone or lies on a bad sector is damage. A store that is down is not."""
    try:
        return folder.read(path)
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


def read_part(folder: Folder, path: str, record: FileRecord) -> Any:
    import torch

    data = read_verified(folder, path, record)
    try:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError) as error:
        message = f"{folder.show(path)} is intact, but holds more than tensors and plain values"
        raise UnbrokenError(f"{message}, so it is not loaded.") from error
