"""Where a node keeps what it has decoded, indexed or fetched, and taking turns to fill it."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from unbroken.storage.disk import DiskFolder
from unbroken.storage.location import local_path

VARIABLE = "UNBROKEN_CACHE_DIR"
LOCK = "lock"

_SILENT_WAIT = 5.0  # seconds


def cache_root() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "unbroken")
    return Path(local_path(os.environ.get(VARIABLE) or str(usual)))


@contextlib.contextmanager
def alone_in(folder: DiskFolder, work: str) -> Iterator[bool]:
    """Wait for any other process that does this `work`, as in "decode PATH".

    Yields False if the file system has no locks, so that others may be writing too.
    """
    with contextlib.ExitStack() as stack:
        try:
            has_lock = stack.enter_context(folder.lock(LOCK, _SILENT_WAIT))
        except TimeoutError:
            print(f"Waiting for another process to {work}", file=sys.stderr, flush=True)
            has_lock = stack.enter_context(folder.lock(LOCK, math.inf))
        yield has_lock
