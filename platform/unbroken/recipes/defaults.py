"""The defaults that a recipe's runs have: its own, and no EMA for a language model.

The default EMA suits images. In a short fine-tune it lags behind, and it doubles the weights in
memory. Settings are fixed before any data is read, so the recipe's code has to say that it is a
language model, and the first step checks that it did.
"""

from collections.abc import Collection
from typing import Any

from unbroken.errors import InputError
from unbroken.recipes.reads import names_public_function
from unbroken.recipes.recipe import Recipe
from unbroken.recipes.setup import Setup
from unbroken.settings.schema import Settings

_EMA = "ema_halflife_kimg"
_ASK_FOR_IT = (_EMA, "ema_rampup_ratio")


def defaults_of(recipe_type: type[Recipe]) -> dict[str, Any]:
    is_plain = not _asks_for_ema(recipe_type) and names_public_function(recipe_type, "load_text")
    return {_EMA: None, **recipe_type.defaults} if is_plain else dict(recipe_type.defaults)


def refuse_unasked_ema(setup: Setup, given: Collection[str]) -> None:
    """For a new run whose call of `load_text` was out of sight, as at the top of a module."""
    recipe_type = type(setup.recipe)
    is_default = getattr(setup.config.settings, _EMA) == Settings.model_fields[_EMA].default
    if not (setup.data.is_text and is_default) or _asks_for_ema(recipe_type, given):
        return
    if not names_public_function(recipe_type, "load_text"):
        raise InputError(
            f"{recipe_type.__name__} trains on text, and its exports would be an EMA that nobody "
            f"asked for. Give {_EMA}=null, or a half-life if you want an EMA."
        )


def _asks_for_ema(recipe_type: type[Recipe], given: Collection[str] = ()) -> bool:
    chosen = {*recipe_type.defaults, *given}
    return recipe_type.uses_ema_teacher or not chosen.isdisjoint(_ASK_FOR_IT)
