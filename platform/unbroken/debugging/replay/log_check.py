"""Checking that replayed steps reproduce the values in the run's log."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from unbroken.checkpointing.metrics import finite_or_none
from unbroken.run.log_format import Row
from unbroken.run.log_reader import LogLine, LogReader
from unbroken.training.progress import Progress, StepResult, Window

# For each kind of row that covers a window of steps, the key of its mean loss.
_MEAN_KEYS = {"train": "train_loss_finite", "validation": "train_loss", "epoch": "train_loss"}
_LOOK_AHEAD = 100  # the replay may always go this many steps further, to reach a logged row


class LogCheck:
    """Compares each replayed step with the rows that the run logged for it.

    A row holds the mean losses and the largest gradient norm of a window of steps, or one skip.
    """

    def __init__(self, log: LogReader, progress: Progress, step: int) -> None:
        """Ready for a replay that starts at `progress` and shows `step`."""
        self.rows = 0  # how many have matched
        self.confirmed_until: int | None = None
        self.mismatch: str | None = None
        self.diverged_at: int | None = None
        self.last_step = step  # where to stop: later, if the row that covers `step` is near
        self.logged_until = self._step = progress.step
        self._results: list[StepResult] = []
        windows = (progress.since_log, progress.since_validation, progress.this_epoch)
        self._at_start = copy.deepcopy(dict(zip(_MEAN_KEYS, windows, strict=True)))
        self._since_row = copy.deepcopy(self._at_start)
        self._lines: deque[LogLine] = deque()

        furthest = step + max(step - progress.step, _LOOK_AHEAD)
        for line in log.after(progress.step - 1):
            self.logged_until = line.step
            if line.step > furthest:
                break
            if line.step > progress.step:
                self._lines.append(line)
            elif line.event in _MEAN_KEYS:
                self._since_row[line.event] = Window()
            if line.event == "diverged":
                self.diverged_at = line.step
            has_loss = line.event in _MEAN_KEYS or (line.event, line.step) == ("skip", step)
            if has_loss and line.step >= step:
                self.last_step = furthest = line.step

    def add(self, result: StepResult) -> None:
        self._step += 1
        if self.mismatch or self._step > self.logged_until:
            return
        self._results.append(result)
        for window in self._since_row.values():
            window.add(result)
        lines = []
        while self._lines and self._lines[0].step <= self._step:
            lines.append(self._lines.popleft())
        if result.skipped != any(line.event == "skip" for line in lines):
            new, old = ("skipped", "not skipped") if result.skipped else ("not skipped", "skipped")
            self.mismatch = f"step {self._step} is {new} here, and was {old} in the run"
        for line in lines:
            self.mismatch = self.mismatch or self._compare(line, result)

    def _compare(self, line: LogLine, result: StepResult) -> str | None:
        row = line.row()
        if line.event == "skip" and "loss" in row:
            found = _mismatch(row, {"loss": result.loss, "grad_norm": result.grad_norm})
        elif line.event in _MEAN_KEYS:
            window, self._since_row[line.event] = self._since_row[line.event], Window()
            if (mean := row.get(_MEAN_KEYS[line.event])) is None:
                return None
            found = _mismatch(row, window.summary(), "up to")
            others = self._other_windows(mean, line.event)
            if found and any(not _mismatch(row, other.summary()) for other in others):
                found = None
        else:
            return None
        if not (found := found or _mismatch(row, {"lr": result.lr})):
            self.rows += 1
            self.confirmed_until = line.step
        return found

    def _other_windows(self, mean: float, event: str) -> Iterator[Window]:
        """Other windows that a row may cover, since a resume may have changed how often it logs.

        A wrong window will not match every bit of the logged `mean` by chance.
        """
        losses = np.array([result.loss for result in self._results])
        for start in reversed(range(len(losses))):
            finite = losses[start:][np.isfinite(losses[start:])]
            # cumsum adds from left to right, as Window does. `sum` would round differently.
            if len(finite) and np.cumsum(finite)[-1] / len(finite) == mean:
                yield _extended(Window(), self._results[start:])
        yield _extended(copy.deepcopy(self._at_start[event]), self._results)


def _extended(window: Window, results: Iterable[StepResult]) -> Window:
    for result in results:
        window.add(result)
    return window


def _mismatch(row: Row, values: Mapping[str, float], preposition: str = "of") -> str | None:
    """Describe the first of `values` that differs from the row, trying the losses first."""
    for key, here in sorted(finite_or_none(values).items(), key=lambda item: "loss" not in item[0]):
        is_evaluation = row["event"] != "train" and key.startswith("train_eval_")
        if key in row and not is_evaluation and row[key] != here:
            new, old = ("not finite" if value is None else value for value in (here, row[key]))
            return f"{key} {preposition} step {row['step']} is {new} here, and was {old} in the run"
    return None
