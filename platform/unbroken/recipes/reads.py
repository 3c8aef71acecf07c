"""A guess at whether a recipe reads a setting, from its bytecode, where no reads have been noted.

That is so in a run of an earlier release, and in a sweep that has yet to train. The sweep only
plans by the guess, and takes over steps by what their checkpoint has noted.

The search covers the recipe's methods, and the user's functions and classes that they name, also in
a list or a dict. It goes by names alone, so it may see a read that is none. It misses code that is
imported inside a function, or that walks through all settings.
"""

import contextlib
import dis
import functools
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from unbroken.recipes.recipe import Recipe
from unbroken.settings.course import DECAY_SETTINGS

_EVALUATION = {"sample", "preview", "images", "metrics"}


class _Function(NamedTuple):
    uses: set[str]  # the names and texts in its code
    gives: set[str]  # its own name, its class's, and the attributes that it sets
    of_unbroken: set[str]  # the names that it may take from this package


def settings_read(noted: dict[str, bool] | None, recipe_type: type[Recipe]) -> dict[str, bool]:
    """A checkpoint's notes, as `Reads.found`. Without any, a guess for the DECAY_SETTINGS."""
    if noted is not None:
        return noted
    in_training = {"__init__", *(name for name in vars(Recipe) if name[0] != "_")} - _EVALUATION
    readers = {name: depends_on(recipe_type, name) for name in DECAY_SETTINGS}
    return {name: bool(each & in_training) for name, each in readers.items() if each}


def depends_on(recipe_type: type, setting: str) -> set[str]:
    """The names of the methods, helpers and attributes whose values may depend on the setting."""
    functions, found, count = _functions_of(recipe_type), {setting}, 0
    while count < len(found):
        count = len(found)
        found = found.union(*(each.gives for each in functions if each.uses & found))
    return found - {setting}


def names_public_function(recipe_type: type, name: str) -> bool:
    """Whether the recipe's code names `unbroken.NAME`, under whatever name it imported that."""
    return any(name in each.of_unbroken for each in _functions_of(recipe_type))


def _functions_of(recipe_type: type) -> list[_Function]:
    packages = {cls.__module__.partition(".")[0] for cls in recipe_type.__mro__}
    libraries = _library_folders()
    found, seen = [], set()
    queue: list[Any] = [recipe_type]
    while queue:
        if id(item := queue.pop()) in seen:
            continue
        seen.add(id(item))
        if inspect.isclass(item):
            queue += [*item.__bases__, *vars(item).values()]
        elif isinstance(item, property | functools.cached_property):
            queue.append(item.fget if isinstance(item, property) else item.func)
        elif type(item) in (dict, list, tuple):  # no subclass, which may import its values lazily
            queue += filter(callable, item.values() if isinstance(item, dict) else item)
        elif isinstance(item, functools.partial):
            queue.append(item.func)
        elif callable(item) or isinstance(item, classmethod):
            queue.append(type(item))  # for an object with `__call__`
            queue.append(
                getattr(item, "__func__", None) or getattr(item, "__dict__", {}).get("__wrapped__")
            )
        if isinstance(item, FunctionType) and _is_users(item, packages, libraries):
            found.append(function := _describe(item))
            queue += _named_by(item, function.uses)
    return found


def _library_folders() -> tuple[str, ...]:
    """Also those that PYTHONPATH or a .pth file adds, if pip has installed something there."""
    own = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    added = (Path(entry).absolute() for entry in sys.path)
    installed = (f for f in added if any(f.glob("*.dist-info")) and f != Path.cwd())
    return *(f"{folder}{os.sep}" for folder in (*own, *installed)), "<frozen"


def _is_users(function: FunctionType, packages: set[str], libraries: tuple[str, ...]) -> bool:
    if function.__code__.co_qualname.startswith("__create_fn__"):  # a dataclass's own methods
        return False
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    is_installed = function.__code__.co_filename.startswith(libraries)
    return package not in ("unbroken", "abc") and (package in packages or not is_installed)


def _describe(function: FunctionType) -> _Function:
    uses, gives = set(), {name for name in function.__qualname__.split(".") if name.isidentifier()}
    for code in _nested(function.__code__):
        uses |= {*code.co_names, *code.co_freevars, *(c for c in code.co_consts if type(c) is str)}
        gives |= {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_ATTR"}
    named = _named_by(function, uses)
    functions = (each for each in named if isinstance(each, FunctionType))
    ours = {each.__name__ for each in functions if str(each.__module__).startswith("unbroken.")}
    has_package = "unbroken" in uses or any(each is sys.modules["unbroken"] for each in named)
    return _Function(uses - {"__init__"}, gives, ours | uses if has_package else ours)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _named_by(function: FunctionType, names: set[str]) -> list[Any]:
    named = [function.__globals__.get(name) for name in names]
    modules = [value for value in named if isinstance(value, ModuleType)]
    named += [vars(module).get(name) for module in modules for name in names]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            named.append(cell.cell_contents)
    return named
