"""Measuring a YAML document against the limits, before any value is built from it."""

import contextlib
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

import yaml

from unbroken.settings import limits

_WHOLE_NUMBER = re.compile(r"[-+]?[1-9][0-9_]*")


@dataclass
class _Extent:
    """The size of a value once its aliases and merge keys are expanded."""

    values: int = 1
    characters: int = 0
    depth: float = 0


def check_yaml(document: bytes | str, origin: str) -> None:
    """Raises InputError past a limit, and YAMLError for what is not YAML."""
    if yaml.__with_libyaml__:
        # libyaml is many times faster, but it rejects some text that PyYAML's own parser reads.
        with contextlib.suppress(yaml.YAMLError, UnicodeError):
            return _check_events(yaml.parse(document, yaml.CSafeLoader), origin)
    return _check_events(yaml.parse(document, yaml.SafeLoader), origin)


def _check_events(events: Iterable[yaml.Event], origin: str) -> None:
    anchored: dict[str | None, _Extent] = {}
    unclosed: list[tuple[str | None, _Extent]] = [(None, _Extent(0))]  # the root, then collections
    values = characters = 0
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            limits.DEPTH.check(len(unclosed), origin)
            unclosed.append((event.anchor, _Extent(depth=1)))
            anchored[event.anchor] = _Extent(depth=math.inf)  # for an alias inside its own anchor
            values += 1
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, extent = unclosed.pop()
            anchored[anchor] = extent
        elif isinstance(event, yaml.ScalarEvent | yaml.AliasEvent):
            if isinstance(event, yaml.ScalarEvent):
                extent = anchored[event.anchor] = _measure_scalar(event, origin)
            else:
                extent = anchored.get(event.anchor, _Extent())  # the loader names an unknown one
                limits.DEPTH.check(len(unclosed) - 1 + extent.depth, origin)
            values, characters = values + extent.values, characters + extent.characters
        else:
            continue
        limits.VALUES.check(values, origin)
        limits.CHARACTERS.check(characters, origin)
        parent = unclosed[-1][1]
        parent.values += extent.values
        parent.characters += extent.characters
        parent.depth = max(parent.depth, extent.depth + 1)


def _measure_scalar(event: yaml.ScalarEvent, origin: str) -> _Extent:
    text = event.value
    if len(text) > limits.DIGITS.most and (
        event.tag == "tag:yaml.org,2002:int" or (not event.style and _WHOLE_NUMBER.fullmatch(text))
    ):
        limits.DIGITS.check(len(text.lstrip("+-")), origin)
    return _Extent(characters=len(text))
