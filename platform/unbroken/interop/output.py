"""Putting an export's files in place. Their names come in the order of writing."""

import json
import os
import posixpath
from collections.abc import Callable, Iterable, Mapping

import xxhash

from unbroken.errors import InputError
from unbroken.run.layout import absent_folders, remove_if_empty
from unbroken.storage.disk import DiskFolder
from unbroken.storage.folder import UNFINISHED, Content, Entry, Folder

Encoder = Callable[[], Content]


def check_overwrites(
    folder: Folder, names: list[str], overwrite: bool, source_files: Iterable[str] = ()
) -> None:
    def real(path: str) -> str:
        return os.path.realpath(path) if isinstance(folder, DiskFolder) else path

    entries = entries_beside(folder, names)
    protected = set(map(real, source_files))
    taken = [name for name in reversed(names) if name in entries]
    for name in taken:
        if real(folder.show(name)) in protected:
            raise InputError(f"{folder.show(name)} is part of the source. Choose another OUT.")
        if entries[name].is_folder:
            raise InputError(f"{folder.show(name)} is a folder. Choose another OUT.")
    was_killed = _temporary(folder, names) in entries and names[-1] not in entries
    if taken and not (overwrite or was_killed):
        raise InputError(f"{folder.show(taken[0])} exists. Choose another OUT, or add --overwrite.")


def entries_beside(folder: Folder, names: list[str]) -> dict[str, Entry]:
    """What is in `folder` already, and in the sub-folders that `names` go into."""
    parents = {"", *map(posixpath.dirname, names)}
    return {posixpath.join(p, name): e for p in parents for name, e in folder.list(p).items()}


def write_files(folder: Folder, files: Mapping[str, Encoder], replaced: list[str]) -> None:
    """Write so that a kill never leaves half a file, nor old files beside new ones."""
    temporary = _temporary(folder, replaced)
    stale = list(reversed(replaced)) if len(replaced) > 1 else []  # one file is replaced at once
    if not isinstance(folder, DiskFolder):
        contents = {name: encode() for name, encode in files.items()}
        if stale:
            folder.write(temporary, b"")
        for name in stale:
            folder.delete(name)
        for name, content in contents.items():
            folder.write(name, content)
        if stale:
            folder.delete(temporary)
        return
    # Write to a temporary folder first. Then rename that folder, or move its files into place.
    is_new = not os.path.lexists(folder.path)
    home = DiskFolder(folder.path.parent) if is_new else folder
    absent = absent_folders(home)
    try:
        if is_new:  # all that it holds will be the output
            home.delete_folder(temporary)
        for name, encode in files.items():
            home.write(f"{temporary}/{name}", encode())
        if is_new:
            home.move(temporary, folder.path.name)
            return
        for name in stale:
            folder.delete(name)
        for name in files:
            folder.move(f"{temporary}/{name}", name)
    finally:
        home.delete_folder(temporary)
        remove_if_empty(absent)


def _temporary(folder: Folder, names: list[str]) -> str:
    """It exists while these files are written. A command that is repeated finds it again."""
    target = json.dumps([folder.location.name, names])
    return f"{UNFINISHED}-{xxhash.xxh3_64_hexdigest(target.encode())}"
