"""Which of a command's settings must take effect. The workers see in a first step if they do."""

from collections.abc import Mapping
from typing import Any

from unbroken.migrations.defaults import are_stored_settings
from unbroken.recipes.defaults import defaults_of
from unbroken.recipes.recipe import Recipe
from unbroken.recipes.unused import WATCHED, settings_among
from unbroken.run.layout import RECORD, SWEEP_RECORD
from unbroken.settings.config import Config, resolve, with_stored_keys
from unbroken.storage import open_parent
from unbroken.storage.location import LocationLike


def given_to_train(
    recipe_type: type[Recipe],
    config: Config,
    file: LocationLike | None,
    in_file: Mapping[str, Any],
    direct: Mapping[str, Any],
) -> frozenset[str]:
    """What a run or a sweep has stored is taken as it is, since it holds every key."""
    if file is not None and are_stored_settings(in_file):
        folder, _ = open_parent(file)
        in_file = {} if any(map(folder.stamp, (RECORD, SWEEP_RECORD))) else in_file
    return frozenset().union(*(_chosen(recipe_type, config, each) for each in (in_file, direct)))


def given_to_resume(stored: Mapping[str, Any], config: Config) -> frozenset[str]:
    """Those that the command adds to `changes`."""
    key = config.key("changes")
    old, new = (
        {(str(step), name, repr(entry[name])) for step, entry in changes.items() for name in entry}
        for changes in (stored.get(key) or {}, config.values()[key] or {})
    )
    return frozenset(settings_among((name for _, name, _ in new - old), config))


def _chosen(recipe_type: type[Recipe], config: Config, given: Mapping[str, Any]) -> set[str]:
    """In a copy of stored settings, those that are not at their defaults."""
    names = settings_among(with_stored_keys(given, recipe_type.Options), config)
    if not are_stored_settings(given):
        return names
    if config.key("data_rules") not in given:  # an earlier release stored them, and refused none
        return set()
    left_out = {*map(config.key, (*WATCHED, "changes"))}
    others = {key: value for key, value in config.values().items() if key not in left_out}
    defaults = resolve(recipe_type.Options, defaults_of(recipe_type), others).settings
    stages = config.every_settings()
    return {n for n in names if any(getattr(each, n) != getattr(defaults, n) for each in stages)}
