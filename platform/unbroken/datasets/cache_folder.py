"""Where a node keeps what it has decoded, indexed or fetched."""

import os
from pathlib import Path

from unbroken.storage.location import local_path

VARIABLE = "UNBROKEN_CACHE_DIR"


def cache_root() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "unbroken")
    return Path(local_path(os.environ.get(VARIABLE) or str(usual)))
