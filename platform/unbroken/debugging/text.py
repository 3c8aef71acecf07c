"""Formatting and printing the results of the debugging commands."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from unbroken.monitoring.events import EventSink, Info, Warned
from unbroken.settings.text import show_value
from unbroken.wording import listed, printable_lines


def say(report: EventSink, *lines: str) -> None:
    report(Info(printable_lines("\n".join(lines))))


def warn(report: EventSink, text: str) -> None:
    report(Warned(printable_lines(text)))


def numbered(noun: str, numbers: Collection[int], most: int = 6, plural: str = "") -> str:
    """`step 3`, or `steps 3 and 4`."""
    return f"{(plural or noun + 's') if len(numbers) > 1 else noun} {listed(numbers, most)}"


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [f"  {'  '.join(map(str.ljust, row, widths))}".rstrip() for row in rows]


def differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """The keys whose values differ, with both as text."""

    def text(values: Mapping[str, Any], key: str) -> str:
        return show_value(values[key]) if key in values else "(absent)"

    pairs = {key: (text(a, key), text(b, key)) for key in {**a, **b}}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
