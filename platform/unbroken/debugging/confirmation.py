"""Holding replayed steps against the run's log."""

import copy
import math
from array import array
from collections import deque

import numpy as np

from unbroken.debugging.logs import Line, LogLines
from unbroken.training.progress import Progress, StepResult, Window

_MEANS = {"train": "train_loss_finite", "validation": "train_loss", "epoch": "train_loss"}
_LOOK_AHEAD = 100  # steps beyond the one asked for that are always worth a confirmation


class Confirmation:
    """The log holds means over windows of steps, and a row for each skipped step."""

    def __init__(self, log: LogLines, progress: Progress, step: int) -> None:
        """For a replay from `progress` to `step`."""
        self.rows = 0
        self.confirmed_until: int | None = None
        self.mismatch: str | None = None
        self.diverged_at: int | None = None
        self.last_step = step  # or later, where a row that covers `step` is near
        self.logged_until = self._step = progress.step
        self._finite_losses = array("d")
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
        if math.isfinite(result.values["loss"]):
            self._finite_losses.append(result.values["loss"])
        for window in self._since_row.values():
            window.add(result)
        lines = []
        while self._lines and self._lines[0].step <= self._step:
            lines.append(self._lines.popleft())
        if result.skipped != any(line.event == "skip" for line in lines):
            here, there = ("not ", "") if result.skipped else ("", "not ")
            self.mismatch = f"step {self._step} is {here}finite here, and was {there}in the run"
        for line in lines:
            self.mismatch = self.mismatch or self._compare(line, result.values["loss"])

    def _compare(self, line: Line, loss: float) -> str | None:
        row = line.row()
        if line.event == "skip" and "loss" in row:
            what, logged, here = "loss of", row["loss"], loss
            is_met = logged == (loss if math.isfinite(loss) else None)
        elif line.event in _MEANS:
            window, self._since_row[line.event] = self._since_row[line.event], Window()
            if (logged := row.get(_MEANS[line.event])) is None:
                return None
            what, here = "mean loss up to", window.summary()["train_loss_finite"]
            is_met = here == logged or self._is_mean_of_another_window(logged, line.event)
        else:
            return None
        if not is_met:
            return f"the {what} step {line.step} is {here} here, and was {logged} in the run"
        self.rows, self.confirmed_until = self.rows + 1, line.step
        return None

    def _is_mean_of_another_window(self, mean: float, event: str) -> bool:
        """One need not begin at the last row: a resume may have changed the cadence.

        Only the right steps with the right losses meet every bit of the mean.
        """
        finite, earlier = np.array(self._finite_losses), self._inherited[event]
        for count in range(1, len(finite) + 1):
            if np.cumsum(finite[-count:])[-1] / count == mean:  # `sum` would add in another order
                return True
        total = np.cumsum(np.append(earlier.finite_loss_sum, finite))[-1]
        return total / max(earlier.finite_losses + len(finite), 1) == mean
