"""The defaults that have changed. What was begun under the former ones keeps them."""

from collections.abc import Callable, Mapping
from typing import Any

from unbroken.settings.config import is_whole

# Those of 0.1 and 0.2, which had `data_rules` without a setting.
_FORMER_DEFAULTS = {"precision": "fp32", "data_rules": 1}


def former_defaults_in(
    stored: Mapping[str, Any], key: Callable[[str], str] = str
) -> dict[str, Any]:
    """Those that hold in these stored settings. `key` gives the key of a setting."""
    former = ((key(name), old) for name, old in _FORMER_DEFAULTS.items())
    return {name: old for name, old in former if stored.get(name, old) == old}


def are_stored_settings(given: Mapping[str, Any]) -> bool:
    """As in a run's config.yaml or a sweep's best.yaml, which have every setting of their day."""
    return is_whole(given)
