"""Reading a run from outside, while its writer may be at work."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from unbroken.errors import InputError, UnbrokenError
from unbroken.rundir import rows
from unbroken.rundir.directory import LOG
from unbroken.storage.folder import Folder, Log

T = TypeVar("T")

_TRIES = 5


@contextlib.contextmanager
def readable(place: object) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # whoever reads our output has had enough
        raise
    except OSError as error:
        reason = str(error.strerror or error).rstrip(".")
        raise InputError(f"Cannot read {error.filename or place}: {reason}.") from None


def read_log(folder: Folder) -> bytes:
    """All of log.jsonl, with each row once."""

    def read(log: Log) -> bytes | None:
        return data if len(data := log.read()) <= log.size() else None

    return _beside_writer(folder, read)


def logged_step(folder: Folder) -> int:
    """That of the last row, or 0."""
    return _beside_writer(folder, rows.last_logged_step)


def reached_step(folder: Folder, attempt: Mapping[str, Any], checkpoints: Iterable[int]) -> int:
    """How far a run got, given its last attempt. One that is live or was killed may be further."""
    if (step := attempt.get("step")) is not None:
        return int(step)
    return max(logged_step(folder), attempt.get("from_step", 0), *checkpoints)


def _beside_writer(folder: Folder, read: Callable[[Log], T | None]) -> T:
    """A run that ends on an object store joins its log's pieces: some vanish, or come twice."""
    for _ in range(_TRIES):
        with contextlib.suppress(FileNotFoundError):
            if (found := read(folder.log(LOG))) is not None:
                return found
    raise UnbrokenError(f"{folder.show(LOG)} keeps being rewritten. Try again.")
