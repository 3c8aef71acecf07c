"""Finding the form in which a run stores its options, by reading that form back.

Workers and later commands build the options from the stored values. So an option has the value
that was given only if its stored form validates to that value again. pydantic's JSON dump is tried
first. A serializer, or a validator that changes its input, can spoil it; then the input is stored.
"""

import contextlib
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from unbroken.credentials import hiding
from unbroken.errors import InputError
from unbroken.settings.plain import SECRET_TYPES, Masked, has_unsteady_order, is_same, plain, walk
from unbroken.settings.schema import Options, default_of
from unbroken.settings.secret_options import revealed, types_in

DEFAULT = "(default)"  # stored for a default that has no plain form, or is declared as excluded


def as_input(options_type: type[Options], values: Mapping[str, Any]) -> dict[str, Any]:
    """What to validate for these stored or given values."""
    inputs = {}
    for name, value in values.items():
        if type(value) in (list, dict):  # the default may have had tuples where no type says so
            with contextlib.suppress(ValueError, KeyError):
                default = default_of(options_type.model_fields[name])
                value = default if is_same(plain(default), value) else value
        if not is_same(value, DEFAULT):
            inputs[name] = revealed(value)
    return inputs


def stored_form(
    options: Options, inputs: Mapping[str, Any], validate: Callable[[dict[str, Any]], Options]
) -> tuple[dict[str, Any], Options]:
    """The values to store for the `options` made of these `inputs`, and what they read back as."""
    options_type, fields = type(options), type(options).model_fields
    dump = {}
    with contextlib.suppress(ValueError):
        dump = options.model_dump(mode="json", by_alias=False, warnings=False, fallback=repr)
    parts = [part for _, part in walk(options)]
    secrets = [str(part.get_secret_value()) for part in parts if isinstance(part, SECRET_TYPES)]
    is_ordinary = not secrets and not any(map(has_unsteady_order, parts))
    if is_ordinary and len(inputs) == len(fields) and is_same(stored := plain(dump), inputs):
        return stored, options  # the inputs were in that form already
    forms = {}
    for name, field in fields.items():
        found = _forms(name, field, getattr(options, name), dump, inputs)
        forms[name] = [f for f in found if not secrets or hiding(secrets, x := json.dumps(f)) == x]
        if not forms[name]:
            raise _refusal(name)
    while True:
        stored = {name: own[0] for name, own in forms.items()}
        try:
            back = validate(as_input(options_type, stored))
        except ValidationError as error:
            failed = {problem["loc"][0] for problem in error.errors() if problem["loc"]}
            lost = [name for name in fields if name in failed] or list(fields)
        else:
            lost = [n for n in fields if not _has_arrived(n, options, back, stored, inputs)]
            if not lost:
                return stored, back
        # A validator of the whole model may have made one option of another.
        others = [name for name in fields if forms[name][1:]]
        if not (left := [name for name in lost if name in others] or others):
            raise _refusal(lost[0])
        for name in left:
            del forms[name][0]


def _forms(
    name: str, field: FieldInfo, value: Any, dump: Mapping[str, Any], inputs: Mapping[str, Any]
) -> list[Any]:
    """In the order of preference."""
    parts = [part for _, part in walk(value)]
    has_secret = any(isinstance(part, SECRET_TYPES) for part in parts)
    if field.exclude and name not in inputs and not has_secret:
        return [DEFAULT]
    trusts_dump = name in dump and not has_secret and not any(map(has_unsteady_order, parts))
    makers: list[Callable[[], Any]] = [lambda: plain(dump[name] if trusts_dump else value)]
    if name in inputs and isinstance(value, SECRET_TYPES):
        makers.append(lambda: Masked.of(revealed(plain(inputs[name]))))
    elif not has_secret:  # in the input, nothing shows which text is the secret
        makers.append(lambda: plain(inputs[name] if name in inputs else default_of(field)))
    forms = []
    for make in makers:
        with contextlib.suppress(ValueError):
            forms.append(make())
    return forms if name in inputs else [*forms, DEFAULT]


def _has_arrived(
    name: str, options: Options, back: Options, stored: Mapping[str, Any], inputs: Mapping[str, Any]
) -> bool:
    wanted, found = getattr(options, name), getattr(back, name)
    if is_same(wanted, found):
        return True
    try:
        are_alike = is_same(plain(wanted), plain(found))
    except ValueError:  # objects that cannot be compared, which the same input will make again
        return is_same(stored[name], inputs.get(name, DEFAULT))
    # `Sequence[int]` and `str | Path` say that either type will do.
    types = types_in(type(options).model_fields[name].annotation)
    return (
        are_alike and Any not in types and (Sequence in types or (Path in types and str in types))
    )


def _refusal(name: str) -> InputError:
    return InputError(
        f"{name} cannot be stored with the run so that it reads back as the value that was given. "
        "Give it as numbers, text, lists and mappings with text as keys, or declare its whole "
        "type, as in `tuple[int, ...]`, `dict[int, float]` or `pydantic.SecretStr`."
    )
