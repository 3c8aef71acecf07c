"""Swept values and scores, as text and in order."""

from collections.abc import Iterable
from typing import Any

from unbroken.settings.text import show_value


def show(value: Any) -> str:
    return f"{value:.5g}" if isinstance(value, float) else show_value(value)


def label(value: Any) -> str:
    """Short enough for a tick."""
    return f"{value:.3g}" if isinstance(value, float) else show_value(value)


def is_numeric(values: list[Any]) -> bool:
    return all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)


def levels_of(values: Iterable[Any]) -> list[Any]:
    """Each value once, in order."""
    distinct = list({repr(value): value for value in values}.values())
    return sorted(distinct) if is_numeric(distinct) else sorted(distinct, key=show)
