"""The statistics of real images' features, kept from one `eval` for the next, of any run.

They are in the private cache, since they tell of data that a run's readers may not be allowed to
see. A file holds the digest of all its images, so it is never taken for other data.
"""

import contextlib
import zipfile
from typing import Any

import numpy as np

from unbroken.datasets.cache.folder import FEATURES, own_folder
from unbroken.errors import InputError
from unbroken.evaluation.statistics import RealImages
from unbroken.storage.disk import DiskFolder

_MOST_BYTES = 2 * 2**30  # Inception's statistics take up to 115 MB


def cached_statistics(key: str) -> tuple[str, dict[str, Any]] | None:
    """The images' digest and the state of their statistics. A damaged file counts as missing."""
    damage = ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile
    with contextlib.suppress(OSError, InputError, *damage):
        with (path := own_folder(FEATURES) / f"{key}.npz").open("rb") as file:
            state = dict(np.load(file, allow_pickle=False))
        with contextlib.suppress(OSError):
            path.touch()  # so that it is evicted last
        return str(state.pop("digest")), state
    return None


def cache_statistics(key: str, real: RealImages) -> None:
    """Evicts the least recently used. A cache that cannot be written only costs time."""
    if not (real.statistics.are_finite and real.statistics.count):
        return
    arrays = {"digest": np.array(real.digest), **real.statistics.state_dict()}
    with contextlib.suppress(OSError, InputError):
        folder = DiskFolder(own_folder(FEATURES))
        folder.write(f"{key}.npz", lambda file: np.savez(file, **arrays))
        files, total = {path: path.stat() for path in folder.path.iterdir()}, 0
        for path in sorted(files, key=lambda path: -files[path].st_mtime):
            if (total := total + files[path].st_size) > _MOST_BYTES:
                path.unlink()
