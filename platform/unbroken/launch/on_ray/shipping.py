"""Sending our code to a cluster, and setting up the processes that run it.

The user's modules need no upload: they travel inside the job, as the recipe's `Code`.
"""

import contextlib
import importlib.util
import os
import signal
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from unbroken.determinism.numerics import release_memory
from unbroken.launch.on_ray.relay import process_stop_flag
from unbroken.launch.signals import STOP_SIGNALS, take_stop_signals
from unbroken.recipes.code import OUR_PACKAGES, Code, code_of_script, file_of
from unbroken.recipes.importer import forget_users_modules


def our_packages() -> list[str]:
    """The folders of Unbroken's own packages, for a runtime environment's `py_modules`."""
    specs = filter(None, map(importlib.util.find_spec, OUR_PACKAGES))
    return [str(Path(spec.origin).parent) for spec in specs if spec.origin]


def scripts_code() -> tuple[Code, str]:
    """The running script's own modules, and its folder."""
    script = file_of(sys.modules["__main__"])
    return (code_of_script(Path(script)), str(Path(script).parent)) if script else (Code(), "/")


def write_files(files: Mapping[Path, bytes], target: Path) -> None:
    """Write each file at its place under `target`."""
    for place, content in {
        Path("__main__.py"): b"",
        **files,
    }.items():  # Ray refuses an empty folder
        (target / place).parent.mkdir(parents=True, exist_ok=True)
        (target / place).write_bytes(content)


def enter_users_environment(working_directory: str) -> None:
    if home := os.environ.get("UNBROKEN_USER_HOME"):  # an embedded Ray runs with a scratch home
        os.environ["HOME"] = home  # the real one has the user's credentials and caches
    with contextlib.suppress(OSError):  # the driver's directory may not exist on this node
        os.chdir(working_directory)


def prepare_process(working_directory: str) -> None:
    """Set up a worker or a trial. Call it on the main thread, since it installs signal handlers."""
    enter_users_environment(working_directory)
    take_stop_signals(process_stop_flag.on_signal)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


@contextlib.contextmanager
def restoring_process_state() -> Iterator[None]:
    """Undo what a trial changed, besides generators and torch's flags, which training restores."""
    variables = dict(os.environ)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(variables)
        forget_users_modules()
        for name in [name for name in sys.modules if name.partition(".")[0] == "train_fns"]:
            del sys.modules[name]
        release_memory()
