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
        self.last_step = step  # or later, where a row that covers `step` is near
        self.is_logged = False  # whether the log reaches `step`
        self._step = progress.step
        self._finite_losses = array("d")
        self._opened = {
            "train": copy.copy(progress.since_log),
            "validation": copy.copy(progress.since_validation),
            "epoch": copy.copy(progress.this_epoch),
        }
        self._lines: deque[Line] = deque()
        furthest = step + max(step - progress.step, _LOOK_AHEAD)
        for line in log.after(progress.step):
            self.is_logged = line.step >= step
            if line.step > furthest:
                break
            self._lines.append(line)
            covers = line.event in _MEANS or (line.event, line.step) == ("skip", step)
            if covers and self.is_logged:
                self.last_step = furthest = line.step

    def add(self, result: StepResult) -> None:
        if math.isfinite(loss := result.values["loss"]):
            self._finite_losses.append(loss)
        self._step += 1
        step, lines = self._step, []
        log_goes_on = bool(self._lines)
        while self._lines and self._lines[0].step <= step:
            lines.append(self._lines.popleft())
        if self.mismatch or not log_goes_on:
            return
        if result.skipped != any(line.event == "skip" for line in lines):
            here, there = ("not ", "") if result.skipped else ("", "not ")
            self.mismatch = f"step {step} is {here}finite here, and was {there}finite in the run"
            return
        for line in lines:
            row = line.row()
            if line.event == "skip" and "loss" in row:
                met = row["loss"] == (loss if math.isfinite(loss) else None)
                found = f"the loss of step {step} is {loss} here, and was {row['loss']} in the run"
            elif (mean := row.get(_MEANS.get(line.event, ""))) is not None:
                met = self._is_mean_of_a_window(mean, self._opened[line.event])
                found = f"the mean loss logged at step {step}, {mean}, is not met"
            else:
                continue
            if not met:
                self.mismatch = found
                return
            self.rows += 1
            self.confirmed_until = step

    def _is_mean_of_a_window(self, mean: float, opened: Window) -> bool:
        """Of any that ends here: a row does not say where its window began, and a resume may have
        changed the cadence. Only the right one meets all 53 bits.
        """
        finite = np.frombuffer(self._finite_losses)
        for count in range(1, len(finite) + 1):
            if np.cumsum(finite[-count:])[-1] / count == mean:  # `sum` would add in another order
                return True
        count = opened.finite_losses + len(finite)
        return (
            count > 0 and np.cumsum(np.append(opened.finite_loss_sum, finite))[-1] / count == mean
        )
