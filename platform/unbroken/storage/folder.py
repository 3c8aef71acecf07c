"""The interface of every storage backend. Names are relative to the folder and use `/`."""

import contextlib
import os
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple, Protocol, Self, TypeVar

from unbroken.errors import InputError
from unbroken.storage.location import Location

T = TypeVar("T")
R = TypeVar("R")

# Starts the name of anything half written or half deleted. Readers ignore such names, and the
# next writer removes them.
UNFINISHED = ".unfinished"
BLOCK_BYTES = 4 * 2**20  # how much of a long file is read at a time


class Sink(Protocol):
    def write(self, data: bytes, /) -> object: ...


# Bytes, or a function that writes them. A retry calls the function again from the start.
Content = bytes | Callable[[Sink], None]


class Entry(NamedTuple):
    size: int
    is_folder: bool


# A file's size, then its times in nanoseconds, that of the last write first. Writing changes them.
Stamp = tuple[int, ...]


class Log(ABC):
    """A file that only grows, or is cut short. One process writes it."""

    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """The bytes `[start:stop]`. A log that does not exist is empty."""

    def claim(self) -> Self:
        """Outrank all earlier writers, with whatever they have yet to send. It changes no byte.

        The first change does this too. Call it before checking that you are still the writer.
        """
        return self

    @abstractmethod
    def append(self, offset: int, data: bytes) -> None:
        """Add `data` at `offset`, which is the size so far. That makes a retry harmless."""

    @abstractmethod
    def truncate(self, size: int) -> None: ...

    @abstractmethod
    def replace(self, blocks: Iterable[bytes]) -> None:
        """Atomically, and in little memory. `blocks` may be read from this log."""

    @abstractmethod
    def sync(self) -> None:
        """Return once what was appended would survive a power cut."""

    @abstractmethod
    def compact(self) -> None:
        """Put the whole log into the plain file of its name, where other programs look for it."""

    @abstractmethod
    def is_compact(self) -> bool: ...

    @abstractmethod
    def stranded(self) -> list[str]:
        """Files with later parts of the log, which a lost part has cut off from it."""

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        """What `read` gives, a little at a time. For a log that nobody is changing."""
        stop = self.size() if stop is None else stop
        for offset in range(start, stop, BLOCK_BYTES):
            yield self.read(offset, min(offset + BLOCK_BYTES, stop))


class Folder(ABC):
    """Failures raise OSError; a missing file raises FileNotFoundError."""

    location: Location
    moves_atomically: bool

    def show(self, name: str = "") -> str:
        """The full path or URI, for messages and files."""
        return self.location.child(name).without_query() if name else str(self.location)

    def show_relative(self, name: str = "") -> str:
        """Like `show`, but relative where the folder lies under the working directory."""
        is_below = Path.cwd() in Path(self.location.address).parents
        return os.path.relpath(self.show(name)) if is_below else self.show(name)

    def uri(self, name: str) -> str:
        """Like `show`, but with the query that opening it needs. Credentials are left out."""
        return str(self.location.child(name))

    @abstractmethod
    def child(self, name: str) -> "Folder": ...

    @abstractmethod
    def list(self, name: str = "") -> dict[str, Entry]:
        """What a sub-folder holds; nothing if it does not exist."""

    @abstractmethod
    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes: ...

    def read_part(self, name: str, start: int, stop: int) -> bytes:
        """As `read`, but on S3 each part after a file's first takes only one request.

        Compare it with a checksum: if the file has shrunk since then, the part may be padded.
        """
        return self.read(name, start, stop)

    @abstractmethod
    def open(self, name: str) -> IO[bytes]:
        """A seekable file, which is not read all at once."""

    @abstractmethod
    def stamp(self, name: str) -> Stamp | None:
        """None if `name` is missing or is a folder."""

    @abstractmethod
    def walk(self, skip: Callable[[str], bool], flat: bool = False) -> dict[str, Stamp]:
        """Every file, at any depth unless `flat`, but for the files and folders to `skip`."""

    @abstractmethod
    def write(self, name: str, content: Content, cached: bool = True) -> None:
        """Create or replace a file, durably. With `bytes` as content, that is atomic.

        In a bucket, a function that raises may leave a partial file. `cached` is False for a file
        that will not be read again soon.
        """

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove a file, if it exists."""

    @abstractmethod
    def delete_folder(self, name: str) -> None:
        """Remove a sub-folder with all that it holds, if it exists."""

    @abstractmethod
    def move(self, source: str, target: str) -> None:
        """Move a sub-folder of files. The source stays whole until the target is complete."""

    @abstractmethod
    def log(self, name: str) -> Log: ...

    @abstractmethod
    def lock(self, name: str, timeout: float) -> contextlib.AbstractContextManager[bool]:
        """Hold a lock that dies with this process; yields False where there are no such locks.

        Raises TimeoutError if someone else holds it for `timeout` seconds.
        """

    @abstractmethod
    def anchor(self, name: str | None) -> None:
        """From now on, create a folder only while the sub-folder `name` exists. None ends that.

        A write to a folder that was moved away then fails, and does not make it again.
        """

    def each(self, request: Callable[[T], R], items: Sequence[T]) -> Sequence[R]:
        """`request` for every item. In a bucket, many are under way at a time."""
        return [request(item) for item in items]

    def write_blocks(self, name: str, blocks: Iterable[bytes]) -> None:
        """Replace a file atomically, in little memory. `blocks` may be read from that file."""
        with tempfile.SpooledTemporaryFile(BLOCK_BYTES) as spool:
            for block in blocks:  # all of them first, so that a failed read leaves no partial file
                spool.write(block)

            def copy(sink: Sink) -> None:
                spool.seek(0)
                shutil.copyfileobj(spool, sink)

            self.write(name, copy)

    def copy(self, name: str, source: "Folder", source_name: str) -> None:
        """Copy a file that is only ever replaced, and never changed in place."""

        def copy(sink: Sink) -> None:
            with source.open(source_name) as file:
                shutil.copyfileobj(file, sink, BLOCK_BYTES)

        self.write(name, copy)

    def read_if_present(self, name: str) -> bytes | None:
        try:
            return self.read(name)
        except FileNotFoundError:
            return None

    def clear_unfinished(self, name: str = "") -> None:
        """Remove what a killed writer left in a sub-folder."""
        for child, entry in self.list(name).items():
            if child.startswith(UNFINISHED):
                remove = self.delete_folder if entry.is_folder else self.delete
                remove(f"{name}/{child}" if name else child)

    def __str__(self) -> str:
        return self.show()


@contextlib.contextmanager
def read_errors_as_input(place: object) -> Iterator[None]:
    """Turn a failure to read `place` into an InputError."""
    try:
        yield
    except BrokenPipeError:  # the reader of our output has closed it, as `head` does
        raise
    except OSError as error:
        reason = str(error.strerror or error).rstrip(".")
        raise InputError(f"Cannot read {error.filename or place}: {reason}.") from None
