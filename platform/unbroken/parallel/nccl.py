"""Getting a survivor out of an NCCL collective, which would wait for a lost worker for ever.

By default torch ends the process when NCCL reports an error, and the state with it.
"""

import os
import threading
from typing import Any

import torch

from unbroken import torch_private
from unbroken.monitoring.activity import ActivityClock


def leave_errors_to_us() -> None:
    """Call it before the process group is made, and then keep asking `has_failed`."""
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")


def has_failed() -> bool:
    # TORCH_DISTRIBUTED_DEBUG wraps a backend in one without this method.
    backends = (backend for backend in _backends() if hasattr(backend, "get_error"))
    return any(backend.get_error().name != "SUCCESS" for backend in backends)


def abort(clock: ActivityClock) -> None:
    """The collectives under way then return rubbish, so the clock is told first."""
    if (backends := _backends()) and not clock.is_cut_off:
        clock.is_cut_off = True
        for backend in backends:  # an abort can hang too, or wait for that of another group
            threading.Thread(target=backend.abort, daemon=True).start()


def _backends() -> list[Any]:
    """Of all process groups, since the gradients have one of their own."""
    groups = (group for group in torch_private.process_groups() if group.name() == "nccl")
    return [torch_private.backend_of(group, torch.device("cuda")) for group in groups]
