"""Sending code to a cluster that has our dependencies and nothing else of ours."""

import importlib.util
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from unbroken.recipes.reference import imported_from

_PACKAGES = ("unbroken", "train_fns", "tune_spaces")


def runtime_env(files: Iterable[Path], staging: Path) -> tuple[dict[str, Any], Path]:
    """A Ray runtime environment with our packages and the user's `files`, copied to `staging`.

    Also returns the folder that `staging` mirrors.
    """
    files = set(files)
    root = Path(os.path.commonpath([file.parent for file in files])) if files else Path.cwd()
    for file in files:
        copy = staging / file.relative_to(root)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    (staging / "__main__.py").touch()  # Ray refuses an empty folder
    return {"py_modules": list(map(str, _our_packages())), "working_dir": str(staging)}, root


def users_modules(search_path: str | None) -> list[Path]:
    """The Python files in a recipe's folder, and the packages there that were imported so far."""
    if search_path is None:
        return []
    folder = Path(search_path).absolute()
    packages = {folder / name.partition(".")[0] for name in imported_from(folder)}
    return sorted({*folder.glob("*.py"), *(f for p in packages for f in p.rglob("*.py"))})


def _our_packages() -> list[Path]:
    specs = filter(None, map(importlib.util.find_spec, _PACKAGES))
    return [Path(spec.origin).parent for spec in specs if spec.origin]
