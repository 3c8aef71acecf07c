"""Holding replayed steps against the run's log."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from unbroken.debugging.logs import Line, LogLines
from unbroken.rundir.rows import Row, finite_or_none
from unbroken.training.progress import Progress, StepResult, Window

_MEANS = {"train": "train_loss_finite", "validation": "train_loss", "epoch": "train_loss"}
_LOOK_AHEAD = 100  # steps beyond the one asked for that are always worth a confirmation


class Confirmation:
    """The log holds means and the largest gradient norm of windows of steps, and each skip."""

    def __init__(self, log: LogLines, progress: Progress, step: int) -> None:
        """For a replay from `progress` to `step`."""
        self.rows = 0
        self.confirmed_until: int | None = None
        self.mismatch: str | None = None
        self.diverged_at: int | None = None
        self.last_step = step  # or later, where a row that covers `step` is near
        self.logged_until = self._step = progress.step
        self._results: list[StepResult] = []
        windows = (progress.since_log, progress.since_validation, progress.this_epoch)
        self._inherited = copy.deepcopy(dict(zip(_MEANS, windows, strict=True)))
        self._since_row = copy.deepcopy(self._inherited)
        self._lines: deque[Line] = deque()

        furthest = step + max(step - progress.step, _LOOK_AHEAD)
        for line in log.after(progress.step - 1):
            self.logged_until = line.step
            if line.step > furthest:
                break
            if line.step > progress.step:
                self._lines.append(line)
            elif line.event in _MEANS:
                self._since_row[line.event] = Window()
            if line.event == "diverged":
                self.diverged_at = line.step
            has_loss = line.event in _MEANS or (line.event, line.step) == ("skip", step)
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
            here, there = ("not ", "") if result.skipped else ("", "not ")
            self.mismatch = f"step {self._step} is {here}finite here, and was {there}in the run"
        for line in lines:
            self.mismatch = self.mismatch or self._compare(line, result)

    def _compare(self, line: Line, result: StepResult) -> str | None:
        row = line.row()
        if line.event == "skip" and "loss" in row:
            found = _mismatch(row, {"loss": result.values["loss"], "grad_norm": result.grad_norm})
        elif line.event in _MEANS:
            window, self._since_row[line.event] = self._since_row[line.event], Window()
            if (mean := row.get(_MEANS[line.event])) is None:
                return None
            found = _mismatch(row, window.summary(), "up to")
            if found and any(
                not _mismatch(row, other.summary()) for other in self._windows(mean, line.event)
            ):
                found = None
        else:
            return None
        if not (found := found or _mismatch(row, {"lr": result.lr})):
            self.rows, self.confirmed_until = self.rows + 1, line.step
        return found

    def _windows(self, mean: float, event: str) -> Iterator[Window]:
        """Others that a row may cover, as a resume may have changed the cadence.

        Only the right steps with the right losses meet every bit of the mean.
        """
        losses = np.array([result.values["loss"] for result in self._results])
        for start in reversed(range(len(losses))):
            finite = losses[start:][np.isfinite(losses[start:])]
            # `sum` would add in another order.
            if len(finite) and np.cumsum(finite)[-1] / len(finite) == mean:
                yield _extended(Window(), self._results[start:])
        yield _extended(copy.deepcopy(self._inherited[event]), self._results)


def _extended(window: Window, results: Iterable[StepResult]) -> Window:
    for result in results:
        window.add(result)
    return window


def _mismatch(row: Row, values: Mapping[str, float], reach: str = "of") -> str | None:
    """The first of `values` that the row has otherwise. A loss says most, so those go first."""
    for key, here in sorted(finite_or_none(values).items(), key=lambda item: "loss" not in item[0]):
        is_evaluations = row["event"] != "train" and key.startswith("train_eval_")
        if key in row and not is_evaluations and row[key] != here:
            new, old = ("not finite" if value is None else value for value in (here, row[key]))
            return f"{key} {reach} step {row['step']} is {new} here, and was {old} in the run"
    return None
