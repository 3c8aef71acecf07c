"""Sending code to a cluster that has our dependencies and nothing else of ours."""

import importlib.util
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from unbroken.recipes.reference import OUR_PACKAGES, imported_from

_USERS_CODE = "_unbroken_users_code"


def our_packages() -> list[str]:
    """For a runtime environment's `py_modules`."""
    specs = filter(None, map(importlib.util.find_spec, OUR_PACKAGES))
    return [str(Path(spec.origin).parent) for spec in specs if spec.origin]


def users_modules(folder: Path) -> set[Path]:
    """The Python files in a recipe's folder, and the packages there that were imported so far."""
    packages = {folder / name.partition(".")[0] for name in imported_from(folder)}
    return {*folder.glob("*.py"), *(file for path in packages for file in path.rglob("*.py"))}


def stage(files: Mapping[Path, Path], target: Path) -> None:
    """Copy each file to its place under `target`."""
    target.mkdir(exist_ok=True)
    (target / "__main__.py").touch()  # Ray refuses an empty folder
    for file, place in files.items():
        (target / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target / place)


def py_modules(search_path: str | None, staging: Path) -> list[str]:
    """Our packages, and the user's modules inside one more, where they cannot shadow Ray's own.

    Not a `working_dir`: nodes that share a machine delete that under each other's feet.
    """
    if search_path is None:
        return our_packages()
    folder = Path(search_path).absolute()
    stage({file: file.relative_to(folder) for file in users_modules(folder)}, staging / _USERS_CODE)
    return [*our_packages(), str(staging / _USERS_CODE)]


def find_users_modules() -> list[str]:
    """On a worker: make what `py_modules` sent importable, and return where it lies."""
    spec = importlib.util.find_spec(_USERS_CODE)
    folders = list(spec.submodule_search_locations or ()) if spec else []
    sys.path += [folder for folder in folders if folder not in sys.path]
    return folders
