"""Hive's partitions, as Spark and pyarrow write them: a folder named label=3 is a column."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

Partition = dict[str, int | str | None]

_FOLDER = re.compile(r"(?<![^/])([^/=]+)=([^/]*)/")
_NULL = "__HIVE_DEFAULT_PARTITION__"
_WHOLE = re.compile(r"-?[0-9]{1,18}")


def without_partitions(name: str) -> str:
    return _FOLDER.sub("", name)


def partitions_of(names: Iterable[str]) -> dict[str, Partition]:
    """Each file's values. A column holds numbers if all its values are whole, and else text."""
    found = {
        name: {unquote(key): unquote(text) for key, text in _FOLDER.findall(name) if text != _NULL}
        for name in names
    }
    keys = dict.fromkeys(unquote(key) for name in found for key, _ in _FOLDER.findall(name))
    texts = {key for own in found.values() for key in own if not _WHOLE.fullmatch(own[key])}
    return {
        name: {key: int(own[key]) if key in own.keys() - texts else own.get(key) for key in keys}
        for name, own in found.items()
    }
