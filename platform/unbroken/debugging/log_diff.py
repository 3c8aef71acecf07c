"""Where the logs and previews of two runs first differ, among what can be compared.

Training losses are logged as means since the last row of their kind. So two rows of one step are
comparable only if their windows began at one step too.
"""

import contextlib
import heapq
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from unbroken.debugging.logs import Line, LogLines
from unbroken.rundir.directory import ATTEMPTS
from unbroken.storage.folder import Folder

_EVENTS = ("skip", "train", "validation", "epoch", "preview")
_NOT_PROMISED = b', "elapsed_s": '  # the last key of a row


class LogDifference(NamedTuple):
    step: int
    what: str
    values: tuple[Any, Any] | None = None  # a preview has none

    def __str__(self) -> str:
        if self.values is None:
            return self.what
        first, second = ("not finite" if value is None else value for value in self.values)
        return f"{self.what} is {first} against {second}"


@dataclass
class LogComparison:
    rows: int = 0  # that agree
    previews: int = 0
    first: LogDifference | None = None


def changed_on_resume(folder: Folder) -> dict[int, set[str]]:
    """The settings that resumes changed, by the step that they resumed at."""
    changed: dict[int, set[str]] = {}
    for name in folder.list(ATTEMPTS):
        with contextlib.suppress(FileNotFoundError, IsADirectoryError, ValueError, KeyError):
            attempt = json.loads(folder.read(f"{ATTEMPTS}/{name}"))
            for change in attempt["changes"]:
                changed.setdefault(attempt["from_step"], set()).add(change.partition(":")[0])
    return changed


def compare_logs(a: Folder, b: Folder, until: int, evaluations: bool = True) -> LogComparison:
    """Up to step `until`. Without `evaluations`, only what training itself logged."""
    result = LogComparison()
    resumes = {*changed_on_resume(a), *changed_on_resume(b)}
    for (line_a, start_a), (line_b, start_b) in _pairs(a, b, until):
        # A resume with another cadence can open a window where no row shows it.
        alike = start_a == start_b and not any(start_a <= step < line_a.step for step in resumes)
        if line_a.event == "preview":
            if evaluations and (path := line_a.row().get("path")):
                pictures = [folder.read_if_present(path) for folder in (a, b)]
                if None not in pictures:
                    result.previews += (same := pictures[0] == pictures[1])
                    result.first = None if same else LogDifference(line_a.step, path)
        elif line_a.text.partition(_NOT_PROMISED)[0] == line_b.text.partition(_NOT_PROMISED)[0]:
            result.rows += 1
        else:
            result.first = _difference(line_a, line_b, alike, evaluations)
            result.rows += not result.first and (alike or line_a.event != "train")
        if result.first:
            break
    return result


def _pairs(a: Folder, b: Folder, until: int) -> Iterator[tuple[tuple[Line, int], tuple[Line, int]]]:
    """The rows that both logs have, each with the step of the last such row in its own log."""
    waiting: dict[str, tuple[int, Line, int]] = {}
    for step, side, line, start in heapq.merge(_windows(a, 0), _windows(b, 1), key=lambda x: x[0]):
        if step > until:
            return
        if side == 0:
            waiting[line.event] = (step, line, start)
        elif (other := waiting.get(line.event)) and other[0] == step:
            yield other[1:], (line, start)


def _windows(folder: Folder, side: int) -> Iterator[tuple[int, int, Line, int]]:
    last = dict.fromkeys(_EVENTS, 0)
    for line in LogLines(folder).after(-1):
        if line.event in last:
            yield line.step, side, line, last[line.event]
            last[line.event] = line.step


def _difference(a: Line, b: Line, alike: bool, evaluations: bool) -> LogDifference | None:
    row_a, row_b = a.row(), b.row()
    # Losses first: they say more than the counters that come before them in a row.
    for key in sorted((key for key in row_a if key in row_b), key=lambda key: "loss" not in key):
        if (
            a.event != "train"
            and key.startswith(("val_", "train_eval_"))
            or (a.step == 0 and key == "train_loss")
        ):
            comparable = evaluations
        elif key.startswith("train_") or key in ("grad_norm_max", "skipped"):
            comparable = alike or a.event == "epoch"
        else:
            comparable = key != "elapsed_s"
        if comparable and repr(row_a[key]) != repr(row_b[key]):
            return LogDifference(a.step, key, (row_a[key], row_b[key]))
    return None
