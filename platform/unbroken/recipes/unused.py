"""Settings that the user has given, and that would have no effect."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from unbroken.errors import InputError
from unbroken.recipes.recipe import Recipe, overrides
from unbroken.settings.config import Config
from unbroken.settings.schema import Settings

OF_THE_OPTIMIZER = ("lr", "betas", "eps", "weight_decay")
OF_THE_DATA = ("data", "splits")
_OF_THE_SCHEDULE = (
    *("lr_schedule", "lr_final_ratio", "lr_decay_fraction", "lr_reference_steps"),
    *("warmup_steps", "lr_rampup_kimg"),
)
# Settings that refine another, with the values of that one that use them, if not all do.
_NEEDS: dict[str, tuple[str, tuple[str, ...]]] = {
    "lr_final_ratio": ("lr_schedule", ("cosine", "linear", "wsd")),
    "lr_decay_fraction": ("lr_schedule", ("wsd",)),
    "lr_reference_steps": ("lr_schedule", ("inverse_sqrt",)),
    "ema_rampup_ratio": ("ema_halflife_kimg", ()),
    "ema_rate_warmup": ("ema_rate", ()),
    "ema_snapshots": ("ema_sigma_rel", ()),
    "shuffle_window": ("shuffle", ()),
}
WATCHED = frozenset(
    {*OF_THE_OPTIMIZER, *OF_THE_DATA, *_OF_THE_SCHEDULE, "sample_every_updates"}
    | {*_NEEDS, *(other for other, _ in _NEEDS.values())}
)


@dataclass(frozen=True)
class Usage:
    """What a recipe has been seen to do with its settings."""

    recipe_type: type[Recipe]
    given: Collection[str]
    read: Collection[str]
    has_scheduler: bool  # for every optimizer, so that our schedule is not used
    has_shards: bool = True

    def require_effect(self, config: Config) -> None:
        faults = filter(None, (self.fault(name, config) for name in sorted(self.given)))
        if text := "\n".join(faults):
            raise InputError(text)

    def fault(self, name: str, config: Config) -> str | None:
        """Why the setting has no effect, with the remedy. None if it has one."""
        reason = self._reason(name, config.every_settings())
        return reason and f"{config.key(name)} would have no effect, since {reason}"

    def _reason(self, name: str, stages: list[Settings]) -> str | None:
        recipe, values = self.recipe_type.__name__, [getattr(each, name) for each in stages]
        changes = any(value != values[0] for value in values)
        is_replaced = name in _OF_THE_SCHEDULE and self.has_scheduler
        if is_replaced and changes:
            return f"{recipe}.build_scheduler() is called only once. Change lr instead."
        if name in self.read or all(value is None for value in values):
            return None
        if name in (*OF_THE_OPTIMIZER, *OF_THE_DATA):
            target = "the optimizer" if name in OF_THE_OPTIMIZER else "what loads the data"
            return (
                f"{recipe} has not read it by the end of its first step. "
                f"Pass self.settings.{name} to {target}, or leave the setting out."
            )
        default = Settings.model_fields[name].default
        if all(value == default or (not value and not default) for value in values):
            return None  # which is how to take back a value from a file or from `defaults`
        if is_replaced:
            return (
                f"{recipe}.build_scheduler() replaces our schedule. "
                f"Read self.settings.{name} there, or leave the setting out."
            )
        if name in _NEEDS and (lack := self._lack(*_NEEDS[name], stages)):
            return f"it needs {lack}. Add that, or leave the setting out."
        if name == "shuffle_window" and not self.has_shards:
            return "the data does not come from shards. Leave the setting out."
        can_sample = any(overrides(self.recipe_type, hook) for hook in ("sample", "preview"))
        if name == "sample_every_updates" and not can_sample:
            return f"{recipe} has no sample() method. Add one, or leave the setting out."
        return None

    def _lack(self, other: str, choices: tuple[str, ...], stages: list[Settings]) -> str | None:
        """Who turns the `other` setting off means its refinements to go with it."""
        values = (getattr(each, other) for each in stages)
        in_use = [
            value for value in values if value is not False and value not in (None, "constant")
        ]
        if not in_use and other in self.given:
            return None
        if any(value in choices or not choices for value in in_use):
            return None
        return f"{other}={' or '.join(choices)}" if choices else other


def settings_among(keys: Iterable[str], config: Config) -> set[str]:
    """The names of the WATCHED ones. The key `changes` stands for the keys in it."""
    keys = set(keys)
    if config.key("changes") in keys:
        keys = keys.union(*(config.settings.changes or {}).values())
    return {name for name in WATCHED if config.key(name) in keys}
