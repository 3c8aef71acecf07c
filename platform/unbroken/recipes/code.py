"""The user's own code: a recipe's file with the modules that it imports, and how to find those.

Imports are read from the text, so one inside a function is found although it has not run yet.
"""

import ast
import contextlib
import functools
import importlib.machinery
import importlib.util
import itertools
import json
import os
import pkgutil
import sys
import sysconfig
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import psutil
import xxhash

from unbroken.errors import InputError
from unbroken.recipes.stale import is_stale

OUR_PACKAGES = ("unbroken", "train_fns", "tune_spaces")
SCRIPT = ""  # the name of a file that is run by its path, and not imported
_INSTALLED = {"site-packages", "dist-packages"}
_IMPORTERS = {"import_module", "__import__", "resolve_name", "locate"}
_MOST_MODULES = 500  # a larger package is a library, even if it is installed from a checkout

# For each module that is known to have run a certain text: its spec then, and that text.
_RAN: weakref.WeakKeyDictionary[ModuleType, tuple[Any, str]] = weakref.WeakKeyDictionary()


class Source(NamedTuple):
    path: str  # where the file was, relative to the recipe's folder
    text: str

    @property
    def is_package(self) -> bool:
        return Path(self.path).name == "__init__.py"


@dataclass(frozen=True)
class Code:
    """It is empty for a built-in or installed recipe, and for a class that has no file."""

    sources: Mapping[str, Source] = field(default_factory=dict, repr=False)  # by module name
    versions: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def __bool__(self) -> bool:
        return bool(self.sources)

    def __hash__(self) -> int:
        return hash(self.digest)

    @functools.cached_property
    def digest(self) -> str:
        """The same wherever the files lie."""
        texts = sorted((name, each.is_package, each.text) for name, each in self.sources.items())
        return source_digest(json.dumps(texts))

    def place(self, name: str) -> str:
        """The module's path in a folder that holds all of this code."""
        return place_of(name, self.sources[name].path)


def place_of(name: str, path: str) -> str:
    file = Path(path).name
    if name == SCRIPT:
        return file
    return name.replace(".", "/") + (f"/{file}" if file == "__init__.py" else ".py")


def source_digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())


def read_text(file: str | Path) -> str | None:
    """None if the file is gone, or is no text."""
    with contextlib.suppress(OSError, UnicodeDecodeError, SyntaxError):
        return importlib.util.decode_source(Path(file).read_bytes())
    return None


def file_of(module: object) -> str | None:
    """Not by getattr, since some modules import their attributes lazily."""
    file = getattr(module, "__dict__", {}).get("__file__")
    return os.path.abspath(file) if isinstance(file, str) else None  # noqa: PTH100


def note_text(module: ModuleType, text: str) -> None:
    _RAN[module] = module.__spec__, text


def text_that_ran(module: ModuleType) -> str | None:
    """None if the file was written while this process ran, as the module may be out of date."""
    spec, text = _RAN.get(module, (None, None))
    if text is not None and spec is module.__spec__:  # a reload makes a new spec
        return text
    with contextlib.suppress(OSError):
        if (file := file_of(module)) and Path(file).stat().st_ctime < _process_start():
            return read_text(file)
    return None


def text_of_imported(module: ModuleType, file: str) -> str | None:
    """What a run may keep of a module that this process holds."""
    text = text_that_ran(module)
    if text is None and (text := read_text(file)) and is_stale(module, file, text):
        raise InputError(
            f"{file} differs from the module that this program has imported, so the run would "
            "not keep the code that it trains. Reload it with importlib.reload, or start again."
        )
    if text is not None:
        note_text(module, text)  # the file may be edited before this program starts another run
    return text


@functools.cache
def _process_start() -> float:
    return float(psutil.Process().create_time())


def is_installed(file: str | Path) -> bool:
    path = Path(file)
    return bool(_INSTALLED & {*path.parts}) or path.is_relative_to(sysconfig.get_path("stdlib"))


def script_code(path: str | Path, text: str) -> Code:
    return Code({SCRIPT: Source(Path(path).name, text)})


def code_of_script(path: Path) -> Code:
    """A script that is no recipe, with the modules that it imports."""
    text = None if is_installed(path) else read_text(path)
    known = {} if text is None else script_code(path, text).sources
    return Code(collect(str(path.parent), known, (), as_imported=True))


def collect(
    folder: str,
    known: Mapping[str, Source],
    names: Iterable[str],
    settings: Any = None,
    as_imported: bool = False,
) -> dict[str, Source]:
    """The `known` sources and the modules `names`, with all the user's modules that they import.

    Code that imports by a computed name may mean any module that a text in it or in the `settings`
    names. `as_imported` takes the modules that this process holds, and not the files as they are.
    """
    search = _Search(Path(folder), as_imported)
    sources, queue, seen = dict(known), [*known, *names], set()
    texts, imports_by_name = set(_texts_in(settings)), False
    while queue:
        if (name := queue.pop()) not in seen:
            seen.add(name)
            if source := sources.get(name) or search.source(name):
                sources[name] = source
                package = name if source.is_package else name.rpartition(".")[0]
                found = _scan(source.text, package)
                queue += [package, *found.names] if package else found.names
                texts |= found.texts
                if found.prefixes:
                    imports_by_name = True
                    queue += search.starting_with(found.prefixes - {""})
                    texts.add(package)
        if not queue and imports_by_name:
            queue, texts = [name for text in texts for name in search.named_by(text)], set()
    return dict(sorted(sources.items()))


def parsed(text: str) -> ast.Module:
    """Empty if the text is no Python. It may never be imported, which would show what is wrong."""
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return ast.parse(text)
    return ast.Module([], [])


class _Imports(NamedTuple):
    names: list[str]  # each may be a module
    texts: set[str]
    prefixes: set[str]  # for each import by a computed name, what is known of the name's start


@functools.lru_cache(maxsize=1024)
def _scan(text: str, package: str) -> _Imports:
    found = _Imports([], set(), set())

    def add(name: str, members: Iterable[str] = ()) -> None:
        with contextlib.suppress(ImportError):  # a relative import that leaves the package
            name = importlib.util.resolve_name(name, package)
            found.names.extend([*_with_parents(name), *(f"{name}.{each}" for each in members)])

    for node in ast.walk(parsed(text)):
        match node:
            case ast.Import(names):
                for alias in names:
                    add(alias.name)
            case ast.ImportFrom(module, names, level):
                add("." * level + (module or ""), (alias.name for alias in names))
            case ast.Assign([ast.Name("__all__")], ast.List(items) | ast.Tuple(items)):
                add(".", (str(item.value) for item in items if isinstance(item, ast.Constant)))
            case ast.Call(ast.Name(called) | ast.Attribute(_, called), [first, *more]) if (
                called in _IMPORTERS
            ):
                start = _constant_start(first)
                if isinstance(first, ast.Constant) and not (more or node.keywords):
                    add(start)
                else:
                    found.prefixes.add(start)
            case ast.Constant(str(value)):
                found.texts.add(value)
    return found


def _constant_start(node: ast.expr) -> str:
    match node:
        case ast.Constant(str(value)):
            return value
        case ast.JoinedStr([first, *_]) | ast.BinOp(first):
            return _constant_start(first)
    return ""


def _with_parents(name: str) -> list[str]:
    parts = itertools.takewhile(bool, name.split("."))
    return list(itertools.accumulate(parts, lambda parent, part: f"{parent}.{part}"))


def _texts_in(settings: Any) -> Iterator[str]:
    """They have not been checked yet, so a list may hold itself."""
    queue, seen = [settings], set()
    while queue:
        if isinstance(value := queue.pop(), str):
            yield value
        elif isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            queue += value.values() if isinstance(value, dict) else value


class _Found(NamedTuple):
    file: str | None  # None for a package without an __init__.py
    folders: tuple[str, ...]  # those of a package


class _Search:
    """Finds the user's own modules as an import would, but runs none."""

    def __init__(self, folder: Path, as_imported: bool) -> None:
        self._folder, self._as_imported = folder, as_imported
        self._find = functools.cache(self._find_anew)

    def source(self, name: str) -> Source | None:
        found, module = self._find(name), sys.modules.get(name)
        if not (found and found.file and found.file.endswith(".py")):
            return None
        text = read_text(found.file)
        if module and file_of(module) == found.file and (self._as_imported or text is None):
            text = text_of_imported(module, found.file)
        return None if text is None else Source(os.path.relpath(found.file, self._folder), text)

    def named_by(self, text: str) -> list[str]:
        """For `a.b` or `a.b.Class`, the module and its parents. For a package, all in it."""
        parents = _with_parents(text.partition(":")[0])
        names = [name for name in parents if name.replace(".", "_").isidentifier()]
        names = list(itertools.takewhile(self._find, names))
        return [*names, *self._below(names[-1])] if names else []

    def starting_with(self, prefixes: set[str]) -> list[str]:
        beside = (each.name for each in pkgutil.iter_modules([str(self._folder)]))
        matches = (name for name in beside if name.startswith(tuple(prefixes)))
        return [name for match in matches for name in self.named_by(match)]

    def _below(self, package: str) -> Iterator[str]:
        found = self._find(package)
        for each in pkgutil.iter_modules(found.folders if found else (), f"{package}."):
            yield each.name
            yield from self._below(each.name) if each.ispkg else ()

    def _find_anew(self, name: str) -> _Found | None:
        parent = name.rpartition(".")[0]
        if name.partition(".")[0] in (*OUR_PACKAGES, "__main__", SCRIPT):
            return None
        if parent in sys.modules and not self._find(parent):
            return None
        imported = None
        if isinstance(module := sys.modules.get(name), ModuleType):
            imported = _Found(file_of(module), tuple(vars(module).get("__path__", ())))
            if self._is_library(name, imported):
                return None
            if self._as_imported:
                return imported
        if not parent:
            finders = (each for each in sys.meta_path if not hasattr(each, "serves_kept_code"))
            specs = (finder.find_spec(name, None) for finder in finders)
        elif package := self._find(parent):
            in_folders = filter(None, map(pkgutil.get_importer, package.folders))
            specs = (finder.find_spec(name) for finder in in_folders)
        else:
            return None
        if spec := next(filter(None, specs), None):
            file = os.path.abspath(spec.origin) if spec.has_location and spec.origin else None  # noqa: PTH100
            found = _Found(file, tuple(spec.submodule_search_locations or ()))
            return None if self._is_library(name, found) else found
        return imported

    def _is_library(self, name: str, found: _Found) -> bool:
        places = [found.file] if found.file else found.folders
        if all(map(is_installed, places)):
            return True
        if "." in name or not found.file:
            return False
        home = Path(found.file).parents[bool(found.folders)]
        if home in (self._folder, Path.cwd()):
            return False
        return any(home.glob("*.dist-info")) or any(map(_is_a_librarys_checkout, found.folders))


@functools.cache
def _is_a_librarys_checkout(package: str) -> bool:
    """As torch or transformers may be. A compiled module cannot be imported a second time."""
    count, compiled = 0, tuple(importlib.machinery.EXTENSION_SUFFIXES)
    for _, folders, files in os.walk(package):
        if "__init__.py" not in files:
            folders.clear()
            continue
        count += sum(file.endswith(".py") for file in files)
        if count > _MOST_MODULES or any(file.endswith(compiled) for file in files):
            return True
    return False
