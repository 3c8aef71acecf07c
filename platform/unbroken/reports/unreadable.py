"""Reading many folders at once, so that a slow or damaged one does not hold up the rest."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from unbroken.errors import UnbrokenError
from unbroken.rundir.reading import readable
from unbroken.storage.folder import Folder

T = TypeVar("T")

_READERS = 16  # they mostly wait: for an object store, or for a heartbeat


@dataclass(frozen=True)
class Unreadable:
    folder: Folder
    reason: str

    def as_json(self) -> dict[str, Any]:
        return {
            "kind": "unreadable",
            "path": str(self.folder),
            "state": None,
            "reason": self.reason,
        }


def try_reading(read: Callable[[Folder], T], folder: Folder) -> T | Unreadable:
    try:
        with readable(folder):
            return read(folder)
    except UnbrokenError as error:
        return Unreadable(folder, str(error))
    except (ValueError, TypeError, LookupError, AttributeError) as error:  # JSON of another shape
        return Unreadable(folder, f"A record in {folder} is damaged: {error!r}.")


def read_each(
    read: Callable[[Folder], T], parent: Folder, names: Iterable[str]
) -> list[T | Unreadable]:
    with ThreadPoolExecutor(_READERS) as pool:
        return list(pool.map(lambda name: try_reading(read, parent.child(name)), names))
