"""A run has several sets of weights: `raw`, and one for each EMA, called `ema`, `ema2`, ...

These names appear in file names (`model-ema2.th`), metrics (`val_loss_ema2`) and `--weights`.
That also takes the width of a post-hoc EMA, as `sigma_rel=0.08`, and the name of a file.
"""

import contextlib
import os
import re

from pydantic import TypeAdapter

from unbroken.credentials import redacted
from unbroken.errors import InputError
from unbroken.settings.schedules import EmaProfile, ema_profiles
from unbroken.settings.schema import Settings, Width
from unbroken.wording import printable

RAW = "raw"


def is_ema_name(name: str) -> bool:
    return re.fullmatch(r"ema\d*", name) is not None


def is_tracked(name: str) -> bool:
    """Whether such weights are a part of a checkpoint."""
    return name == RAW or is_ema_name(name)


def check_weights_name(name: str | None) -> None:
    if name is not None and not is_tracked(str(name)):
        raise InputError(f"Weights are called raw, ema, ema2, ..., not {name!r}.")


def posthoc_profile(name: str) -> EmaProfile | None:
    """The EMA that `sigma_rel=0.08` stands for. None for a name of another form."""
    if not (match := re.fullmatch(r"(?:ema_)?sigma_rel=([^/]*)", name)):
        return None
    with contextlib.suppress(ValueError):
        return EmaProfile("ema_sigma_rel", TypeAdapter(Width).validate_python(match[1]))
    raise InputError(f"{printable(name)}: give one width above 0 and at most 0.28, such as 0.08.")


def weights_name(given: str | os.PathLike[str]) -> str:
    """One name for all ways to write a width."""
    profile = posthoc_profile(name := os.fspath(given))
    return f"sigma_rel={profile.value!r}" if profile else name


def describe_weights(name: str, step: int) -> str:
    if is_tracked(name) or posthoc_profile(name):
        return f"the {name} weights of step {step}"
    return f"the weights in {printable(redacted(name))}"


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
