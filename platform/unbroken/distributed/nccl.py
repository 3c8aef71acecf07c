"""Getting a survivor out of an NCCL collective, which would wait for a lost worker for ever.

By default torch ends the process when NCCL reports an error, and the state with it.
"""

import os
import threading
from typing import Any

import torch
import torch.distributed as dist

from unbroken.activity import ActivityClock


def leave_errors_to_us() -> None:
    """Call it before the process group is made, and then keep asking `has_failed`."""
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")


def has_failed() -> bool:
    backend = _backend()  # TORCH_DISTRIBUTED_DEBUG wraps it in one without this method
    return hasattr(backend, "get_error") and backend.get_error().name != "SUCCESS"


def abort(clock: ActivityClock) -> None:
    """The collectives under way then return rubbish, so the clock is told first."""
    if (backend := _backend()) is not None and not clock.is_cut_off:
        clock.is_cut_off = True
        threading.Thread(target=backend.abort, daemon=True).start()  # it can hang too


def _backend() -> Any:
    group = dist.group.WORLD  # read once, as another thread may be destroying it
    return group._get_backend(torch.device("cuda")) if group and group.name() == "nccl" else None
