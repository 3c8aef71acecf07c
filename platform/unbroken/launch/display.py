"""What the person at the terminal sees: a progress bar, or plain lines in a pipe."""

import contextlib
import re
import sys
import threading
import time
from datetime import timedelta

from rich.console import Console
from rich.control import Control
from rich.progress_bar import ProgressBar
from rich.segment import ControlType, Segments
from rich.table import Table
from rich.text import Text

from unbroken.monitoring.events import Event, Info, Started, Stepped, Validated, Warned
from unbroken.monitoring.timing import Timing
from unbroken.wording import counted

_BAR_SECONDS = 0.1
_LINE_SECONDS = 10.0
_SHOWN_METRICS = re.compile(
    r"train_loss|val_(loss|frechet_[a-z0-9]+|fi?d\d+k?(_dinov2)?)(_vs\d+k?)?(_ema)?"
)
_CLEAR_LINE = Control(ControlType.CARRIAGE_RETURN, (ControlType.ERASE_IN_LINE, 2))


class Display:
    """Prints events. It has no thread and never takes over stdout, so pdb still works."""

    def __init__(self) -> None:
        self._console = Console()
        self._has_bar = sys.stdout.isatty() and not self._console.is_dumb_terminal
        self._lock = threading.Lock()
        self._max_steps = 0
        # The first two steps reported, with their times. The rate counts from the second, since
        # a validation and a preview are rehearsed after the first, which can take minutes.
        self._first_reports: list[tuple[int, float]] = []
        self._next_draw = 0.0
        self._bar_is_drawn = False

    def __call__(self, event: Event) -> None:
        if isinstance(event, Stepped):
            now = time.monotonic()
            if len(self._first_reports) < 2:
                self._first_reports.append((event.step, now))
            if now < self._next_draw:
                return
        # Ignore a broken pipe: Ctrl-C also ends a `tee` on our output, and the run must still save.
        with self._lock, contextlib.suppress(OSError):
            self._show(event)

    def _show(self, event: Event) -> None:
        match event:
            case Started(step, max_steps, workers, device):
                self._max_steps = max_steps
                self._first_reports, self._next_draw = [], 0.0
                verb = f"Resuming at step {step} of" if step else "Training to step"
                self._line(f"{verb} {max_steps} on {counted(workers, 'worker')} ({device}).")
            case Stepped(step, loss, timing, tokens):
                self._progress(step, loss, timing, tokens)
            case Validated(step, metrics):
                names = [name for name in metrics if _SHOWN_METRICS.fullmatch(name)]
                names.sort(key=lambda name: "loss" not in name)  # losses first
                shown = (f"{name} {metrics[name]:.5g}" for name in names)
                self._line("  ".join([f"step {step}", *shown]))
            case Info(text):
                self._line(text)
            case Warned(text):
                self._clear_bar()
                print(f"Warning: {text}", file=sys.stderr, flush=True)

    def close(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._clear_bar()

    def _line(self, text: str) -> None:
        self._clear_bar()
        print(text, flush=True)

    def _clear_bar(self) -> None:
        if self._bar_is_drawn:
            self._console.control(_CLEAR_LINE)
            self._bar_is_drawn = False

    def _progress(
        self, step: int, loss: float, timing: Timing | None, tokens: float | None
    ) -> None:
        now = time.monotonic()
        self._next_draw = now + (_BAR_SECONDS if self._has_bar else _LINE_SECONDS)
        first_step, first_time = self._first_reports[-1]
        position, status = f"step {step}/{self._max_steps}", f"loss {loss:.4g}"
        if step > first_step:
            rate = (step - first_step) / (now - first_time)
            left = timedelta(seconds=round((self._max_steps - step) / rate))
            status += f"  {rate:.3g} steps/s  {left} left"
        if tokens is not None:
            status += f"  {tokens:,.0f} tokens"
        if timing and timing.examples:
            status += f"  {timing.speed_in_words}  {timing.shares_in_words}"
            status += f"  {timing.memory_in_words}"
        if not self._has_bar:
            self._line(f"{position}  {status}")
            return
        row = Table.grid(padding=(0, 2))
        room = self._console.width - len(position) - 6
        bar = ProgressBar(self._max_steps, step, width=min(max(room - len(status), 10), 40))
        while len(status) > room - (bar.width or 0) and "  " in status:
            status = re.sub(r"(, |  )(?!.*(, |  )).*", "", status)  # drop the last figure
        row.add_row(Text(position), bar, Text(status, no_wrap=True, overflow="crop"))
        (line, *_) = self._console.render_lines(row, pad=False)
        self._console.control(_CLEAR_LINE)
        self._console.print(Segments(line), end="")
        self._bar_is_drawn = True
