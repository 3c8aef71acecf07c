"""Finding a recipe by name, file or module, in a way that works again elsewhere and later."""

import dataclasses
import importlib
import importlib.metadata
import importlib.util
import inspect
import linecache
import pkgutil
import re
import sys
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import xxhash

from unbroken.determinism.randomness import generators_preserved, seed_generators
from unbroken.errors import InputError
from unbroken.recipes.hooks import check_hooks
from unbroken.recipes.recipe import Recipe
from unbroken.settings.config import RESERVED
from unbroken.settings.schema import Options
from unbroken.storage.location import local_path, portable_path
from unbroken.wording import did_you_mean

ENTRY_POINTS = "unbroken.recipes"
OUR_PACKAGES = ("unbroken", "train_fns", "tune_spaces")
_INSTALLED = ("site-packages", "dist-packages")
_FILE_MODULE = "_unbroken_recipe_"


@dataclass(frozen=True)
class RecipeReference:
    kind: Literal["name", "module", "file", "object"]  # an "object" cannot be imported
    target: str  # the registered name, the module, or the file's path
    class_name: str
    search_path: str | None = None  # goes on sys.path first, for the user's other modules
    source: str | None = None  # a file's text, so that every worker runs the same code
    loaded: type[Recipe] | None = dataclasses.field(default=None, compare=False)

    @property
    def name(self) -> str:
        """Short, and safe in a folder's name."""
        name = self.target if self.kind == "name" else self.class_name
        return re.sub(r"[^\w.-]", "-", name.lower())

    @property
    def argument(self) -> str:
        """As a command takes it."""
        return self.target if self.kind == "name" else f"{self.target}:{self.class_name}"

    def stored(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("kind", "target", "class_name", "search_path")}

    def portable(self) -> Self:
        """A copy to send to another process. It holds the class only if that cannot be imported."""
        by_value = self.loaded and (self.kind == "object" or self.loaded.__module__ == "__main__")
        return self if by_value else dataclasses.replace(self, loaded=None)

    def load(self) -> type[Recipe]:
        if self.search_path and (folder := local_path(self.search_path)) not in sys.path:
            sys.path.insert(0, folder)
        if self.loaded:
            return self.loaded
        with generators_preserved():
            seed_generators("import")  # a module may draw random numbers as it is imported
            return self._import()

    def _import(self) -> type[Recipe]:
        if self.kind == "name":
            return _registered(self.target)
        if self.kind == "module":
            return _pick(_import(self.target), self.class_name, self.target)
        if self.source is None:
            raise InputError(
                f"The recipe {self.class_name} was not defined at the top level of a file. "
                f"Use the Python function, with recipe={self.class_name}."
            )
        return _pick(_execute(self.source, self.target), self.class_name, self.target)


def find_recipe(recipe: str | Path | type[Recipe]) -> RecipeReference:
    """Load a registered name, `file.py`, `file.py:Class`, `module:Class` or a class."""
    if not isinstance(recipe, str | Path):
        return _describe(_checked(recipe, repr(recipe)))
    text = str(recipe)
    home, colon, class_name = text.rpartition(":")
    if not colon or text.endswith(".py"):
        home, class_name = text, ""
    if home.endswith(".py"):
        path = Path(portable_path(home))
        found = RecipeReference("file", str(path), class_name, str(path.parent), read_source(path))
    elif colon:
        found = RecipeReference("module", home, class_name, portable_path("."))
    else:
        found = RecipeReference("name", home, "")
    loaded = found.load()
    return dataclasses.replace(found, class_name=class_name or loaded.__name__, loaded=loaded)


def recipe_given(recipe: str | Path | type[Recipe] | None) -> RecipeReference | None:
    """For a function that reads a run, and takes `recipe` in case the run cannot find its own."""
    return None if recipe is None else find_recipe(recipe)


def imported_from(folder: Path) -> list[str]:
    """The loaded modules that are the user's own, found through `folder` on sys.path."""
    names = []
    for name, module in list(sys.modules.items()):
        top, file = name.partition(".")[0], getattr(module, "__dict__", {}).get("__file__")
        is_there = file and Path(file).with_suffix("").is_relative_to(folder / top)
        if is_there and top not in OUR_PACKAGES:
            names.append(name)
    return [] if folder.name in _INSTALLED else names


def read_source(path: Path) -> str:
    try:
        return importlib.util.decode_source(path.read_bytes())
    except (OSError, UnicodeDecodeError, SyntaxError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"Cannot read the recipe {path}: {reason}.") from None


def source_digest(source: str) -> str:
    return xxhash.xxh3_64_hexdigest(source.encode())


def refuse_while_importing_a_recipe() -> None:
    """A script that both defines and trains a recipe would train again each time it is loaded."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_code is _execute.__code__:
            raise InputError(
                f"{frame.f_locals['path']} starts a run when it is imported. "
                'Put that call under `if __name__ == "__main__":`.'
            )
        frame = frame.f_back


def recipe_names() -> list[str]:
    return sorted({entry.name for entry in importlib.metadata.entry_points(group=ENTRY_POINTS)})


def _registered(name: str) -> type[Recipe]:
    entries = importlib.metadata.entry_points(group=ENTRY_POINTS, name=name)
    # Another package's recipe wins, so that a new built-in never takes over a name in use.
    for entry in sorted(entries, key=lambda entry: entry.module.startswith("train_fns.")):
        return _checked(entry.load(), name)
    # A Ray job has our code but no entry points, and people add files of their own to train_fns/.
    built_in = importlib.util.find_spec("train_fns")
    folders = built_in.submodule_search_locations if built_in else None
    if name in (module.name for module in pkgutil.iter_modules(folders or [])):
        return _pick(_import(f"train_fns.{name}"), "", name)
    raise InputError(
        f"There is no recipe {name!r}.{did_you_mean(name, recipe_names())} "
        f"Give one of {', '.join(recipe_names())}, or file.py, file.py:Class or module:Class."
    )


def _import(name: str) -> types.ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"{name!r} is neither a module nor a file that ends in .py.")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise InputError(f"There is no module {name!r} to take a recipe from.") from None
        raise


def _execute(source: str, path: str) -> types.ModuleType:
    # Not the file's own name: a recipe called random.py must not replace that module.
    module = types.ModuleType(_FILE_MODULE + source_digest(path))
    module.__file__ = path
    sys.modules[module.__name__] = module
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    exec(compile(source, path, "exec"), module.__dict__)
    return module


def _pick(module: types.ModuleType, class_name: str, origin: str) -> type[Recipe]:
    recipes = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Recipe) and value is not Recipe
    }
    if class_name:
        if not hasattr(module, class_name):
            hint = did_you_mean(class_name, recipes)
            raise InputError(f"{origin} has no class {class_name!r}.{hint}")
        return _checked(getattr(module, class_name), f"{origin}:{class_name}")
    own = [value for value in recipes.values() if value.__module__ == module.__name__]
    complete = [value for value in own if not inspect.isabstract(value)] or own
    if not complete:
        raise InputError(f"{origin} defines no subclass of unbroken.Recipe.")
    if len(complete) > 1:
        names = [value.__name__ for value in complete]
        raise InputError(f"{origin} defines {', '.join(names)}. Name one: {origin}:{names[0]}")
    return _checked(complete[0], origin)


def _checked(found: Any, origin: str) -> type[Recipe]:
    if not (isinstance(found, type) and issubclass(found, Recipe)):
        raise InputError(f"{origin} is not a subclass of unbroken.Recipe.")
    if inspect.isabstract(found):
        missing = ", ".join(f"{name}()" for name in sorted(found.__abstractmethods__))
        raise InputError(f"The recipe {found.__name__} lacks {missing}.")
    if not issubclass(found.Options, Options):
        raise InputError(f"{found.__name__}.Options must be a subclass of unbroken.Options.")
    for key in found.Options.model_fields.keys() & RESERVED:
        raise InputError(
            f"{found.__name__}.Options declares {key}, which is a setting of the platform. "
            f"To change its default, write `defaults = {{{key!r}: ...}}` in the recipe."
        )
    check_hooks(found)
    return found


def _describe(recipe: type[Recipe]) -> RecipeReference:
    module = sys.modules.get(recipe.__module__)
    file = getattr(module, "__file__", None)
    name = recipe.__name__
    if not file or not Path(file).is_file() or getattr(module, name, None) is not recipe:
        return RecipeReference("object", recipe.__module__, name, loaded=recipe)
    path = Path(portable_path(file))
    if recipe.__module__ == "__main__" or recipe.__module__.startswith(_FILE_MODULE):
        return RecipeReference("file", str(path), name, str(path.parent), read_source(path), recipe)
    root = (
        Path(file).absolute().parents[recipe.__module__.count(".") + (path.name == "__init__.py")]
    )
    installed = root.name in _INSTALLED
    search_path = None if installed else portable_path(str(root))
    return RecipeReference("module", recipe.__module__, name, search_path, loaded=recipe)
