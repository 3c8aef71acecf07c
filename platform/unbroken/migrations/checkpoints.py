"""What the checkpoints of earlier releases lack.

Format 2 only added files and keys to format 1, so one reader takes both.
"""

import inspect
from collections.abc import Iterable
from typing import Any


def upgrade_progress(stored: dict[str, Any]) -> dict[str, Any]:
    """A run's progress.th. 0.1 had none of these values, and 0.2 left out the empty ones."""
    empty = {"failing_phases": {}, "damaged": 0, "left_out": 0, "recent_norms": {}}
    last = stored["last"] and {"cause": ""} | stored["last"]
    return empty | stored | {"last": last}


def infer_running_values(optimizer_type: type, keys: Iterable[str]) -> list[str]:
    """Those `keys` of a parameter group that training changes, such as Prodigy's `d`.

    The manifests of 0.1 do not name them, so they are taken to be the keys that are no argument of
    the optimizer's constructor. torch's own optimizers have none.
    """
    if optimizer_type.__module__.startswith("torch.optim."):
        return []
    constructors = (vars(cls).get("__init__") for cls in optimizer_type.__mro__[:-1])
    arguments = (inspect.signature(each).parameters for each in constructors if each)
    return sorted(set(keys).difference(*arguments))
