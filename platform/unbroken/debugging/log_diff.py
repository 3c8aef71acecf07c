"""Where the logs and previews of two runs first differ, among what can be compared.

Training losses are logged as means since the last row of their kind. So two rows of one step are
comparable only if their windows began at one step too.
"""

import contextlib
import heapq
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from unbroken.debugging.logs import Line, LogLines
from unbroken.rundir.directory import ATTEMPTS
from unbroken.storage.folder import Folder

_EVENTS = ("skip", "train", "validation", "epoch", "preview")  # in the order of a step's rows
_CLOCK = b', "elapsed_s": '  # the last key of a row


class LogDifference(NamedTuple):
    step: int
    text: str

    def __str__(self) -> str:
        return self.text


@dataclass
class LogComparison:
    rows: int = 0  # that agree
    previews: int = 0
    last_step: int = 0  # of those
    first: LogDifference | None = None


class _Entry(NamedTuple):
    step: int
    side: int
    line: Line
    since: int  # the step of the last such row


def changed_on_resume(folder: Folder) -> dict[int, set[str]]:
    """The settings that resumes changed, by the step that they resumed at."""
    changed: dict[int, set[str]] = {}
    for name in folder.list(ATTEMPTS):
        with contextlib.suppress(FileNotFoundError, IsADirectoryError, ValueError, KeyError):
            attempt = json.loads(folder.read(f"{ATTEMPTS}/{name}"))
            for change in attempt["changes"]:
                changed.setdefault(attempt["from_step"], set()).add(change.partition(":")[0])
    return changed


def compare_logs(
    a: Folder,
    b: Folder,
    until: int | None = None,
    evaluations: bool = True,
    complete_until: int = -1,
) -> LogComparison:
    """The rows that both have. Up to step `complete_until`, both must have the same ones.

    Without `evaluations`, only what training itself logged.
    """
    result = LogComparison()
    resumes = {*changed_on_resume(a), *changed_on_resume(b)}
    for step, event, in_a, in_b in _pairs(a, b):
        if until is not None and step > until:
            break
        found = None
        if not (in_a and in_b):
            if step <= complete_until:
                found = f"only {'A' if in_a else 'B'} has a {event} row"
        elif event == "preview":
            path = evaluations and in_a.line.row().get("path")
            if path and (ours := a.read_if_present(path)) and (theirs := b.read_if_present(path)):
                found = None if ours == theirs else f"{path} is another picture"
                result.previews, result.last_step = result.previews + 1, step
        else:
            # A resume with another cadence can open a window where no row shows it.
            alike = in_a.since == in_b.since and not any(in_a.since <= at < step for at in resumes)
            found = _difference(in_a.line, in_b.line, alike or event == "epoch", evaluations)
            if alike or event != "train":
                result.rows, result.last_step = result.rows + 1, step
        if found:
            result.first = LogDifference(step, found)
            break
    return result


def _pairs(a: Folder, b: Folder) -> Iterator[tuple[int, str, _Entry | None, _Entry | None]]:
    """From where both logs have begun, which is later for a run that began with another's state."""
    by_step, begun = attrgetter("step"), set[int]()
    merged = heapq.merge(_entries(a, 0), _entries(b, 1), key=by_step)
    for step, group in itertools.groupby(merged, by_step):
        found = {(entry.line.event, entry.side): entry for entry in group}
        if len(begun) < 2:
            begun.update(side for _, side in found)
        for event in _EVENTS:
            in_a, in_b = found.get((event, 0)), found.get((event, 1))
            if (in_a or in_b) and len(begun) == 2:
                yield step, event, in_a, in_b


def _entries(folder: Folder, side: int) -> Iterator[_Entry]:
    last: dict[str, int] = {}
    for line in LogLines(folder).after(-1):
        yield _Entry(line.step, side, line, last.get(line.event, 0))
        last[line.event] = line.step


def _difference(a: Line, b: Line, same_window: bool, evaluations: bool) -> str | None:
    if a.text.partition(_CLOCK)[0] == b.text.partition(_CLOCK)[0]:
        return None
    row_a, row_b = a.row(), b.row()
    # Losses first: they say more than the counters that come before them in a row.
    for key in sorted((key for key in row_a if key in row_b), key=lambda key: "loss" not in key):
        if key.startswith(("val_", "train_eval_")) or (a.step, key) == (0, "train_loss"):
            comparable = evaluations
        elif key.startswith("train_") or key in ("grad_norm_max", "skipped"):
            comparable = same_window
        else:
            comparable = key != "elapsed_s"
        first, second = ("not finite" if r[key] is None else repr(r[key]) for r in (row_a, row_b))
        if comparable and first != second:
            return f"{key} is {first} against {second}"
    return None
