"""The sweep.json and the trials' records of earlier releases."""

import math
from collections.abc import Mapping
from typing import Any

from unbroken.migrations.defaults import former_defaults_in
from unbroken.settings.text import parse_mapping

# 0.1 had none of these keys of a space, and 0.2 left out those that were not set.
_UNSET: dict[str, Any] = {"paired": []}
_UNSET |= dict.fromkeys(("search_lag", "pbt", "population", "init_from"))
_TRIAL_KEYS = {"number", "values", "status", "step", "metrics", "rungs", "error"}


def upgrade_sweep_record(stored: dict[str, Any]) -> dict[str, Any]:
    identity = _UNSET | stored["identity"]
    if "release" not in stored:
        stored = {"release": "0.1.0", "first_rung": _first_rung(identity), "lineage": None} | stored
    settings = {key.removeprefix("settings."): value for key, value in identity.items()}
    kept = former_defaults_in(settings) | {"keep_best_mode": "min"}  # then, for any metric
    return {"kept_defaults": kept, "free": [{}], "widths": []} | stored | {"identity": identity}


def _first_rung(identity: Mapping[str, Any]) -> int | None:
    """As 0.1 derived it. None if max_steps is drawn from a range, which cannot be made longer."""
    if not (asha := identity["asha"]):
        return None
    axis = identity.get("space.max_steps", "").removeprefix("choice ")
    longest = identity.get("settings.max_steps")
    if axis.startswith("["):
        longest = max(parse_mapping(f"values: {axis}".encode(), "sweep.json")["values"])
    return asha["grace_steps"] or (longest and math.ceil(longest / asha["reduction_factor"] ** 2))


def has_every_trial_key(stored: Mapping[str, Any]) -> bool:
    """The trials' records of 0.1 have no checksum, so a missing key is the only sign of damage."""
    return stored.keys() >= _TRIAL_KEYS
