"""Filling a folder with the output of one command, such as samples or shards."""

import contextlib
from collections.abc import Iterator

from unbroken.errors import InputError, os_errors_as_input
from unbroken.run.claims import OWNER
from unbroken.run.layout import absent_folders, remove_if_empty
from unbroken.run.ownership import own
from unbroken.storage.folder import Folder


@contextlib.contextmanager
def sole_writer(folder: Folder) -> Iterator[None]:
    """Keep other commands out, and leave no trace of that. The folder must not be a run's."""
    with contextlib.ExitStack() as stack:
        stack.callback(remove_if_empty, absent_folders(folder))
        with os_errors_as_input(f"Cannot write to {folder}"):
            try:
                stack.enter_context(own(folder))
            except InputError:
                raise InputError(
                    f"Another command is writing to {folder}. Wait for it, or give another folder."
                ) from None
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                folder.delete_folder(OWNER)
