"""Tables for the terminal."""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from unbroken.wording import printable


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """Cells are Text, so that brackets in a user's values are not read as markup."""
    result = Table(box=None, pad_edge=False, show_header=any(columns))
    for column in columns:
        result.add_column(Text(printable(column)), overflow="fold")
    for row in rows:
        result.add_row(*(Text(printable(cell)) for cell in row))
    return result


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """In a pipe, each row stays one line."""
    console = Console(width=None if sys.stdout.isatty() else 1000)
    with console.capture() as captured:
        console.print(table(columns, rows))
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)
