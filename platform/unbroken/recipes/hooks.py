"""Refusing a recipe whose hooks cannot be called, before it trains."""

import inspect
from typing import Any

from unbroken.errors import InputError
from unbroken.recipes.recipe import Recipe, overrides
from unbroken.recipes.whole_batch import HOOKS, is_whole_batch

# Each method of Recipe that the platform may call, with the names of its arguments after `self`.
_HOOKS = {
    name: list(inspect.signature(method).parameters)[1:]
    for name, method in vars(Recipe).items()
    if inspect.isfunction(method) and not name.startswith("_") and name != "ema_teacher"
}
_TAKE_PROMPTS = ("sample", "preview")
_REPLACED_BY_PHASES = ("loss", "build_optimizer")  # beside build_phases, nothing calls these


def check_hooks(recipe: type[Recipe]) -> None:
    _check_whole_batch(recipe)
    unused = _REPLACED_BY_PHASES if overrides(recipe, "build_phases") else ()
    for hook, arguments in _HOOKS.items():
        if hook not in unused and overrides(recipe, hook) and not _can_call(recipe, hook):
            prompts = ["prompts=None"] if hook in _TAKE_PROMPTS else []
            raise InputError(
                f"{recipe.__name__}.{hook} is a hook, and must be a method "
                f"{hook}({', '.join(['self', *arguments, *prompts])}). "
                "If it is meant for something else, rename it."
            )


def _check_whole_batch(recipe: type[Recipe]) -> None:
    name, pair = (
        recipe.__name__,
        "encode_microbatch(model, batch) and whole_batch_loss(model, encoded)",
    )
    if is_whole_batch(recipe.loss):
        if not all(overrides(recipe, hook) for hook in HOOKS):
            raise InputError(f"In place of loss(), {name} needs both {pair}.")
        if overrides(recipe, "count_targets"):
            raise InputError(
                f"{name}.whole_batch_loss takes its own mean, so count_targets would weight "
                "nothing. Put this in its place: count_targets = None"
            )
    elif all(overrides(recipe, hook) for hook in HOOKS):
        owner = next(vars(each) for each in recipe.__mro__ if "loss" in vars(each))
        if any(map(owner.get, HOOKS)):
            raise InputError(f"{name} has loss(), and also {pair}, which replace it. Remove one.")


def _can_call(recipe: type[Recipe], hook: str) -> bool:
    found, declared = getattr(recipe, hook), inspect.getattr_static(recipe, hook)
    takes_self = inspect.isfunction(declared)
    if not inspect.isfunction(getattr(declared, "__func__", declared)):
        return callable(found)  # such as a collator object, whose signature may not be known
    # Not that of the wrapped function, since a decorator may supply some of its arguments.
    signature = inspect.signature(found, follow_wrapped=False)
    prompts: dict[str, Any] = {}
    if hook in _TAKE_PROMPTS and "prompts" in signature.parameters:
        prompts["prompts"] = None
    try:
        signature.bind(*[None] * (takes_self + len(_HOOKS[hook])), **prompts)
    except TypeError:
        return False
    return True
