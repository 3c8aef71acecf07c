"""A file through which a launch tells `status` that its workers are stalled."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Self

from pydantic import BaseModel

from unbroken.run.claims import OWNER
from unbroken.storage.folder import Folder

_ENDING = ".stall"  # its name begins with the launch's ticket, so the next launch deletes it
_LAST_WRITE_SECONDS = 5.0


class Stall(BaseModel):
    since: str
    worker: int
    node: str
    place: str  # such as "in fetch at step 7"
    stack: str

    @classmethod
    def lasting(cls, seconds: float, worker: int, node: str, place: str, stack: str) -> Self:
        since = (datetime.now(UTC) - timedelta(seconds=seconds)).isoformat(timespec="seconds")
        return cls(since=since, worker=worker, node=node, place=place, stack=stack)

    def __str__(self) -> str:
        return f"worker {self.worker} on {self.node}, {self.place}, since {self.since}"


def read_stall(folder: Folder) -> Stall | None:
    """It means something only while the run is live."""
    for name in folder.list(OWNER):
        if name.endswith(_ENDING):
            with contextlib.suppress(FileNotFoundError, ValueError):
                return Stall.model_validate_json(folder.read(f"{OWNER}/{name}"))
    return None


@contextlib.contextmanager
def stall_notice(folder: Folder, launch: str) -> Iterator[Callable[[Stall | None], None]]:
    """Yields a function that sets or clears the notice. A thread writes, as storage may hang."""
    path = f"{OWNER}/{launch}{_ENDING}"
    folder.anchor(OWNER)
    changes: queue.SimpleQueue[Stall | bool | None] = queue.SimpleQueue()  # False marks the end

    def keep_writing() -> None:
        while (stall := changes.get()) is not False:
            with contextlib.suppress(OSError):
                if isinstance(stall, Stall):
                    folder.write(path, stall.model_dump_json().encode())
                else:
                    folder.delete(path)

    thread = threading.Thread(target=keep_writing, daemon=True, name="unbroken-stall")
    thread.start()
    try:
        yield changes.put
    finally:
        changes.put(False)
        thread.join(_LAST_WRITE_SECONDS)
