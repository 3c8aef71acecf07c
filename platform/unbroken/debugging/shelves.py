"""Finding checkpoints from whatever path a user gives, while a live run may prune them."""

import contextlib
from collections.abc import Iterator

from unbroken.checkpointing import manifest as manifests
from unbroken.checkpointing.parts import SUFFIX, read_committed
from unbroken.checkpointing.shelf import FOLDER, Shelf
from unbroken.errors import InputError
from unbroken.rundir.directory import RECORD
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
    has_shelf = FOLDER in names and names[FOLDER].is_folder
    return RECORD in names or (has_shelf and bool(Shelf(folder).folders()))


def is_checkpoint(folder: Folder) -> bool:
    names = folder.list()
    has_parts, has_manifest = any(name.endswith(SUFFIX) for name in names), manifests.NAME in names
    if has_parts != has_manifest:  # a damaged one, or something else altogether
        return parent_of(folder)[1].startswith("step-")
    return has_parts


def was_pruned(shelf: Shelf, step: int) -> bool:
    """Ask after a failed read. Pruning unlists a checkpoint before it deletes any file."""
    return step not in shelf.folders() or shelf.is_unfinished(step)


@contextlib.contextmanager
def readable(place: object) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # whoever reads our output has had enough
        raise
    except OSError as error:
        reason = str(error.strerror or error).rstrip(".")
        raise InputError(f"Cannot read {error.filename or place}: {reason}.") from None
