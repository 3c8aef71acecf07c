"""Which settings may change once a run has started. Every command asks here.

A setting or option that is declared `Free` never touches the weights, so it may change. The one
exception is a change to or from `sharding=model`, which has arithmetic of its own. `max_steps`,
`duration`, `changes` and `skip_steps` may change as far as the finished steps stay as they were.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from unbroken.settings.config import PREFIX, Config, resolve, unambiguous_setting
from unbroken.settings.course import Position, course, shared_steps
from unbroken.settings.schema import Options, Settings, is_declared_free
from unbroken.settings.secret_options import differ, for_showing
from unbroken.settings.text import show_value

# The free settings that change no logged value and no preview. Any other is assumed to.
_NOT_AFFECTING_EVALUATION = (
    *("loader_workers", "diverge_after_skips", "ema_snapshots"),
    *("val_every_updates", "val_extra_steps", "log_loss_every_epochs", "log_every_updates"),
    *("sample_every_updates", "checkpoint_every_updates", "checkpoint_every_seconds"),
    *("keep_last", "keep_best", "keep_best_metric", "keep_best_mode", "keep_every_updates"),
    *(PREFIX + name for name in ("sharding", "save_frozen", "audit_every_updates", "hang_timeout")),
    *(PREFIX + name for name in ("skip_damaged", "early_stop_patience", "trackers", "cuda_graph")),
)


class Change(NamedTuple):
    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        old, new = (show_value(for_showing(self.key, value)) for value in (self.old, self.new))
        return f"{self.key}: {old} -> {new}"


def is_free(key: str, options: Options | None = None, values: Collection[Any] = ()) -> bool:
    """Without the recipe's `options`, a key that might be one of them counts as not free.

    `values` are those that the key has had, as far as they are known.
    """
    if options is not None and key in type(options).model_fields:
        return is_declared_free(type(options), key)
    name = unambiguous_setting(key) if options is None else key.removeprefix(PREFIX)
    if name is None or (name == "sharding" and "model" in values):
        return False
    return is_declared_free(Settings, name)


def affects_evaluation(key: str) -> bool:
    """Whether changing `key` could alter scores or previews. Any recipe option is assumed to."""
    return not unambiguous_setting(key) or (is_free(key) and key not in _NOT_AFFECTING_EVALUATION)


def changes_between(stored: Mapping[str, Any], config: Config) -> list[Change]:
    """A key that is newer than the `stored` values counts as having had its default."""
    old = resolve(type(config.options), {}, stored).values()
    return _differences(old, config)


def _differences(old: Mapping[str, Any], config: Config) -> list[Change]:
    values = config.values().items()
    return [Change(key, old[key], new) for key, new in values if differ(old.get(key, new), new)]


def steps_unchanged(stored: Mapping[str, Any], config: Config, known: Position) -> float:
    """How many steps of the stored run stay as they are with the timeline that `config` has."""
    timeline = {key: config.values()[key] for key in _timeline_keys(config)}
    old, new = (resolve(type(config.options), stored, given) for given in ({}, timeline))
    return shared_steps(course(old, known), course(new, known))


def refused_on_resume(
    stored: Mapping[str, Any], config: Config, done: Position, may_shorten: bool = False
) -> list[Change]:
    """For a run that goes on from `done`."""
    changes, timeline = _not_free(stored, config), _timeline_keys(config)
    if refused := [change for change in changes if change.key not in timeline]:
        return refused
    if changes and steps_unchanged(stored, config, done) < done.step:
        return changes
    # A run keeps its duration in fewer steps if its batches grow.
    is_same_duration = all(change.key != config.key("duration") for change in changes)
    may_shorten |= bool(config.settings.duration) and is_same_duration
    is_short = config.settings.max_steps <= done.step or not may_shorten
    return [c for c in changes if c.key == "max_steps" and c.new < c.old and is_short]


def refused_on_reading(stored: Mapping[str, Any], config: Config) -> list[Change]:
    """For commands that only read a run. The data may have moved since."""
    return _not_free(stored, config, allowed="data")


def refused_by_checkpoint(stored: Mapping[str, Any], config: Config, at: Position) -> list[Change]:
    """What shows that a checkpoint is another run's. max_steps may have risen since."""
    stored = {**stored, "max_steps": config.settings.max_steps}
    return refused_on_resume(stored, config, at)


def changes_in_fork(stored: Mapping[str, Any], config: Config) -> list[Change]:
    """What keeps a fork from having its source's bits. The source may be another recipe's run."""
    names = {settings.lr_schedule for settings in config.every_settings()}
    allowed = "max_steps" if names <= {"constant", "inverse_sqrt"} else None
    stored = {**stored, config.key("duration"): config.settings.duration}  # max_steps tells all
    return _refused(_differences(stored, config), config, allowed)


def _timeline_keys(config: Config) -> list[str]:
    return [config.key(name) for name in ("max_steps", "duration", "changes", "skip_steps")]


def _not_free(stored: Mapping[str, Any], config: Config, allowed: str = "") -> list[Change]:
    return _refused(changes_between(stored, config), config, allowed)


def _refused(changes: list[Change], config: Config, allowed: str | None) -> list[Change]:
    others = (change for change in changes if change.key != allowed)
    return [c for c in others if not is_free(c.key, config.options, (c.old, c.new))]
