"""How far a long task has come: a bar in a terminal, and a line now and then in a pipe."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

_LINE_SECONDS = 10.0

Advance = Callable[[int], None]
Track = Callable[[str, int], contextlib.AbstractContextManager[Advance]]


def no_progress_bar(title: str, total: int) -> contextlib.AbstractContextManager[Advance]:
    return contextlib.nullcontext(lambda count: None)


@contextlib.contextmanager
def progress_bar(title: str, total: int, always: bool = False) -> Iterator[Advance]:
    """Outside a terminal, a task under ten seconds prints nothing, unless `always` is set."""
    console = Console(stderr=True)
    if sys.stderr.isatty() and not console.is_dumb_terminal:
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(title, total=total)
            yield lambda count: bar.advance(task, count)
        return
    done, next_line = 0, time.monotonic() + _LINE_SECONDS

    def advance(count: int) -> None:
        nonlocal done, next_line
        done += count
        if (always and done == total) or time.monotonic() >= next_line:
            print(f"{title} {done:,}/{total:,}", file=sys.stderr, flush=True)
            next_line = time.monotonic() + _LINE_SECONDS

    yield advance
