"""Turning keys and raw values into checked settings and recipe options.

Settings and a recipe's options share one space of keys. So that a new setting never breaks a recipe
with an option of that name, the option keeps the name, and the setting is written `unbroken.NAME`.
"""

import bisect
import contextlib
import dataclasses
import functools
import operator
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from unbroken.credentials import MASK, hiding
from unbroken.errors import InputError
from unbroken.settings import limits
from unbroken.settings.bounds import check_extent
from unbroken.settings.plain import Masked, plain, walk
from unbroken.settings.round_trip import DEFAULT, as_input, stored_form
from unbroken.settings.schedules import ema_profiles
from unbroken.settings.schema import (
    EXCLUSIVE_KEYS,
    NAMED_FEATURES,
    Options,
    Settings,
    default_of,
    is_declared_changeable,
)
from unbroken.settings.secret_options import for_showing, has_mask, secret_keys, with_found_secrets
from unbroken.settings.text import NumberKey, show_value
from unbroken.storage.location import portable_path
from unbroken.wording import did_you_mean, listed, shortened

Model = TypeVar("Model", bound=Options)

PREFIX = "unbroken."
_LONGEST_AS_YAML = 1000

# The settings of the first release, which no recipe could ever declare. Never add to this.
RESERVED = frozenset(
    """
    max_steps batch_size microbatches seed data shuffle drop_last loader_workers
    lr betas eps weight_decay max_grad_norm diverge_after_skips
    lr_schedule lr_final_ratio warmup_steps lr_rampup_kimg
    ema_halflife_kimg ema_rampup_ratio ema_rate ema_rate_warmup ema_sigma_rel ema_snapshots
    precision compile threads deterministic
    val_every_updates val_extra_steps val_seed val_batch_size log_loss_every_epochs
    eval_features eval_samples eval_real_images
    log_every_updates sample_every_updates preview_count sample_batch_size
    checkpoint_every_updates checkpoint_every_seconds
    keep_last keep_best keep_best_metric keep_best_mode keep_every_updates
    """.split()  # noqa: SIM905 (a list would take a line for each)
)


@dataclass(frozen=True)
class Config:
    """The values that a run starts with, and those of each stage that `changes` begins."""

    settings: Settings
    options: Options
    stored_options: Mapping[str, Any]  # which validate to `options`
    missing_secrets: Mapping[str, str]  # the variables that would give them, each with its option
    stages: tuple[tuple[int, "Config"], ...] = ()  # each with the steps that are done before it

    def at(self, step: int) -> "Config":
        """What holds for the update that follows `step` finished ones."""
        begun = bisect.bisect_right(self.stages, step, key=operator.itemgetter(0))
        return self.stages[begun - 1][1] if begun else self

    def key(self, setting: str) -> str:
        """The key of a setting, beside this recipe's options."""
        return PREFIX + setting if setting in type(self.options).model_fields else setting

    def every_settings(self) -> list[Settings]:
        return [self.settings, *(stage.settings for _, stage in self.stages)]

    def values(self) -> dict[str, Any]:
        """Every key, with values that JSON and YAML can hold. Each secret is `Masked`."""
        keys, settings = setting_keys(type(self.options)), self.settings.model_dump(mode="json")
        if changes := settings["changes"]:
            settings["changes"] = {NumberKey(step): entry for step, entry in changes.items()}
        return {keys[name]: value for name, value in settings.items()} | {**self.stored_options}

    def require_secrets(self) -> None:
        """Without them, the values can be compared and shown, but no recipe may get them."""
        if missing := self.missing_secrets:
            keys = list(dict.fromkeys(missing.values()))
            raise InputError(
                f"A run does not store its secrets. Set {listed(missing)} in the environment, or "
                f"give {listed(f'{key}=VALUE' for key in keys)} again."
            )


def resolve(
    options_type: type[Options], defaults: Mapping[str, Any], given: Mapping[str, Any]
) -> Config:
    """Lay the `given` values over `defaults`, and those over the declared defaults."""
    defaults, given = (with_stored_keys(layer, options_type) for layer in (defaults, given))
    values = dict(defaults)
    for exclusive in EXCLUSIVE_KEYS:
        for layer in (defaults, given):
            if any(layer.get(key) is not None for key in exclusive):
                values |= {key: layer.get(key) for key in exclusive}
    # Defaults are merged from class to subclass, so the length that was added last is meant.
    lengths = ("max_steps", duration := setting_keys(options_type)["duration"])
    if tuple(key for key in defaults if key in lengths)[::-1] == lengths and not is_whole(defaults):
        values[duration] = None
    values = overlaid(values, given, options_type)
    values = {key: _normalise(key, value) for key, value in values.items()}
    check_extent(values)
    of_settings = setting_keys(options_type)
    known = [*of_settings.values(), *options_type.model_fields]
    for key in values:
        if key not in known:
            raise InputError(f"There is no setting {shortened(key)!r}.{did_you_mean(key, known)}")
    settings = _validate(Settings, of_settings, values)
    own = {name: values[name] for name in options_type.model_fields if name in values}
    config = _with_options(settings, options_type, own)
    return config if settings.changes is None else _with_stages(config, settings.changes)


def is_whole(values: Mapping[str, Any]) -> bool:
    """As stored settings are, which have every key of their day."""
    return values.keys() >= RESERVED


def overlaid(
    below: Mapping[str, Any], above: Mapping[str, Any], options_type: type[Options]
) -> dict[str, Any]:
    """`below | above`, but a length replaces the other kind, and keep_best_mode does not pass
    from one metric to another.
    """
    below, above = (with_stored_keys(layer, options_type) for layer in (below, above))
    values, duration = below | above, setting_keys(options_type)["duration"]
    if "max_steps" in above and below.get(duration) is not None and duration not in above:
        values[duration] = None
    if above.get(duration) is not None and "max_steps" not in above and not is_whole(below):
        values.pop("max_steps", None)
    old, new = (str(each.get("keep_best_metric")).partition("_ema")[0] for each in (below, values))
    if old != new and "keep_best_mode" not in above:
        values.pop("keep_best_mode", None)
    return values


def _with_options(
    settings: Settings, options_type: type[Options], values: Mapping[str, Any]
) -> Config:
    values, missing = with_found_secrets(options_type, values)
    inputs, keys = as_input(options_type, values), {key: key for key in options_type.model_fields}
    try:
        options = _validate(options_type, keys, inputs)
        stored, options = stored_form(options, inputs, functools.partial(_build, options_type))
    except InputError:
        if not missing:
            raise
        # A validator may reject a mask. The options are checked once the secrets are there.
        options, stored = options_type.model_construct(), _unchecked(options_type, values)
    return Config(settings, options, stored, missing)


def _unchecked(options_type: type[Options], values: Mapping[str, Any]) -> dict[str, Any]:
    stored = dict.fromkeys(options_type.model_fields, DEFAULT) | dict(values)
    for key in stored.keys() - values.keys():
        with contextlib.suppress(ValueError):
            stored[key] = plain(default_of(options_type.model_fields[key]))
    for key in secret_keys(options_type) & values.keys():
        if values[key] and not has_mask(values[key]):
            stored[key] = Masked.of(values[key])
    return stored


def is_changeable(key: str, options_type: type[Options]) -> bool:
    """Whether `changes` may set this stored key."""
    if key in options_type.model_fields:
        return is_declared_changeable(options_type, key) and key not in secret_keys(options_type)
    name = key.removeprefix(PREFIX)
    return name in Settings.model_fields and is_declared_changeable(Settings, name)


def _with_stages(config: Config, changes: Mapping[int, Mapping[str, Any]]) -> Config:
    """Check each entry, and store it in the form that the other values have."""
    limits.CHANGES.check(len(changes), config.key("changes"))
    values = config.values() | {config.key("changes"): None}
    stages, entries = [], {}
    for step in sorted(step for step in changes if changes[step]):
        entry = with_stored_keys(changes[step], type(config.options))
        try:
            stage = _next_stage(config, values, entry)
        except InputError as error:
            raise InputError(f"The change at step {step}: {error}") from None
        values = stage.values()
        entries[step] = {key: values[key] for key in entry}
        stages.append((step, stage))
    settings = config.settings.model_copy(update={"changes": entries or None})
    return dataclasses.replace(config, settings=settings, stages=tuple(stages))


def _next_stage(first: Config, values: Mapping[str, Any], entry: Mapping[str, Any]) -> Config:
    options_type = type(first.options)
    for key in entry:
        if key in values and not is_changeable(key, options_type):
            able = ", ".join(other for other in values if is_changeable(other, options_type))
            how = " An option can if the recipe declares it as unbroken.Changeable[...]."
            is_option = key in options_type.model_fields.keys() - secret_keys(options_type)
            raise InputError(f"{key} cannot change in mid-run. These can: {able}.{how * is_option}")
    stage = resolve(options_type, values, entry)
    old, new = (
        [profile.setting == "ema_sigma_rel" for profile in ema_profiles(each.settings)]
        for each in (first, stage)
    )
    if old != new:
        key = next(key for key in entry if key.startswith("ema_"))
        raise InputError(f"{key} would add or drop an EMA. Give a value for each that the run has.")
    return stage


def _normalise(key: str, value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        value = value.tolist()
    if key == "val_extra_steps" and isinstance(value, int | float):
        return [value]
    is_named = key == "eval_features" and value in NAMED_FEATURES
    is_path = key in ("data", "eval_features", "eval_reference") and not is_named
    if is_path and isinstance(value, str | os.PathLike):
        # Made absolute, as a resume may start elsewhere. A value that is no file may be a name.
        value = os.fspath(value)
        if value.startswith("~") or os.path.exists(value):  # noqa: PTH110 (never raises)
            value = portable_path(value)
    return value


def _validate(model: type[Model], keys: Mapping[str, str], values: Mapping[str, Any]) -> Model:
    """`keys` gives each field's key in `values`."""
    own = {name: values[key] for name, key in keys.items() if key in values}
    try:
        checked = _build(model, own)
    except ValidationError as error:
        raise InputError(_describe(error, keys, values, secret_keys(model))) from None
    for name, value in own.items():
        if isinstance(value, bool) and not isinstance(getattr(checked, name), bool):
            given = f"{keys[name]}={show_value(value)}"
            raise InputError(f"{given}: expected a number. null turns it off.")
    return checked


def _build(model: type[Model], values: dict[str, Any]) -> Model:
    checked = model.model_validate(values, by_name=True)  # a field's key is never its alias
    paths = {
        key: Path(portable_path(str(value))) for key, value in checked if isinstance(value, Path)
    }
    return checked.model_copy(update=paths)


def _describe(
    error: ValidationError,
    keys: Mapping[str, str],
    values: Mapping[str, Any],
    secret: Collection[str],
) -> str:
    problems = error.errors(include_url=False, include_context=False, include_input=False)
    place = problems[0]["loc"]
    # A value-or-list setting fails in both forms. The deepest error is about the form typed.
    problem = max((p for p in problems if p["loc"][:1] == place[:1]), key=lambda p: len(p["loc"]))
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    texts = (x for key in secret for _, x in walk(values.get(key)) if isinstance(x, str))
    reason = hiding(texts, reason)  # a recipe's validator may quote its input
    if not place:
        return f"Conflicting settings: {reason}."
    key = keys.get(str(place[0]), str(place[0]))
    if key not in values:
        if problem["type"] == "missing":
            return f"The recipe needs a value for {key}. Add {key}=VALUE."
        return f"The default of {key} is not valid: {reason}."
    if problem["type"] in ("tuple_type", "list_type"):
        reason = "it should be a list, as in [1,2]"
    elif problem["type"] == "missing":
        reason = "the list is too short"
    elif problem["type"] in ("string_type", "path_type"):
        reason = "it should be text; put it in quotes"
    value = MASK if key in secret else for_showing(key, values[key])
    shown = repr(value)
    # YAML is slow to write, and most of a long value is cut off anyway.
    if len(shown) < _LONGEST_AS_YAML and isinstance(value, str | int | float | list | None):
        with contextlib.suppress(ValueError):
            shown = show_value(value if isinstance(value, float) else plain(value))
    return f"{key}={shortened(shown)}: {reason[0].lower()}{shortened(reason[1:], 500)}."


def setting_keys(options_type: type[Options]) -> dict[str, str]:
    """The key under which each setting is shown and stored beside these options, by its name."""
    taken = options_type.model_fields
    return {name: PREFIX + name if name in taken else name for name in Settings.model_fields}


def with_stored_keys(values: Mapping[str, Any], options_type: type[Options]) -> dict[str, Any]:
    """Rewrite `unbroken.NAME` as `NAME`, unless the recipe has an option of that name."""
    keys = setting_keys(options_type)
    stored = {PREFIX + name: key for name, key in keys.items() if name not in RESERVED}
    return {stored.get(key, key): value for key, value in values.items()}


def unambiguous_setting(key: str) -> str | None:
    """The setting that a stored key names for any recipe, or None if it might be an option."""
    name = key.removeprefix(PREFIX)
    return name if name in Settings.model_fields and (name != key or name in RESERVED) else None
