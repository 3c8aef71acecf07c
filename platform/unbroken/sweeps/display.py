"""A sweep's progress: a live table on a terminal, or plain lines in a pipe."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterable
from typing import Any

from rich.live import Live

from unbroken.checkpointing.metrics import finite_or_none
from unbroken.launch.on_ray.relay import Message
from unbroken.monitoring.events import Event, Info, Started, Stepped, Validated, Warned
from unbroken.sweeps.formatting import make_table, show_rounded
from unbroken.sweeps.plan import SweepPlan
from unbroken.sweeps.ranking import latest_values
from unbroken.sweeps.records import Trial, TrialStore
from unbroken.sweeps.variants import Values, metrics_of

_TABLE_SECONDS = 0.5
_LINE_SECONDS = 30.0


class SweepDisplay:
    def __init__(self, plan: SweepPlan) -> None:
        self._plan = plan
        self.store: TrialStore | None = None  # set once the sweep has opened its folder
        self._active: dict[int, dict[str, Any]] = {}  # the step, total and score of running trials
        self._lock = threading.RLock()
        self._live = Live(auto_refresh=False, transient=True) if sys.stdout.isatty() else None
        self._next_draw = time.monotonic() + (0 if self._live else _LINE_SECONDS)

    def __call__(self, event: Event) -> None:
        with self._lock, contextlib.suppress(OSError):
            if isinstance(event, Warned):
                print(f"Warning: {event.text}", file=sys.stderr, flush=True)
            elif isinstance(event, Info):
                print(event.text, flush=True)

    def close(self) -> None:
        if self._live:
            with self._lock, contextlib.suppress(OSError):
                self._live.stop()

    def trial_ended(self, trial: Trial) -> None:
        swept = "".join(
            f", {key}={show_rounded(value)}" for key, value in self._values(trial).items()
        )
        metric, score = self._plan.space.metric, self._plan.score(trial)
        result = trial.error if score is None or trial.error else f"{metric} {show_rounded(score)}"
        at = f" at step {trial.step}" if trial.status != "failed" else ""
        line = f"Trial {trial.number}{swept}, {trial.status}{at}: {result}"
        with self._lock:
            self._active.pop(trial.number, None)
            if trial.status == "failed" or trial.lacks(self._plan.variants):
                self(Warned(line))
            elif not self._live:
                self(Info(line))

    def update(self, messages: Iterable[tuple[int, Message]]) -> None:
        with self._lock, contextlib.suppress(OSError):
            for number, message in messages:
                self._on_message(number, message)
            if time.monotonic() >= self._next_draw:
                interval = _TABLE_SECONDS if self._live else _LINE_SECONDS
                self._next_draw = time.monotonic() + interval
                self._draw()

    def _on_message(self, number: int, message: Message) -> None:
        assert self.store
        match message:
            case Info(text) | Warned(text):
                self(type(message)(f"Trial {number}: {text}"))
            case _ if self.store[number].status != "unfinished":
                pass  # the message arrived after the trial had ended
            case Started(step, max_steps):
                self._active.setdefault(number, {}).update(step=step, total=max_steps)
            case Stepped(step) if number in self._active:
                self._active[number]["step"] = step
            case Validated(_, metrics) if number in self._active:
                row, variants = finite_or_none(metrics), self._plan.rung_variants
                rows = (metrics_of(row, variant.weights) for variant in variants)
                self._active[number]["score"] = self._plan.best_of(rows)

    def _draw(self) -> None:
        assert self.store
        progress = {
            n: f"{active['step']}/{active['total']}"
            for n, active in self._active.items()
            if not self.store[n].waits_at
        }
        if not self._live:
            if running := [f"trial {n} at {steps}" for n, steps in progress.items()]:
                print("Running:", ", ".join(running), flush=True)
            return
        trials = self.store.trials()
        room = max(self._live.console.height - 4, 3)
        shown = sorted(sorted(trials, key=lambda n: (n not in progress, -n))[:room])
        columns = ["trial", *(axis.key for axis in self._plan.axes), "status", "step"]
        rows = [self._row(trials[number], progress.get(number)) for number in shown]
        self._live.start()
        self._live.update(make_table([*columns, self._plan.space.metric], rows), refresh=True)

    def _values(self, trial: Trial) -> Values:
        return latest_values(trial.values) if self._plan.space.search == "pbt" else trial.values

    def _row(self, trial: Trial, progress: str | None) -> list[str]:
        score = self._active.get(trial.number, {}).get("score", self._plan.score(trial))
        status = "running" if progress else trial.status.replace("unfinished", "waiting")
        values = (show_rounded(self._values(trial)[axis.key]) for axis in self._plan.axes)
        score_text = "" if score is None else show_rounded(score)
        return [str(trial.number), *values, status, progress or str(trial.step), score_text]
