"""One interface to a folder, whether on a disk or in an object store."""

import os
from pathlib import Path

from unbroken.storage.disk import DiskFolder
from unbroken.storage.folder import Folder
from unbroken.storage.uris import is_uri, local_path

Location = str | os.PathLike[str]


def open_folder(location: Location) -> Folder:
    """The folder at a path or URI. It need not exist yet, and nothing is created."""
    text = os.fspath(location)
    if is_uri(text):
        from unbroken.storage.object_store import ObjectFolder  # pyarrow is slow to import

        return ObjectFolder(text)
    return DiskFolder(Path(local_path(text)))


def open_parent(location: Location) -> tuple[Folder, str]:
    """The folder that holds a file, and the file's name in it."""
    text = os.fspath(location)
    if is_uri(text):
        path, mark, query = text.partition("?")
        parent, _, name = path.rstrip("/").rpartition("/")
        if not is_uri(parent):  # a bucket has no parent
            return open_folder(text), ""
        return open_folder(parent + mark + query), name
    file = Path(local_path(text))
    return DiskFolder(file.parent), file.name
