"""The values in a checkpoint's parts, as `diff` and `check` name, order and compare them."""

from collections.abc import Mapping
from typing import Any

from unbroken.determinism.digests import KeyPath, leaves

# These running sums depend on how often a run logs. The log comparison covers their results.
_WINDOWS = ("since_log", "since_validation", "this_epoch")


def comparable_leaves(part: str, state: Any) -> dict[KeyPath, Any]:
    """The values in one part of a checkpoint that no free setting may change."""
    if part == "progress" and isinstance(state, Mapping):
        state = {key: value for key, value in state.items() if key not in _WINDOWS}
    return dict(leaves(state))


def part_sort_key(part: str) -> tuple[bool, bool, str]:
    """Puts the raw weights first, and counters last."""
    return part != "model", part in ("progress", "sched", "scaler"), part
