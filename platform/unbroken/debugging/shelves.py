"""Finding checkpoints from whatever path a user gives, while a live run may prune them."""

import contextlib

from unbroken.checkpointing import manifest as manifests
from unbroken.checkpointing.parts import SUFFIX, read_committed
from unbroken.checkpointing.shelf import FOLDER, Shelf
from unbroken.errors import InputError
from unbroken.rundir.attempts import last_attempt
from unbroken.rundir.directory import ATTEMPTS, RECORD, read_config
from unbroken.storage import open_parent
from unbroken.storage.folder import Folder


class LoneCheckpoint(Shelf):
    """One checkpoint's folder as a shelf. It may have been copied out under any name."""

    def __init__(self, folder: Folder) -> None:
        super().__init__(*parent_of(folder))
        data = read_committed(folder, manifests.NAME)
        self._step = manifests.Manifest.decode(data, folder.show(manifests.NAME)).step

    def path(self, step: int) -> str:
        return self.name

    def folders(self) -> list[int]:
        return [self._step]


def parent_of(folder: Folder) -> tuple[Folder, str]:
    address, mark, query = folder.location.partition("?")
    return open_parent(address.rstrip("/") + mark + query)


def is_run(folder: Folder) -> bool:
    """The folder of a user's own loop counts too, though it has checkpoints alone."""
    names = folder.list()
    folders = {name for name, entry in names.items() if entry.is_folder}
    return (
        RECORD in names
        or (FOLDER in folders and bool(Shelf(folder).folders()))
        or (ATTEMPTS in folders and "from_step" in last_attempt(folder))
    )


def has_lost_its_record(run: Folder) -> bool:
    """A user's own loop never had one, but may have a config.yaml of its own."""
    if RECORD in run.list():
        return False
    with contextlib.suppress(InputError):
        return bool(last_attempt(run)) or "microbatches" in read_config(run)
    return False


def is_checkpoint(folder: Folder) -> bool:
    names = folder.list()
    has_parts, has_manifest = any(name.endswith(SUFFIX) for name in names), manifests.NAME in names
    if has_parts != has_manifest:  # a damaged one, or something else altogether
        return parent_of(folder)[1].startswith("step-")
    return has_parts
