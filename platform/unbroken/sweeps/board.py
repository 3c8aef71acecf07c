"""What the person at the terminal sees of a sweep: a live table, or plain lines in a pipe."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterable
from typing import Any

from rich.live import Live

from unbroken.events import Event, Said, Started, Stepped, Validated, Warned
from unbroken.launching.on_ray.relay import Message
from unbroken.rundir.rows import finite_or_none
from unbroken.sweeps.design import Design
from unbroken.sweeps.ledger import Ledger, Trial
from unbroken.sweeps.scoring import best_score
from unbroken.sweeps.tables import table
from unbroken.sweeps.values import show

_TABLE_SECONDS = 0.5
_LINE_SECONDS = 30.0


class Board:
    def __init__(self, design: Design) -> None:
        self._design = design
        self._weights = list(design.variants())
        self._ledger: Ledger | None = None
        self._active: dict[int, dict[str, Any]] = {}  # the step, total and score of running trials
        self._lock = threading.RLock()
        self._live = Live(auto_refresh=False, transient=True) if sys.stdout.isatty() else None
        self._next_draw = time.monotonic() + (0 if self._live else _LINE_SECONDS)

    def __call__(self, event: Event) -> None:
        with self._lock, contextlib.suppress(OSError):
            if isinstance(event, Warned):
                print(f"Warning: {event.text}", file=sys.stderr, flush=True)
            elif isinstance(event, Said):
                print(event.text, flush=True)

    def follow(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def close(self) -> None:
        if self._live:
            with self._lock, contextlib.suppress(OSError):
                self._live.stop()

    def trial_ended(self, trial: Trial) -> None:
        swept = "".join(f", {key}={show(value)}" for key, value in trial.values.items())
        score = best_score(trial.metrics, self._weights, self._design.space)
        result = trial.error if score is None else f"{self._design.space.metric} {show(score)}"
        at = f" at step {trial.step}" if trial.status != "failed" else ""
        line = f"Trial {trial.number}{swept}, {trial.status}{at}: {result}"
        with self._lock:
            self._active.pop(trial.number, None)
            if trial.status == "failed":
                self(Warned(line))
            elif not self._live:
                self(Said(line))

    def update(self, messages: Iterable[tuple[int, Message]]) -> None:
        with self._lock, contextlib.suppress(OSError):
            for number, message in messages:
                self._note(number, message)
            if time.monotonic() >= self._next_draw:
                self._next_draw = time.monotonic() + (
                    _TABLE_SECONDS if self._live else _LINE_SECONDS
                )
                self._draw()

    def _note(self, number: int, message: Message) -> None:
        assert self._ledger
        match message:
            case Said(text) | Warned(text):
                self(type(message)(f"Trial {number}: {text}"))
            case _ if self._ledger[number].status != "unfinished":
                pass  # news that came after the trial's end
            case Started(step, max_steps):
                self._active[number] = self._active.get(number, {}) | {
                    "step": step,
                    "of": max_steps,
                }
            case Stepped(step) if number in self._active:
                self._active[number]["step"] = step
            case Validated(_, metrics) if number in self._active:
                score = best_score(finite_or_none(metrics), self._weights, self._design.space)
                self._active[number]["score"] = score

    def _draw(self) -> None:
        assert self._ledger
        places = {n: f"{active['step']}/{active['of']}" for n, active in self._active.items()}
        if not self._live:
            if places:
                print(
                    "Running:",
                    ", ".join(f"trial {n} at {p}" for n, p in places.items()),
                    flush=True,
                )
            return
        trials = self._ledger.trials()
        room = max(self._live.console.height - 4, 3)
        shown = sorted(sorted(trials, key=lambda n: (n not in places, -n))[:room])
        columns = ["trial", *(axis.key for axis in self._design.axes), "status", "step"]
        rows = [self._row(trials[number], places.get(number)) for number in shown]
        self._live.start()
        self._live.update(table([*columns, self._design.space.metric], rows), refresh=True)

    def _row(self, trial: Trial, place: str | None) -> list[str]:
        score = best_score(trial.metrics, self._weights, self._design.space)
        score = self._active.get(trial.number, {}).get("score", score)
        status = "running" if place else trial.status.replace("unfinished", "waiting")
        values = (show(trial.values[axis.key]) for axis in self._design.axes)
        return [
            str(trial.number),
            *values,
            status,
            place or str(trial.step),
            "" if score is None else show(score),
        ]
