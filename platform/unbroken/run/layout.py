"""The names in a run directory, and the checks on where a run or an output may be put."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from unbroken.checkpointing.reader import CHECKPOINTS, FROZEN
from unbroken.errors import InputError, os_errors_as_input
from unbroken.storage import open_folder, open_parent
from unbroken.storage.disk import DiskFolder
from unbroken.storage.folder import Content, Folder
from unbroken.storage.location import LocationLike, in_job_upload

RECORD = "run.json"
CONFIG = "config.yaml"
TRAIN_LOG = "train_log.csv"
LOG = "log.jsonl"
ATTEMPTS = "attempts"
CODE = "code"
DAMAGED = "damaged"
ROLLED_BACK = "rolled-back"
SAMPLES = "samples"
SCORES, SCORE_FILE = "scores", r"[0-9a-f]{32}\.json"
SNAPSHOTS = "snapshots"
TENSORBOARD = "tensorboard"
SWEEP_RECORD, TRIALS = "sweep.json", "trials"  # in the folder of a sweep

# Schedulers and shells put their output in a run's folder before it starts.
_IGNORED = re.compile(r"\..*|.*\.(out|err|log)|lost\+found")


def require_durable(folder: Folder) -> None:
    """Refuse a folder that Ray deletes when the job ends."""
    if in_job_upload(folder.location.address):
        raise InputError(
            "In a Ray job, a relative path lands in Ray's temporary folder, where results would "
            "be lost. Give an absolute path that every node shares, or s3://... or gs://..., "
            "as --run-dir or --out."
        )


def require_fit_for_output(folder: Folder, name: str) -> None:
    require_durable(folder)
    if re.search(rf"/({CHECKPOINTS}|{SNAPSHOTS})/step-\d+/[^/]*$", folder.show(name)):
        raise InputError(f"{folder.show(name)} lies inside a checkpoint. Choose another place.")
    if re.search(rf"/{FROZEN}/[0-9a-f]{{32}}\.th$", folder.show(name)):
        raise InputError(f"{folder.show(name)} holds a run's frozen weights. Choose another place.")


def require_vacant(folder: Folder, wanted: str = "run") -> None:
    found = sorted(name for name in folder.list() if not _IGNORED.fullmatch(name))
    if found:
        listed = ", ".join(found[:3]) + (", ..." if len(found) > 3 else "")
        raise InputError(
            f"{folder} is not a {wanted}, and holds other files ({listed}). "
            "Choose a new or empty --run-dir."
        )


def next_numbered(name: str) -> Folder:
    """Claim `runs/NNN-name` under the working directory."""
    parent = Path("runs")
    require_durable(open_folder(parent))
    parent.mkdir(exist_ok=True)
    while True:
        numbers = (re.match(r"(\d{3,})-", path.name) for path in parent.iterdir())
        number = 1 + max((int(match[1]) for match in numbers if match), default=0)
        with contextlib.suppress(FileExistsError):  # another command took the number first
            (path := parent / f"{number:03d}-{name}").mkdir()
            return open_folder(path)


def absent_folders(folder: Folder) -> list[Path]:
    """The local directories that must be created for `folder`, innermost first."""
    if not isinstance(folder, DiskFolder):
        return []
    return [path for path in (folder.path, *folder.path.parents) if not os.path.lexists(path)]


def remove_if_empty(paths: list[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            path.rmdir()


def set_aside(folder: Folder, name: str, blocks: Iterable[bytes]) -> str:
    """Copy the unreadable content of the file `name` to damaged/. Returns the copy's path."""
    file, taken = PurePosixPath(name.replace("/", "-")), folder.list(DAMAGED)
    names = (f"{file.stem}-{number}{file.suffix}" for number in itertools.count(1))
    path = f"{DAMAGED}/{next(name for name in names if name not in taken)}"
    folder.write_blocks(path, blocks)
    return folder.show(path)


def write_output(location: LocationLike, content: Content) -> str:
    """Write a file that a command produces, and return its path for a message."""
    folder, name = open_parent(location)
    require_fit_for_output(folder, name)
    with os_errors_as_input(f"Cannot write {folder.show(name)}"):
        folder.write(name, content)
    return folder.show(name)
