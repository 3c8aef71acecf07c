"""The type of a table's column, which all shards share, in a form that JSON can store.

It is a name such as INT, a list that holds the type of the items, a dict of the members' types,
or None where only nulls have been seen.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import pyarrow
from pyarrow import types

from unbroken.datasets.sources.formats.tensors import BFLOAT16, is_list

ColumnType = Any

BOOL, INT, FLOAT, STRING, BYTES = "bool", "int", "float", "string", "bytes"
IMAGE, JSON = "image", "json"  # files and texts to decode
TENSOR = "tensor"  # whose writer has chosen its dtype
MIXED = "mixed"  # as JSON allows. Each value stays as it is.
MAPPING = "mapping"  # dicts with keys of their own, such as from words to counts.

_SCALARS = {bool: BOOL, int: INT, float: FLOAT, str: STRING}
_MOST_MEMBERS = 1024  # more make a mapping


def merged(first: ColumnType, second: ColumnType) -> ColumnType:
    if first is None or second is None or first == second:
        return second if first is None else first
    if isinstance(first, list) and isinstance(second, list):
        return [merged(first[0], second[0])]
    if isinstance(first, dict) and isinstance(second, dict):
        members = {name: merged(first.get(name), second.get(name)) for name in first | second}
        return members if len(members) <= _MOST_MEMBERS else MAPPING
    if all(isinstance(kind, dict) or kind == MAPPING for kind in (first, second)):
        return MAPPING
    return FLOAT if (first, second) in ((INT, FLOAT), (FLOAT, INT)) else MIXED


def common_type(each: Iterable[ColumnType]) -> ColumnType:
    return functools.reduce(merged, each, None)


def type_of_json(values: list[Any]) -> ColumnType:
    """Goes a level at a time, since a call for each token would be slow."""
    found: list[ColumnType] = []
    for kind in set(map(type, values)):
        if kind is list:
            items = itertools.chain.from_iterable(v for v in values if type(v) is list)
            found.append([type_of_json(list(items))])
        elif kind is dict:
            members = columns_of(v for v in values if type(v) is dict)
            is_mapping = len(members) > _MOST_MEMBERS
            own = MAPPING if is_mapping else {k: type_of_json(v) for k, v in members.items()}
            found.append(own)
        else:
            found.append(_SCALARS.get(kind))
    return common_type(found)


def columns_of(rows: Iterable[dict[str, Any]]) -> dict[str, list[Any]]:
    """A row that lacks a key adds nothing to that list."""
    columns: dict[str, list[Any]] = {}
    for row in rows:
        for name, value in row.items():
            columns.setdefault(name, []).append(value)
    return columns


def type_of_arrow(field: pyarrow.Field, feature: Any) -> ColumnType:
    """`feature` is what Hugging Face's `datasets` has noted about the field, if anything."""
    if field.metadata == BFLOAT16 or isinstance(field.type, pyarrow.FixedShapeTensorType):
        return TENSOR
    feature = {"feature": feature[0]} if isinstance(feature, list) and feature else feature
    feature = feature if isinstance(feature, dict) else {}
    if feature.get("_type") in ("Image", "Json"):
        return feature["_type"].lower()
    kind = getattr(field.type, "storage_type", field.type)
    kind = kind.value_type if types.is_dictionary(kind) else kind
    if is_list(kind):
        return [type_of_arrow(kind.value_field, feature.get("feature"))]
    if types.is_struct(kind):
        if feature.get("_type") == "Sequence":  # of dicts, which is stored as a dict of lists
            feature = {name: [own] for name, own in feature["feature"].items()}
        return {member.name: type_of_arrow(member, feature.get(member.name)) for member in kind}
    return _scalar_type(kind)


def _scalar_type(kind: pyarrow.DataType) -> ColumnType:
    if types.is_integer(kind) or types.is_floating(kind):
        return INT if types.is_integer(kind) else FLOAT
    name = "".join(itertools.takewhile(str.isalpha, str(kind).removeprefix("large_")))
    return {"null": None, "binary": BYTES, "fixed": BYTES}.get(name, name)


def item_type(kind: ColumnType) -> ColumnType:
    """What is inside any lists."""
    return item_type(kind[0]) if isinstance(kind, list) else kind


def type_name(kind: ColumnType) -> str:
    if isinstance(kind, list):
        return f"list<{type_name(kind[0])}>"
    return "dict" if isinstance(kind, dict) else kind or "null"
