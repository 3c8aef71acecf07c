"""Telling paths from URIs, and keeping credentials out of both messages and files."""

import os
import re
from urllib.parse import unquote, urlsplit

_URI = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
# Up to the last "@", because secret keys hold slashes that people forget to escape.
_USER_AND_PASSWORD = re.compile(r"(?<=://)[^\s/@:]*:(?!\d+/)\S*@")
_SECRET_PARAMETER = re.compile(r"(?<=[?&])\w*(?:secret|token|key|signature)\w*=[^&\s]*&?", re.I)


def is_uri(text: str) -> bool:
    return _URI.match(text) is not None and not text.startswith("file://")


def local_path(text: str) -> str:
    """An absolute path, with `~` expanded and links left as they are."""
    if text.startswith("file://"):
        text = unquote(urlsplit(text).path)
    return os.path.abspath(os.path.expanduser(text))  # noqa: PTH100, PTH111


def without_credentials(text: str) -> str:
    if "://" not in text:
        return text
    return _SECRET_PARAMETER.sub("", _USER_AND_PASSWORD.sub("", text))
