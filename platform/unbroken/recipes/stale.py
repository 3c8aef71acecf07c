"""Telling whether a file has been edited since its module was imported, as in a notebook."""

import ast
import collections
import inspect
import warnings
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any


def is_stale(module: ModuleType, file: str, text: str) -> bool:
    """Python keeps no module's text, so its functions and its plain constants are compared."""
    if type(vars(module).get("__loader__")) is not SourceFileLoader:  # others may rewrite code
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
            written = [*_nested(compile(tree, file, "exec", dont_inherit=True))]
    except (SyntaxError, ValueError):
        return True
    names, behaviours = {code.co_qualname for code in written}, [*map(_behaviour, written)]
    for code in _loaded(module, module.__name__, set()):
        # A reload leaves the functions and classes that the file no longer has.
        is_current = code.co_qualname.partition(".")[0] in names
        is_here = Path(code.co_filename).absolute() == Path(file)
        if is_current and is_here and _behaviour(code) not in behaviours:
            return True
    # After an import of the file as it is now, it is the program that has changed a member.
    cached = Path(vars(module).get("__cached__") or file)
    is_compiled = cached.exists() and cached.stat().st_mtime > Path(file).stat().st_ctime
    return not is_compiled and _has_other_members(module, tree)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        yield from _nested(each) if isinstance(each, CodeType) else ()


def _behaviour(code: CodeType) -> tuple[Any, ...]:
    """Without line numbers, which a comment moves."""
    constants = [_behaviour(x) if isinstance(x, CodeType) else x for x in code.co_consts]
    return code.co_qualname, code.co_code, code.co_names, constants


def _loaded(owner: object, module: str, seen: set[int]) -> Iterator[CodeType]:
    for value in [*vars(owner).values()]:
        if type(value) in (FunctionType, staticmethod, classmethod):
            if isinstance(function := inspect.unwrap(value), FunctionType):
                yield function.__code__
        elif issubclass(type(value), type) and value.__module__ == module and id(value) not in seen:
            seen.add(id(value))
            yield from _loaded(value, module, seen)


def _has_other_members(module: ModuleType, tree: ast.Module) -> bool:
    names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
    stores = collections.Counter(name.id for name in names if isinstance(name.ctx, ast.Store))
    for node in tree.body:
        match node:
            case ast.Assign([ast.Name(name)], ast.Constant(value)) if stores[name] == 1:
                held = vars(module).get(name)
                if type(held) is type(value) and held != value:
                    return True
            case ast.ClassDef(name, decorator_list=[]):
                held = vars(module).get(name)
                methods = (each.name for each in node.body if isinstance(each, ast.FunctionDef))
                public = {method for method in methods if not method.startswith("_")}
                if isinstance(held, type) and held.__name__ == name and public - {*vars(held)}:
                    return True
    return False
