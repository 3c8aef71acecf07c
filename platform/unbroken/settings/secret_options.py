"""Options that hold a pydantic `SecretStr`, and the refusal of credentials anywhere else.

A run stores a mask where such an option has a secret. A later command finds the secret again in
its own arguments, in the environment or in the option's default.
"""

import functools
import itertools
import os
import re
import typing
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from unbroken.credentials import MASK, is_credential
from unbroken.errors import InputError
from unbroken.settings.bounds import check_extent
from unbroken.settings.plain import SECRET_TYPES, Masked, plain, walk
from unbroken.settings.schema import Options, default_of

_ABSENT = object()


def types_in(annotation: Any) -> list[Any]:
    """All that an annotation names, also in the fields of its models."""
    found: list[Any] = []
    waiting = [annotation]
    while waiting:
        each = waiting.pop()
        if any(each is other for other in found):
            continue
        found.append(each)
        if origin := typing.get_origin(each):
            waiting += [origin, *typing.get_args(each)]
        elif isinstance(each, type) and issubclass(each, BaseModel):
            waiting += [field.annotation for field in each.model_fields.values()]
        else:
            waiting += _field_types(each)
    return found


def _field_types(owner: Any) -> list[Any]:
    """Of a dataclass, a TypedDict or a NamedTuple, or what a type alias stands for."""
    if hasattr(owner, "__value__"):
        return [owner.__value__]
    if not any(hasattr(owner, mark) for mark in ("__dataclass_fields__", "__total__", "_fields")):
        return []
    try:
        return list(typing.get_type_hints(owner).values())
    except NameError:  # a class that names another from inside a function
        return []


def _is_secret_type(each: Any) -> bool:
    return isinstance(each, type) and issubclass(each, SECRET_TYPES)


@functools.lru_cache(maxsize=8)  # a sweep resolves its settings many thousand times
def secret_keys(options_type: type[Options]) -> frozenset[str]:
    """The options that can hold a secret, at any depth."""
    fields = options_type.model_fields.items()
    types = {key: types_in(field.annotation) for key, field in fields}
    return frozenset(key for key, own in types.items() if any(map(_is_secret_type, own)))


def secrets_in(value: Any) -> set[str]:
    return {str(part.secret) for _, part in walk(value) if isinstance(part, Masked)}


def stand_ins_of(options_type: type[Options]) -> set[str]:
    """Declared defaults that are mere words, such as "changeme"."""
    defaults = [_plain_default(options_type.model_fields[key]) for key in secret_keys(options_type)]
    return {text for text in secrets_in(defaults) if not any(map(str.isdigit, text))}


def left_out(stored: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """The options for which a run had a secret, and a repeat of its command has none.

    Laid over the command's values, they have the secret looked up, or the command refused.
    """
    return {
        key: value
        for key, value in stored.items()
        if has_mask(value) and key in values and not has_mask(values[key])
    }


def has_mask(value: Any) -> bool:
    return any(isinstance(part, str) and part == MASK for _, part in walk(value))


def split_secrets(
    values: Mapping[str, Any], options_type: type[Options]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options that can hold a secret, and the other values."""
    keys = secret_keys(options_type)
    secret = {key: value for key, value in values.items() if key in keys}
    return secret, {key: value for key, value in values.items() if key not in keys}


def revealed(value: Any) -> Any:
    """With the secret in place of each mask that carries one."""
    if type(value) is dict:
        return {revealed(key): revealed(part) for key, part in value.items()}
    if type(value) is list:
        return list(map(revealed, value))
    return value.secret if isinstance(value, Masked) else value


def with_found_secrets(
    options_type: type[Options], values: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Also returns the variables that would have to be set for the rest, each with its option."""
    found, missing = dict(values), {}

    def fill(value: Any, default: Any, *path: Any) -> Any:
        if type(value) is dict:
            known = default if isinstance(default, dict) else {}
            return {key: fill(part, known.get(key), *path, key) for key, part in value.items()}
        if type(value) is list:
            known = dict(enumerate(default)) if isinstance(default, list) else {}
            return [fill(item, known.get(index), *path, index) for index, item in enumerate(value)]
        if type(value) is not str or value != MASK:
            return value
        if secret := os.environ.get(variable := _variable(*path)):
            return Masked.of(secret)
        if not isinstance(default, Masked):
            missing[variable] = path[0]
        return default if isinstance(default, Masked) else value

    for key in sorted(secret_keys(options_type)):
        field = options_type.model_fields[key]
        if key in values:
            found[key] = fill(values[key], _plain_default(field), key)
        elif _is_one_secret(field) and (secret := os.environ.get(_variable(key))):
            found[key] = Masked.of(secret)
    return found, missing


def _variable(*path: Any) -> str:
    """As pydantic-settings names it: HF_TOKEN, or STORE__KEYS__0 for a place inside an option."""
    return "__".join(re.sub(r"\W", "_", str(part)) for part in path).upper()


def _is_one_secret(field: FieldInfo) -> bool:
    is_union = type(None) in typing.get_args(field.annotation)
    choices = typing.get_args(field.annotation) if is_union else [field.annotation]
    return any(map(_is_secret_type, choices))


def _plain_default(field: FieldInfo) -> Any:
    try:
        default = plain(default_of(field))
    except (ValueError, KeyError):  # a factory may read a variable that is not set
        return None
    return Masked.of(default) if default and type(default) is str and default != MASK else default


def differ(old: Any, new: Any) -> bool:
    """Whether two stored values differ in more than their secrets."""
    if old == new or MASK in (old, new):
        return False
    if isinstance(old, dict) and isinstance(new, dict):
        return any(differ(old.get(key, _ABSENT), new.get(key, _ABSENT)) for key in {*old, *new})
    if isinstance(old, list) and isinstance(new, list):
        return any(itertools.starmap(differ, itertools.zip_longest(old, new, fillvalue=_ABSENT)))
    return True


def credentials_in(key: str, value: Any) -> list[str]:
    return [x for name, x in walk(value, key) if isinstance(x, str) and is_credential(name, x)]


def for_showing(key: str, value: Any) -> Any:
    """An earlier release may have stored a credential, which need not spread any further."""
    return MASK if credentials_in(key, value) else value


def refuse_credentials(values: Mapping[str, Any], stored: Mapping[str, Any]) -> None:
    """What a run has `stored` passes, so that one from an earlier release goes on."""
    check_extent(values)  # they may come straight from a command
    for key, value in values.items():
        if (found := credentials_in(key, value)) and {*found} - {*credentials_in("", stored)}:
            raise InputError(
                f"{key} holds credentials, and settings are stored with the run. Pass them in the "
                "environment, where the cloud's own tools look for them, or in an option that is "
                "declared as `NAME: pydantic.SecretStr`. If they are none, rename the option."
            )
