"""Holding settings to the limits, whether they come from YAML or from Python."""

import itertools
from collections.abc import Mapping
from typing import Any

from unbroken.settings import limits
from unbroken.settings.schedules import EMA_SETTINGS
from unbroken.settings.schema import Settings
from unbroken.wording import shortened

_LIMITS = {
    "microbatches": limits.MICROBATCHES,
    "loader_workers": limits.LOADER_WORKERS,
    "threads": limits.THREADS,
    "eval_samples": limits.SCORED_SAMPLES,
    "preview_count": limits.SHOWN_SAMPLES,
    "preview_prompts": limits.SHOWN_SAMPLES,
    **dict.fromkeys(EMA_SETTINGS, limits.EMAS),
}
_COLLECTIONS = (list, tuple, set, frozenset, range, dict)
_TOO_LONG = 10**limits.DIGITS.most


def check_counts(settings: Settings, stored: Mapping[str, Any]) -> None:
    """What a run has `stored` passes, so that a run from before a limit still opens.

    That is why these limits are not part of the schema, which also reads stored runs.
    """
    for key, limit in _LIMITS.items():
        if (amount := _amount(getattr(settings, key))) > _amount(stored.get(key)):
            limit.check(amount, key)


def _amount(value: Any) -> int:
    if isinstance(value, list | tuple):
        return len(value)
    return value if isinstance(value, int) else 0


def check_extent(values: Mapping[str, Any]) -> None:
    """Refuse a value that is too deep or too large to validate, store or show.

    The walk ends at the limits, also in a list that holds itself or in range(10**12).
    """
    for key, value in values.items():
        level, count, depth = [value], 0, 0
        while level:
            if any(isinstance(item, int) and abs(item) >= _TOO_LONG for item in level):
                raise limits.DIGITS.error(shortened(key))
            if not (nested := [item for item in level if isinstance(item, _COLLECTIONS)]):
                break
            items = (each.values() if isinstance(each, dict) else each for each in nested)
            room = limits.VALUES.most - count
            level = list(itertools.islice(itertools.chain.from_iterable(items), room + 1))
            count, depth = count + len(level), depth + 1
            limits.VALUES.check(count, shortened(key))
            limits.DEPTH.check(depth, shortened(key))
