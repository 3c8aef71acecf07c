"""Sending our code and the user's to a cluster, and setting up the processes that run it."""

import contextlib
import importlib.util
import os
import shutil
import signal
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from unbroken.determinism.numerics import release_memory
from unbroken.launch.on_ray.relay import process_stop_flag
from unbroken.launch.signals import STOP_SIGNALS, take_stop_signals
from unbroken.recipes.reference import OUR_PACKAGES, imported_from
from unbroken.storage.location import local_path

_USERS_CODE = "_unbroken_users_code"


def our_packages() -> list[str]:
    """The folders of Unbroken's own packages, for a runtime environment's `py_modules`."""
    specs = filter(None, map(importlib.util.find_spec, OUR_PACKAGES))
    return [str(Path(spec.origin).parent) for spec in specs if spec.origin]


def users_modules(folder: Path) -> set[Path]:
    """The Python files in a recipe's folder, and the packages there that were imported so far."""
    packages = {folder / name.partition(".")[0] for name in imported_from(folder)}
    return {*folder.glob("*.py"), *(file for path in packages for file in path.rglob("*.py"))}


def copy_files(files: Mapping[Path, Path], target: Path) -> None:
    """Copy each file to its place under `target`."""
    target.mkdir(exist_ok=True)
    (target / "__main__.py").touch()  # Ray refuses an empty folder
    for file, place in files.items():
        (target / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target / place)


def py_modules(search_path: str | None, staging: Path) -> list[str]:
    """Our packages, plus one that wraps the user's modules so that they cannot shadow Ray's.

    A `working_dir` would not do: nodes on one machine delete it while the others still use it.
    """
    if search_path is None:
        return our_packages()
    folder = Path(search_path).absolute()
    copy_files(
        {file: file.relative_to(folder) for file in users_modules(folder)}, staging / _USERS_CODE
    )
    return [*our_packages(), str(staging / _USERS_CODE)]


def find_users_modules() -> list[str]:
    """On a worker: make what `py_modules` sent importable, and return its folders."""
    spec = importlib.util.find_spec(_USERS_CODE)
    folders = list(spec.submodule_search_locations or ()) if spec else []
    sys.path += [folder for folder in folders if folder not in sys.path]
    return folders


def enter_users_environment(working_directory: str) -> None:
    if home := os.environ.get("UNBROKEN_USER_HOME"):  # an embedded Ray runs with a scratch home
        os.environ["HOME"] = home  # the real one has the user's credentials and caches
    find_users_modules()
    with contextlib.suppress(OSError):  # the driver's directory may not exist on this node
        os.chdir(working_directory)


def prepare_process(working_directory: str) -> None:
    """Set up a worker or a trial. Call it on the main thread, since it installs signal handlers."""
    enter_users_environment(working_directory)
    take_stop_signals(process_stop_flag.on_signal)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


@contextlib.contextmanager
def restoring_process_state(search_path: str | None) -> Iterator[None]:
    """Undo what a trial changed, besides generators and torch's flags, which training restores."""
    variables = dict(os.environ)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(variables)
        _forget_users_modules(search_path)
        release_memory()


def _forget_users_modules(search_path: str | None) -> None:
    """Make the next trial import the user's modules afresh, without whatever they cached."""
    folders = [
        Path(local_path(folder)) for folder in (search_path, *find_users_modules()) if folder
    ]
    names = {name for folder in folders for name in imported_from(folder)}
    names |= {name for name in sys.modules if name.partition(".")[0] == "train_fns"}
    for name in names - {"__main__"}:
        del sys.modules[name]
