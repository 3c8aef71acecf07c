"""The files through which `unbroken stop` asks a launch to end, and the launch answers.

Their names begin with the launch's ticket. So they mean nothing to a later launch, which deletes
them.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Literal, get_args

from unbroken.monitoring.events import Stop
from unbroken.run.claims import OWNER, Claims
from unbroken.storage.folder import Folder

ASKED = Stop("unbroken stop")
Answer = Literal["ended", "failed", "stopping"]  # the later ones in time come first

_DISK_SECONDS, _BUCKET_SECONDS = 1.0, 5.0  # between two looks for a request
_LAST_ANSWER_SECONDS = 5.0


def request_stop(folder: Folder, launch: str) -> None:
    folder.anchor(OWNER)
    folder.write(f"{OWNER}/{launch}.stop", b"")


def answer_in(claims: Claims, launch: str) -> Answer | None:
    return next((each for each in get_args(Answer) if f"{launch}.{each}" in claims.names), None)


@contextlib.contextmanager
def answering(folder: Folder, launch: str, on_stop: Callable[[Stop], None]) -> Iterator[None]:
    """A thread looks for the request and writes the answers, so that no step waits for storage."""
    ended = threading.Event()
    ending: Answer = "failed"

    def answer_if_asked(answer: Answer) -> bool:
        with contextlib.suppress(OSError):
            if f"{launch}.stop" in folder.list(OWNER):  # NFS may remember that a name is missing
                on_stop(ASKED)
                folder.write(f"{OWNER}/{launch}.{answer}", b"")
                return True
        return False

    def listen() -> None:
        while not ended.wait(_DISK_SECONDS if folder.moves_atomically else _BUCKET_SECONDS):
            if answer_if_asked("stopping"):
                ended.wait()
        answer_if_asked(ending)

    thread = threading.Thread(target=listen, daemon=True, name="unbroken-stop")
    thread.start()
    try:
        yield
        ending = "ended"
    finally:
        ended.set()
        thread.join(_LAST_ANSWER_SECONDS)
