"""A run has several sets of weights: `raw`, and one for each EMA, called `ema`, `ema2`, ...

These names appear in file names (`model-ema2.th`), metrics (`val_loss_ema2`) and `--weights`.
"""

import re

from unbroken.errors import InputError
from unbroken.settings.schedules import EmaProfile, ema_profiles
from unbroken.settings.schema import Settings

RAW = "raw"


def is_ema_name(name: str) -> bool:
    return re.fullmatch(r"ema\d*", name) is not None


def check_weights_name(name: str | None) -> None:
    if name not in (None, RAW) and not is_ema_name(str(name)):
        raise InputError(f"Weights are called raw, ema, ema2, ..., not {name!r}.")


def named_emas(settings: Settings) -> dict[str, EmaProfile]:
    profiles = enumerate(ema_profiles(settings), 1)
    return {f"ema{number}" if number > 1 else "ema": profile for number, profile in profiles}


def snapshot_emas(settings: Settings) -> dict[str, EmaProfile]:
    """The EMAs that are also kept as snapshots, from which `unbroken ema` rebuilds others."""
    return {name: p for name, p in named_emas(settings).items() if p.setting == "ema_sigma_rel"}


def weights_part(name: str) -> str:
    """The checkpoint part that holds a set of weights: `model`, `model-ema`, ..."""
    return "model" if name == RAW else f"model-{name}"


def weights_in(part: str) -> str | None:
    """The set of weights that a checkpoint part or its file holds, if any."""
    stem, dash, name = part.removesuffix(".th").partition("-")
    if stem != "model" or (dash and not is_ema_name(name)):
        return None
    return name or RAW
