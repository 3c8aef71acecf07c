"""Up to 0.2, a run kept only the recipe's own file, as code/DIGEST-NAME.py."""

from pathlib import PurePosixPath


def file_name(path: str) -> str | None:
    """The name of the recipe's file, or None if `path` is of today's form."""
    return PurePosixPath(path).name.partition("-")[2] or None


def digest_in(path: str) -> str:
    """The first digits of the file's digest."""
    return PurePosixPath(path).name.partition("-")[0]
