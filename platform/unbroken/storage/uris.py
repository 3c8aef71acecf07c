"""Telling paths from URIs, and keeping credentials out of both messages and files."""

import os
import re
from urllib.parse import unquote, urlsplit

_URI = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
# Up to the last "@", because secret keys hold slashes that people forget to escape.
_USER_AND_PASSWORD = re.compile(r"(?<=://)[^\s/@:]*:(?!\d+/)\S*@")
_SECRET_PARAMETER = re.compile(r"(?<=[?&])\w*(?:secret|token|key|signature)\w*=[^&\s]*&?", re.I)
_JOB_UPLOAD = re.compile(r".*/runtime_resources/working_dir_files/[^/]+/?")


def is_uri(text: str) -> bool:
    return _URI.match(text) is not None and not text.startswith("file://")


def local_path(text: str) -> str:
    """An absolute path, with `~` expanded and links left as they are."""
    if text.startswith("file://"):
        text = unquote(urlsplit(text).path)
    return os.path.abspath(os.path.expanduser(text))  # noqa: PTH100, PTH111


def in_job_upload(path: str) -> bool:
    """Whether this lies in Ray's temporary copy of a job's working directory."""
    return _JOB_UPLOAD.match(path) is not None


def lasting_path(text: str) -> str:
    """A path to store: absolute, or relative in a job's upload, which is elsewhere in each job."""
    path = local_path(text)
    return (_JOB_UPLOAD.sub("", path) or ".") if in_job_upload(path) else path


def without_credentials(text: str) -> str:
    if "://" not in text:
        return text
    return _SECRET_PARAMETER.sub("", _USER_AND_PASSWORD.sub("", text))
