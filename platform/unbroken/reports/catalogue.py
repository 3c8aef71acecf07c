"""`unbroken list` and `unbroken settings`. docs/settings.md is also generated from here."""

import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from unbroken.credentials import MASK
from unbroken.settings.config import setting_keys, with_stored_keys
from unbroken.settings.schema import (
    EXCLUSIVE_KEYS,
    Options,
    Settings,
    is_declared_changeable,
    is_declared_free,
)
from unbroken.settings.secret_options import secret_keys
from unbroken.settings.text import show_value
from unbroken.sweeps.formatting import print_table
from unbroken.sweeps.space import built_in_spaces
from unbroken.wording import printable


class SettingRow(NamedTuple):
    key: str
    default: str | None  # None if it must be given
    is_free: bool
    is_changeable: bool
    meaning: str


def settings_of(owner: type[Options], defaults: Mapping[str, Any] = {}) -> list[SettingRow]:
    """`defaults` are a recipe's, and override the defaults that the fields declare."""
    settings, secret = [], secret_keys(owner)
    for key, field in owner.model_fields.items():
        if key in defaults:
            default = _show(MASK if defaults[key] and key in secret else defaults[key])
        elif field.is_required():
            default = None
        elif field.default_factory_takes_validated_data:
            default = "(computed)"
        elif key in secret and (field.default or field.default_factory):
            default = _show(MASK)
        else:
            default = _show(field.get_default(call_default_factory=True))
        meaning = " ".join((field.description or "").split())
        marks = is_declared_free(owner, key), is_declared_changeable(owner, key)
        settings.append(SettingRow(key, default, *marks, meaning))
    return settings


def _show(value: Any) -> str:
    return show_value(to_jsonable_python(value, fallback=str))


def print_settings(recipe: str | None) -> None:
    if recipe is None:
        _print_section("Settings of every run:", settings_of(Settings))
        print("For a recipe's own options and defaults: unbroken settings RECIPE")
    else:
        from unbroken.recipes.defaults import defaults_of  # these import torch
        from unbroken.recipes.reference import find_recipe

        found = find_recipe(recipe).load()
        name, defaults = found.__name__, with_stored_keys(defaults_of(found), found.Options)
        own, keys = set(defaults), setting_keys(found.Options)
        for exclusive in EXCLUSIVE_KEYS:
            if any(defaults.get(key) is not None for key in exclusive):
                defaults = dict.fromkeys(exclusive) | defaults
        by_name = {setting: defaults[key] for setting, key in keys.items() if key in defaults}
        shared = [s._replace(key=keys[s.key]) for s in settings_of(Settings, by_name)]
        shared = [s._replace(default=f"{s.default} *") if s.key in own else s for s in shared]
        _print_section(f"Settings of every run (* marks a default of {name}):", shared)
        _print_section(f"Options of {name}:", settings_of(found.Options, defaults))
    print("Give them as KEY=VALUE or in a --config file. Free settings may change on resume.")
    print("Changeable ones may take new values in mid-run: unbroken resume RUN KEY=VALUE --change")


def _print_section(heading: str, settings: list[SettingRow]) -> None:
    print(printable(heading if settings else f"{heading} none"), end="\n\n")
    if settings:
        rows = (
            [key, default or "(required)", "yes" * free, "yes" * changeable, meaning]
            for key, default, free, changeable, meaning in settings
        )
        print_table(["key", "default", "free", "changeable", "meaning"], rows)
        print()


def print_choices() -> None:
    from unbroken.recipes.reference import recipe_names  # it imports torch

    print("Recipes, for `unbroken train RECIPE` (or give file.py, file.py:Class, module:Class):\n")
    print_table(["", ""], ([name, _describe_recipe(name)] for name in recipe_names()))
    print("\nSpaces, for `unbroken sweep SPACE` (or give a .yaml or .py file):\n")
    spaces = built_in_spaces().items()
    print_table(
        ["", ""], ([name, _describe_space(file.read_text("utf-8"))] for name, file in spaces)
    )


def _describe_recipe(name: str) -> str:
    from unbroken.recipes.reference import find_recipe

    try:
        recipe = find_recipe(name).load()
    except Exception as error:  # noqa: BLE001 (one broken package must not hide the others)
        return f"It cannot be loaded: {error}"
    return _first_paragraph(recipe.__doc__ or sys.modules[recipe.__module__].__doc__ or "")


def _describe_space(text: str) -> str:
    """The file's opening comment or docstring. Running a Python space would import Ray."""
    opening = re.match(r'#(.*)|"""([\s\S]*?)"""', text)
    return _first_paragraph(opening[1] or opening[2] or "") if opening else ""


def _first_paragraph(text: str) -> str:
    return " ".join(re.split(r"\n\s*\n", text.strip())[0].split())
