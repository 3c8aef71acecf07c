"""Where the cache is, and how the processes of a node take turns to fill it."""

import contextlib
import errno
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from unbroken.errors import InputError
from unbroken.storage.disk import DiskFolder
from unbroken.storage.location import local_path

VARIABLE = "UNBROKEN_CACHE_DIR"
LOCK = "lock"
BLOCKS, INDEXES, KEPT = "unbroken-blocks", "unbroken-indexes", "unbroken-decoded"
FEATURES = "unbroken-features"
SUBFOLDERS = BLOCKS, INDEXES, KEPT, FEATURES

_SILENT_WAIT = 5.0  # seconds


def cache_root() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "unbroken")
    return Path(local_path(os.environ.get(VARIABLE) or str(usual)))


def own_folder(name: str) -> Path:
    """One of SUBFOLDERS, closed to other users, who may not be allowed to read the data itself."""
    path = cache_root() / name
    with using_cache():
        path.mkdir(0o700, parents=True, exist_ok=True)
        if (found := path.stat()).st_mode & 0o077:  # as an earlier release left it
            try:
                path.chmod(0o700)
            except OSError as error:  # some file systems are read-only, or have no modes
                if error.errno == errno.EPERM and found.st_uid != os.getuid():
                    raise PermissionError(f"{name} belongs to another user") from None
    return path


@contextlib.contextmanager
def using_cache(advice: str = "") -> Iterator[None]:
    """Turn a failure of the cache's disk into an InputError that says what to set."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot use the cache in {cache_root()}: {error.strerror or error}. "
            f"Set {VARIABLE} to another folder. {advice}".strip()
        ) from None


@contextlib.contextmanager
def alone_in(folder: DiskFolder, work: str) -> Iterator[bool]:
    """Wait for any other process that does this `work`, as in "decode PATH".

    Yields False if the file system has no locks, so that others may be writing too.
    """
    with contextlib.ExitStack() as stack:
        with using_cache():
            try:
                has_lock = stack.enter_context(folder.lock(LOCK, _SILENT_WAIT))
            except TimeoutError:
                print(f"Waiting for another process to {work}", file=sys.stderr, flush=True)
                has_lock = stack.enter_context(folder.lock(LOCK, math.inf))
        yield has_lock
