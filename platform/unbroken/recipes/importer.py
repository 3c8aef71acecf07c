"""Importing the user's modules from a `Code`, whatever their files hold now.

A module keeps its name and its `__file__`, so pickles and the data files beside it work as usual.
One process may hold several versions of a module: only one is in `sys.modules` at a time.
"""

import builtins
import contextlib
import linecache
import os
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from unbroken.errors import UnbrokenError
from unbroken.recipes.code import SCRIPT, Code, file_of, note_text, read_text, text_that_ran

_INNER_IMPORT = re.compile(r"(^[ \t]+|[:;][ \t]*)(import \w|from [\w.]+ import)", re.MULTILINE)


class Importer:
    """A finder and loader for `sys.meta_path`."""

    serves_kept_code = True

    def __init__(self, code: Code, folder: str) -> None:
        self.code, self.folder = code, folder
        self.reminder = ""  # is added to an error
        self._tops = {name.partition(".")[0] for name in code.sources} - {SCRIPT}
        self._held: dict[str, ModuleType] = {}  # its modules, as they were when it last left
        self._before: dict[str, ModuleType] = {}
        self._has_displaced = False

    def file(self, name: str) -> str:
        return os.path.normpath(Path(self.folder, self.code.sources[name].path))

    def enter(self) -> None:
        """The modules that the process holds stay if they are this code's, so classes stay too."""
        self._before = self._imported()
        self._has_displaced = not all(map(self._is_ours, self._before.items()))
        for name in self._before if self._has_displaced else ():
            del sys.modules[name]
        sys.modules.update(self._held)
        sys.meta_path.insert(0, self)
        self.show_in_tracebacks()

    def leave(self, is_nested: bool) -> bool:
        """Returns whether it took its modules out. They stay if a plain import would give them."""
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        self._held = self._imported()
        edited = (read_text(self.file(n)) != each.text for n, each in self.code.sources.items())
        for name in self.code.sources:
            linecache.cache.pop(self.file(name), None)
        found = ((PathFinder.find_spec(top), self._held.get(top)) for top in self._tops)
        hides = (spec and held and spec.origin not in (None, file_of(held)) for spec, held in found)
        if not (is_nested or self._has_displaced or any(edited) or any(hides)):
            return False
        for name in self._held:
            del sys.modules[name]
        sys.modules.update(self._before)
        return True

    def show_in_tracebacks(self) -> None:
        for name, (_, text) in self.code.sources.items():
            file = self.file(name)
            linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)

    def forget(self) -> None:
        for name in self._imported():
            del sys.modules[name]

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in self.code.sources:
            spec = ModuleSpec(name, self, origin=self.file(name))  # type: ignore[arg-type]
            spec.has_location = True
            if self.code.sources[name].is_package:
                spec.submodule_search_locations = [str(Path(self.file(name)).parent)]
            return spec
        inner = next((kept for kept in self.code.sources if kept.startswith(f"{name}.")), None)
        if inner is None:
            return None
        # A package without an __init__.py, whose folder need not exist here.
        if (found := PathFinder.find_spec(name, path)) and not found.origin:
            return found
        depth = self.code.place(inner).count("/") - name.count(".") - 1
        spec = ModuleSpec(name, None)
        spec.submodule_search_locations = [str(Path(self.file(inner)).parents[depth])]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        self.run(module.__name__, module)

    def run(self, name: str, module: ModuleType) -> None:
        text = self.code.sources[name].text
        note_text(module, text)
        if self._tops and _INNER_IMPORT.search(text):
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        exec(compile(text, self.file(name), "exec", dont_inherit=True), vars(module))

    def get_source(self, name: str) -> str | None:
        return self.code.sources[name].text if name in self.code.sources else None

    def get_resource_reader(self, name: str) -> Any:
        return SourceFileLoader(name, self.file(name)).get_resource_reader(name)

    def get_data(self, path: str) -> bytes:
        return Path(path).read_bytes()

    def _import(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        """A loaded model may import inside a method long after, when other code is in use."""
        level = arguments[3] if len(arguments) > 3 else keywords.get("level")
        is_ours = level or name.partition(".")[0] in self._tops
        if not is_ours or self in sys.meta_path:
            return builtins.__import__(name, *arguments, **keywords)
        self.enter()
        try:
            return builtins.__import__(name, *arguments, **keywords)
        finally:
            self.leave(is_nested=True)

    def _imported(self) -> dict[str, ModuleType]:
        modules = list(sys.modules.items()) if self._tops else ()
        return {name: module for name, module in modules if name.partition(".")[0] in self._tops}

    def _is_ours(self, item: tuple[str, ModuleType]) -> bool:
        name, module = item
        if name in self._held:
            return module is self._held[name]
        if name not in self.code.sources:
            return True
        text = self.code.sources[name].text
        return file_of(module) == self.file(name) and text_that_ran(module) == text


# The importer of each command that is running. A recipe may itself load another run's model.
_in_use: list[Importer | None] = [None]
# Those whose modules are out of sys.modules. Some modules cannot be run twice in one process.
_set_aside: dict[tuple[Code, str], Importer] = {}


def use(code: Code, folder: str) -> Importer:
    """Import from `code` until other code is used, or the enclosing `own_imports` ends."""
    current = _in_use[-1]
    if current and (current.code, current.folder) == (code, folder):
        return current
    _release()
    _in_use[-1] = importer = _set_aside.pop((code, folder), None) or Importer(code, folder)
    importer.enter()
    return importer


def _release() -> None:
    importer, _in_use[-1] = _in_use[-1], None
    if importer and importer.leave(is_nested=any(each and each.code for each in _in_use)):
        _set_aside[importer.code, importer.folder] = importer


def forget_users_modules() -> None:
    """The next use imports them afresh, without whatever they have cached."""
    importer = _in_use[-1]
    _release()
    if importer:
        importer.forget()
    _set_aside.clear()


@contextlib.contextmanager
def own_imports() -> Iterator[None]:
    """Surrounds a command, so that a run's old modules never reach the program that called it."""
    _in_use.append(None)
    failed, path = None, list(sys.path)
    try:
        yield
    except Exception as error:
        if (failed := _in_use[-1]) and failed.reminder:
            if isinstance(error, UnbrokenError) and error.args == (str(error),):
                error.args = (f"{error}\n{failed.reminder}",)
            else:
                error.add_note(failed.reminder)
        raise
    finally:
        # The caller's own folders come first again. A loaded model may still import from the rest.
        sys.path[:] = [*path, *(entry for entry in sys.path if entry not in path)]
        _release()
        _in_use.pop()
        if failed:  # the traceback has yet to be printed
            failed.show_in_tracebacks()
