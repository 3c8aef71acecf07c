"""Whether a recipe takes prompts, and reading them from a file."""

import inspect
import io
from collections.abc import Mapping

from unbroken.errors import InputError, os_errors_as_input
from unbroken.recipes.recipe import Recipe, overrides
from unbroken.settings import limits
from unbroken.settings.schema import Settings
from unbroken.storage import open_parent


def preview_method(recipe: type[Recipe]) -> str:
    return "preview" if overrides(recipe, "preview") else "sample"


def takes_prompts(recipe: type[Recipe], method: str) -> bool:
    parameters = _parameters(recipe, method)
    return "prompts" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def needs_prompts(recipe: type[Recipe], method: str) -> bool:
    own = _parameters(recipe, method).get("prompts")
    return own is not None and own.default is own.empty


def _parameters(recipe: type[Recipe], method: str) -> Mapping[str, inspect.Parameter]:
    function = getattr(recipe if overrides(recipe, method) else Recipe, method)
    return inspect.signature(function).parameters


def check_prompts(recipe: type[Recipe], method: str, given: bool, source: str) -> None:
    """Refuse prompts that `method` cannot take, or the lack of those that it needs.

    `source` is the setting or flag that gives them.
    """
    name = f"{recipe.__name__}.{method}()"
    if given and not takes_prompts(recipe, method):
        raise InputError(
            f"{name} takes no prompts. Leave out {source}, or define it as "
            f"{method}(self, model, count, labels, prompts=None)."
        )
    if not given and needs_prompts(recipe, method):
        raise InputError(f"{name} needs prompts. Give {source}, or give `prompts` a default.")


def check_preview_prompts(recipe: type[Recipe], settings: Settings) -> None:
    if settings.sample_every_updates:
        given = bool(settings.preview_prompts)
        check_prompts(recipe, preview_method(recipe), given, "preview_prompts")


def read_prompts(location: str) -> list[str]:
    """One prompt a line, in UTF-8. Blank lines are skipped."""
    folder, name = open_parent(location)
    shown = folder.show(name)
    failure = f"--prompts takes a file, and --prompt a text. Cannot read {shown}"
    prompts: list[str] = []
    with os_errors_as_input(failure), io.TextIOWrapper(folder.open(name), "utf-8-sig") as file:
        try:
            while line := file.readline(limits.PROMPT_LENGTH.most + 1):
                limits.PROMPT_LENGTH.check(len(line.rstrip("\n")), shown)
                prompts += filter(None, map(str.strip, line.splitlines()))
                limits.SAMPLES.check(len(prompts), shown)
        except UnicodeDecodeError:
            raise InputError(f"{shown} is not UTF-8 text. Save it as UTF-8.") from None
    if not prompts:
        raise InputError(f"{shown} holds no prompts. Write one on each line.")
    return prompts
