"""Where a file or folder is: a path, or a URI in an object store."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import unquote, urlsplit

from unbroken.credentials import without_credentials

LocationLike = str | os.PathLike[str]

_URI = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_PATTERN = re.compile(r"[*?]|\[.+\]|\{.+\}")
_JOB_UPLOAD = re.compile(r".*/runtime_resources/working_dir_files/[^/]+/?")


@dataclass(frozen=True, repr=False)
class Location:
    """`os.fspath` gives the whole text. `str` leaves out credentials, and is safe to show."""

    address: str  # an absolute path, or a URI up to its "?"; with no slash at the end
    query: str = ""  # a URI's options, such as endpoint_override=HOST
    names_a_folder: bool = field(default=False, compare=False)  # typed as "out/", "." or ".."

    @classmethod
    def parse(cls, given: LocationLike) -> Self:
        text = os.fspath(given)
        if not is_uri(text):
            return cls(local_path(text), "", text.rpartition("/")[2] in ("", ".", ".."))
        address, _, query = text.partition("?")
        scheme, _, path = address.partition("://")
        return cls(f"{scheme}://{path.rstrip('/')}", query, path.endswith("/"))

    @property
    def is_uri(self) -> bool:
        return is_uri(self.address)

    @property
    def name(self) -> str:
        """The last part of the path. A bucket has none."""
        return self.split()[1]

    def split(self) -> tuple["Location", str]:
        """The parent, and the name in it. A bucket is its own parent."""
        if not self.is_uri:
            return Location(str(Path(self.address).parent)), Path(self.address).name
        parent, _, name = self.address.rpartition("/")
        return (Location(parent, self.query), name) if is_uri(parent) else (self, "")

    def child(self, name: str) -> "Location":
        if not self.is_uri:
            return Location(str(Path(self.address, name)))
        return Location(f"{self.address}/{name}".rstrip("/"), self.query)

    def without_query(self) -> str:
        """The short form for messages."""
        return without_credentials(self.address)

    def portable(self) -> str:
        """The form to store, which a later command can open from any working directory."""
        return os.fspath(self) if self.is_uri else portable_path(self.address)

    def __fspath__(self) -> str:
        return f"{self.address}?{self.query}" if self.query else self.address

    def __repr__(self) -> str:
        return without_credentials(os.fspath(self)).rstrip("?&") if self.is_uri else self.address


def is_uri(text: str) -> bool:
    return _URI.match(text) is not None and not text.startswith("file://")


def is_pattern(text: str) -> bool:
    """Whether a path may be a glob or a brace pattern."""
    return _PATTERN.search(text) is not None


def local_path(text: str) -> str:
    """An absolute path, with `~` expanded and links left as they are."""
    if text.startswith("file://"):
        text = unquote(urlsplit(text).path)
    return os.path.abspath(os.path.expanduser(text))  # noqa: PTH100, PTH111


def in_job_upload(path: str) -> bool:
    """Whether this lies in Ray's temporary copy of a job's working directory."""
    return _JOB_UPLOAD.match(path) is not None


def portable_path(text: str) -> str:
    """Absolute, except inside a Ray job's upload: that folder moves from job to job."""
    path = local_path(text)
    return (_JOB_UPLOAD.sub("", path) or ".") if in_job_upload(path) else path
