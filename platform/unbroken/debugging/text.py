"""Findings as lines of plain text."""

from collections.abc import Sequence

from unbroken.events import Report, Said
from unbroken.wording import printable_lines


def say(report: Report, *lines: str) -> None:
    report(Said(printable_lines("\n".join(lines))))


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Indented lines, with the cells of each column one under the other."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [f"  {'  '.join(map(str.ljust, row, widths))}".rstrip() for row in rows]
