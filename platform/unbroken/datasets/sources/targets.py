"""Where an example's label or caption lies: in a field, or inside one, as in a key of its .json."""

import contextlib
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from unbroken.datasets.rules import Rules
from unbroken.datasets.sources.captions import named_like_captions
from unbroken.datasets.sources.examples import ImageOptions
from unbroken.errors import InputError
from unbroken.wording import listed

Keys = tuple[str, ...]
Sample = Callable[[], Iterable[Mapping[str, Any]]]  # the decoded fields of a few examples

LABEL_KEYS = ("label", "cls", "class")
_DEEPEST = 8


class Target(NamedTuple):
    """The column of the labels or captions."""

    column: str | None
    class_names: Sequence[str] = ()
    keys: Keys = ()  # the way from the column's value to the label or caption

    def __str__(self) -> str:
        return ".".join((str(self.column), *self.keys))

    def inside(self, value: Any) -> Any:
        """None if the value lacks it."""
        for key in self.keys:
            value = _members(value).get(key)
        return value


def is_text(value: object) -> bool:
    return isinstance(value[0] if value and isinstance(value, list) else value, str)


def _members(value: Any) -> Mapping[str, Any]:
    """Tables often hold a JSON object as its text."""
    if isinstance(value, str | bytes) and value.lstrip()[:1] in ("{", b"{"):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    return value if isinstance(value, dict) else {}


def leaves(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    if len(keys) < _DEEPEST and (members := _members(value)):
        for key, member in members.items():
            yield from leaves(member, (*keys, str(key)))
    elif value is not None:
        yield keys, value


def nested_target(
    fields: Collection[str], sample: Sample, options: ImageOptions, where: str, rules: Rules
) -> Target | None:
    """One inside another field, if none of the `fields`, which could serve themselves, is it."""
    wanted = options.captions or options.labels
    if not wanted or wanted in fields or (wanted is True and not rules.reads_metadata):
        return None
    if wanted is True and (named_like_captions([*fields], rules) if options.captions else fields):
        return None
    values = {k: value for row in sample() for k, value in leaves(dict(row)) if len(k) > 1}
    paths = {".".join(keys): keys for keys in values}
    if isinstance(wanted, str):
        found = [name for name in paths if name == wanted]
        found = found or [name for name in paths if name.endswith(f".{wanted}")]
    elif options.captions:
        texts = {name: keys[-1] for name, keys in paths.items() if is_text(values[keys])}
        named = named_like_captions(list(texts.values()), rules)
        found = [name for name, key in texts.items() if key in named]
    else:  # a deeper one may belong to one object of several
        plain = (n for n, k in paths.items() if len(k) == 2 and isinstance(values[k], str | int))
        found = [name for name in plain if paths[name][1].lower() in LABEL_KEYS]
    kind = options.targets
    if len(found) > 1:
        raise InputError(f"{where} has {kind} in {listed(found)}. Choose, as in {kind}={found[0]}.")
    if paths and not found and isinstance(wanted, str):
        raise InputError(
            f"{where} has no {kind} in {wanted!r}. It has {listed([*fields, *paths], 20)}."
        )
    return Target(paths[found[0]][0], keys=paths[found[0]][1:]) if found else None
