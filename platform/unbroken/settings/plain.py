"""Values in the plain form that JSON and YAML can hold, with a mask in place of each secret."""

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, Self

from pydantic import BaseModel, RootModel, Secret, SecretBytes, SecretStr
from pydantic_core import to_jsonable_python

from unbroken.credentials import MASK, remember

SECRET_TYPES = (SecretStr, SecretBytes, Secret)


class Masked(str):
    """A secret among a run's values. Whatever writes, shows or compares it sees only the mask.

    The secret survives copying and pickling, and so reaches the workers with the other values.
    """

    secret: Any

    @classmethod
    def of(cls, secret: Any) -> Self:
        masked = cls(MASK)
        masked.secret = secret
        remember(str(secret))
        return masked


def plain(value: Any) -> Any:
    """Raises ValueError for an object that has no such form."""
    if value is None or type(value) in (bool, int, str, Masked):
        return value
    if isinstance(value, SECRET_TYPES):
        secret = plain(value.get_secret_value())
        return secret if secret in ("", MASK) else Masked.of(secret)
    if isinstance(value, float) and not math.isfinite(value):
        return str(float(value))  # JSON has no such numbers, and pydantic reads this text
    if isinstance(value, RootModel):
        return plain(value.root)
    if (named := _named_parts(value)) is not None:
        return {_plain_key(key): plain(part) for key, part in named.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = list(map(plain, value))
        return sorted(items, key=json.dumps) if has_unsteady_order(value) else items
    if isinstance(value, Iterator):
        raise ValueError("an iterator can be read only once")
    return to_jsonable_python(value)


def _plain_key(key: Any) -> str:
    return text if isinstance(text := plain(key), str) else json.dumps(text)


def has_unsteady_order(value: Any) -> bool:
    """The order of a set of texts differs from process to process."""
    return isinstance(value, set | frozenset) and not all(isinstance(x, int | float) for x in value)


def _named_parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, BaseModel):
        return dict(iter(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value if isinstance(value, Mapping) else None


def walk(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The value and all that is in it, keys too, each with the nearest key above it."""
    yield name, value
    if (named := _named_parts(value)) is not None:
        for key, part in named.items():
            yield "", key
            yield from walk(part, str(key))
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from walk(item, name)


def is_same(first: Any, second: Any) -> bool:
    """Equal, with the same types and order throughout. NaN is the same as NaN."""
    if isinstance(first, float) and isinstance(second, float):
        return float(first).hex() == float(second).hex()
    if type(first) is not type(second):
        return False
    if (named := _named_parts(first)) is not None:
        return is_same(list(named.items()), list((_named_parts(second) or {}).items()))
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(is_same, first, second))
    return first is second or (first == second) is True  # arrays compare by element
