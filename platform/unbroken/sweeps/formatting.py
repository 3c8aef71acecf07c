"""Formatting of swept values, scores and terminal tables, for sweeps and reports alike."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from unbroken.settings.text import show_value
from unbroken.wording import printable, shortened


def show_rounded(value: Any) -> str:
    if isinstance(value, dict):  # `changes`, whose steps are text once they have been stored
        return "{" + ", ".join(f"{key}: {show_rounded(own)}" for key, own in value.items()) + "}"
    return f"{value:.5g}" if isinstance(value, float) else show_value(value)


def show_tick(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else shortened(show_rounded(value), 32)


def is_numeric(values: list[Any]) -> bool:
    return all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)


def sorted_distinct(values: Iterable[Any]) -> list[Any]:
    distinct = list({repr(value): value for value in values}.values())
    return sorted(distinct) if is_numeric(distinct) else sorted(distinct, key=show_rounded)


def make_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """Cells are Text, so that brackets in a user's values are not read as markup."""
    table = Table(box=None, pad_edge=False, show_header=any(columns))
    for column in columns:
        table.add_column(Text(printable(column)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """When the output goes to a pipe, rows are not wrapped."""
    console = Console(width=None if sys.stdout.isatty() else 1000)
    with console.capture() as captured:
        console.print(make_table(columns, rows))
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)
