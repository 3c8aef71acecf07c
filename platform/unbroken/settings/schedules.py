"""Learning rates and EMA factors, as pure functions of how far a run has come.

`step` counts the updates before the one in question, and `examples` the examples that they used.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from unbroken.settings.schema import Settings

EMA_SETTINGS = ("ema_halflife_kimg", "ema_rate", "ema_sigma_rel")


def warmup_position(settings: Settings, step: int, examples: int) -> tuple[int, float]:
    """The run's position and the warmup's length, both in steps or both in examples."""
    if settings.lr_rampup_kimg:
        return examples, 1000 * settings.lr_rampup_kimg
    return step, settings.warmup_steps or 0


def decay_start(settings: Settings) -> int:
    """The steps that `wsd` takes before its decay."""
    return settings.max_steps - round(settings.lr_decay_fraction * settings.max_steps)


def lr_factor(settings: Settings, step: int, examples: int, total_examples: int) -> float:
    """The multiple of `lr` to use: a linear warmup, and then the schedule."""
    position, warmup = warmup_position(settings, step, examples)
    floor, ramp = settings.lr_final_ratio, position / warmup if position < warmup else 1.0
    if settings.lr_schedule == "wsd" and step > (start := decay_start(settings)):
        progress = (step - start) / max(settings.max_steps - start, step - start)
        return ramp * (floor + (1 - floor) * (1 - math.sqrt(progress)))  # Hägele et al. 2024
    if settings.lr_schedule == "inverse_sqrt":  # Karras et al. 2024
        reference = settings.lr_reference_steps
        return ramp / math.sqrt(max(step / reference if reference else position / (warmup or 1), 1))
    if position < warmup or settings.lr_schedule in ("constant", "wsd"):
        return ramp
    end, _ = warmup_position(settings, settings.max_steps, total_examples)
    progress = (position - warmup) / (end - warmup) if position < end else 1.0
    if settings.lr_schedule == "linear":
        return floor + (1 - floor) * (1 - progress)
    return floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2


@functools.cache
def power_exponent(sigma_rel: float) -> float:
    """The γ of a power EMA of width σrel: σrel² = (γ+1) / ((γ+2)²(γ+3)) (Karras et al. 2024)."""
    inverse = sigma_rel**-2
    return float(np.roots([1, 7, 16 - inverse, 12 - inverse]).real.max())


@dataclass(frozen=True)
class EmaProfile:
    """One way to average the weights: the setting that asks for it, and one of its values."""

    setting: str
    value: float

    def beta(self, settings: Settings, step: int, examples: int) -> float:
        """The β of `average = β·average + (1 - β)·weights`, applied after the update."""
        if self.setting == "ema_sigma_rel":
            # In steps, not examples: like a half-life, it gives a short batch a full step's weight.
            return (step / (step + 1)) ** (power_exponent(self.value) + 1)
        if self.setting == "ema_rate":
            limit = (step + 2) / (step + 11) if settings.ema_rate_warmup else 1.0
            return min(self.value, limit)
        halflife = 1000 * self.value
        if settings.ema_rampup_ratio is not None:
            halflife = min(halflife, settings.ema_rampup_ratio * examples)
        return 0.5 ** (settings.batch_size / max(halflife, 1e-8))


def ema_profiles(settings: Settings) -> list[EmaProfile]:
    """The run's EMAs, in the order of their files and metrics."""
    profiles = []
    for setting in EMA_SETTINGS:
        given = getattr(settings, setting)
        if given is not None:
            values = given if isinstance(given, tuple) else (given,)
            profiles += [EmaProfile(setting, value) for value in values]
    return profiles


def alike_halflives(settings: Settings, steps: int) -> str | None:
    """A warning, if the ramp-up caps several half-lives at one value for all `steps` steps."""
    if settings.ema_rampup_ratio is None:
        return None
    limit = settings.ema_rampup_ratio * (steps - 1) * settings.batch_size / 1000
    halflives = [p.value for p in ema_profiles(settings) if p.setting == "ema_halflife_kimg"]
    if len(alike := [f"{value:g}" for value in halflives if value >= limit]) < 2:
        return None
    return (
        f"ema_rampup_ratio={settings.ema_rampup_ratio:g} holds every half-life below "
        f"{limit:.3g} kimg in a run this short, so {', '.join(alike)} give the same weights. "
        "Set ema_rampup_ratio=null, or use shorter half-lives."
    )
