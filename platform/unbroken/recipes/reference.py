"""Finding a recipe by name, file or module, in a way that works again elsewhere and later."""

import dataclasses
import importlib
import importlib.metadata
import importlib.util
import inspect
import pkgutil
import re
import sys
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, SupportsIndex

import cloudpickle

from unbroken.determinism.randomness import generators_preserved, seed_generators
from unbroken.errors import InputError
from unbroken.recipes.code import (
    SCRIPT,
    Code,
    collect,
    file_of,
    is_installed,
    script_code,
    source_digest,
    text_of_imported,
)
from unbroken.recipes.hooks import check_hooks
from unbroken.recipes.importer import Importer, use
from unbroken.recipes.recipe import Recipe
from unbroken.recipes.versions import versions_of
from unbroken.settings.config import RESERVED
from unbroken.settings.schema import Options
from unbroken.storage.location import local_path, portable_path
from unbroken.wording import did_you_mean

ENTRY_POINTS = "unbroken.recipes"
_FILE_MODULE = "_unbroken_recipe_"


@dataclass(frozen=True)
class RecipeReference:
    kind: Literal["name", "module", "file", "object"]  # an "object" cannot be imported
    target: str  # the registered name, the module, or the file's path
    class_name: str
    search_path: str | None = None  # goes on sys.path first, for the user's other modules
    code: Code = dataclasses.field(default_factory=Code)  # so that every worker runs the same
    loaded: type[Recipe] | None = dataclasses.field(default=None, compare=False)
    reminder: str = dataclasses.field(default="", compare=False)  # names files edited since
    doubt: str = dataclasses.field(default="", compare=False)  # why it may not be the run's code

    @property
    def name(self) -> str:
        """Short, and safe in a folder's name."""
        name = self.target if self.kind == "name" else self.class_name
        return re.sub(r"[^\w.-]", "-", name.lower())

    @property
    def argument(self) -> str:
        """As a command takes it."""
        return self.target if self.kind == "name" else f"{self.target}:{self.class_name}"

    @property
    def folder(self) -> str:
        """What the paths of its code are relative to."""
        return local_path(self.search_path or "/")

    @property
    def main(self) -> str:
        """The name of the recipe's own module in `code`."""
        return SCRIPT if self.kind == "file" else self.target

    def file(self, name: str) -> Path:
        """Where one of its modules was read from."""
        return Path(local_path(f"{self.folder}/{self.code.sources[name].path}"))

    def stored(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("kind", "target", "class_name", "search_path")}

    def portable(self) -> Self:
        """A copy to send to another process. It holds the class only if that cannot be imported."""
        by_value = self.loaded and (self.kind == "object" or self.loaded.__module__ == "__main__")
        return self if by_value else dataclasses.replace(self, loaded=None)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if self.loaded is None:
            return super().__reduce_ex__(protocol)
        return _with_class, (dataclasses.replace(self, loaded=None), cloudpickle.dumps(self.loaded))

    def use_code(self) -> Importer:
        self._put_on_path()
        importer = use(self.code, self.folder)
        importer.reminder = self.reminder
        return importer

    def load(self) -> type[Recipe]:
        importer = self.use_code()
        if self.loaded:
            return self.loaded
        with generators_preserved():
            seed_generators("import")  # a module may draw random numbers as it is imported
            return self._import(importer)

    def completed(self, settings: Any = None) -> Self:
        """Loaded, and with the user's modules that `code` lacks, as their files are now."""
        self._put_on_path()
        # Read before anything runs, so that what runs is what is kept, even during an edit.
        recipe = self._with_modules([self.target] if self.kind == "module" else [], settings)
        before = set(sys.modules)
        loaded = recipe.load()
        # Running it may have added to sys.path, or imported by a name that its text does not show.
        new = (name for name in sys.modules.keys() - before if not name.startswith(_FILE_MODULE))
        names = [*new, *([loaded.__module__] if self.kind == "name" else [])]
        recipe = dataclasses.replace(recipe, loaded=loaded)._with_modules(names, settings)
        own = sorted(recipe.code.sources, key=lambda name: name != recipe.main)
        code = Code(recipe.code.sources, versions_of([*map(recipe.file, own)]))
        return dataclasses.replace(recipe, class_name=self.class_name or loaded.__name__, code=code)

    def _with_modules(self, names: list[str], settings: Any) -> Self:
        found = collect(self.folder, self.code.sources, names, settings, bool(self.loaded))
        return dataclasses.replace(self, code=Code(found))

    def _put_on_path(self) -> None:
        if self.search_path and sys.path[:1] != [folder := self.folder]:
            sys.path[:] = [folder, *(entry for entry in sys.path if entry != folder)]

    def _import(self, importer: Importer) -> type[Recipe]:
        if self.kind == "name":
            return _registered(self.target)
        if self.kind == "module":
            return _pick(_import(self.target), self.class_name, self.target)
        if self.kind == "object":
            raise InputError(
                f"The recipe {self.class_name} was not defined at the top level of a file. "
                f"Use the Python function, with recipe={self.class_name}."
            )
        return _pick(_execute(importer, self.target, self.class_name), self.class_name, self.target)


def _with_class(recipe: RecipeReference, pickled: bytes) -> RecipeReference:
    recipe.use_code()  # first, since unpickling imports the modules that the class uses
    return dataclasses.replace(recipe, loaded=cloudpickle.loads(pickled))


def find_recipe(recipe: str | Path | type[Recipe], settings: Any = None) -> RecipeReference:
    """Load a registered name, `file.py`, `file.py:Class`, `module:Class` or a class.

    The `settings` may name modules, for a recipe that imports by name.
    """
    if isinstance(recipe, str | Path):
        return as_it_is_now(parse_recipe(recipe), settings)
    return _describe(_checked(recipe, repr(recipe))).completed(settings)


def parse_recipe(recipe: str | Path) -> RecipeReference:
    """Nothing is read or run. The class's name is empty if none is given."""
    text = str(recipe)
    home, colon, class_name = text.rpartition(":")
    if not colon or text.endswith(".py"):
        home, class_name = text, ""
    if home.endswith(".py"):
        path = Path(portable_path(home))
        return RecipeReference("file", str(path), class_name, str(path.parent))
    if colon:
        return RecipeReference("module", home, class_name, portable_path("."))
    return RecipeReference("name", home, "")


def as_it_is_now(recipe: RecipeReference, settings: Any = None) -> RecipeReference:
    code = script_code(recipe.target, _read(recipe.target)) if recipe.kind == "file" else Code()
    return dataclasses.replace(recipe, code=code, loaded=None, reminder="").completed(settings)


def _read(path: str) -> str:
    try:
        return importlib.util.decode_source(Path(path).read_bytes())
    except (OSError, UnicodeDecodeError, SyntaxError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"Cannot read the recipe {path}: {reason}.") from None


class _StartsARunError(InputError):
    """The file that is being loaded calls `train`, or the like."""


def refuse_while_importing_a_recipe() -> None:
    """A script that both defines and trains a recipe would train again each time it is loaded."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_code is _execute.__code__:
            raise _StartsARunError(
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


def _execute(importer: Importer, path: str, class_name: str) -> types.ModuleType:
    # Not the file's own name: a recipe called random.py must not replace that module.
    text = importer.code.sources[SCRIPT].text
    module = types.ModuleType(_FILE_MODULE + source_digest(path + text))
    module.__file__ = path
    sys.modules[module.__name__] = module
    try:
        importer.run(SCRIPT, module)
    except _StartsARunError:  # a script that trains its class has defined it by then
        if not hasattr(module, class_name):
            raise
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
    module, name = sys.modules.get(recipe.__module__), recipe.__name__
    file = file_of(module)
    text = module and file and text_of_imported(module, file)
    if not (module and file and text) or getattr(module, name, None) is not recipe:
        return RecipeReference("object", recipe.__module__, name, loaded=recipe)
    target = module.__name__
    if target == "__main__" and module.__package__ and module.__spec__:  # `python -m a.b`
        target = module.__spec__.name
    elif target == "__main__" or target.startswith(_FILE_MODULE):
        path = Path(portable_path(file))
        code = script_code(path, text)
        return RecipeReference("file", str(path), name, str(path.parent), code, recipe)
    root = Path(file).parents[target.count(".") + (Path(file).name == "__init__.py")]
    search_path = None if is_installed(root) else portable_path(str(root))
    return RecipeReference("module", target, name, search_path, loaded=recipe)
