"""Finding the first difference between the logs and previews of two runs.

Training losses are logged as means over the window since the last row of the same kind. So two
rows of the same step are comparable only if their windows also began at the same step.
"""

import heapq
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from unbroken.run.log_format import Row
from unbroken.run.log_reader import LogLine
from unbroken.run.log_survey import LogSurvey, expected_rows, survey_log
from unbroken.run.run import RunReader
from unbroken.storage.folder import Folder

_EVENTS = ("skip", "train", "validation", "epoch", "preview")  # in the order of a step's rows
_ELAPSED = b', "elapsed_s": '  # a row's last key, and the only one that depends on the time


class LogDifference(NamedTuple):
    step: int
    text: str


@dataclass
class LogComparison:
    rows: int = 0  # how many were compared
    previews: int = 0
    last_step: int = 0  # of those rows and previews
    first: LogDifference | None = None
    unreadable: list[str] = field(default_factory=list)  # what is damaged or missing


class _SideRow(NamedTuple):
    step: int
    side: int  # 0 for A, 1 for B
    line: LogLine
    since: int  # the step of the previous row of the same kind


class RunLog:
    """A run's log, which must have every row after `inherited_until`, up to `complete_until`."""

    def __init__(
        self,
        run: RunReader,
        complete_until: int = -1,
        inherited_until: int = -1,
        settings: Mapping[str, Any] = {},
    ) -> None:
        self.folder = run.folder
        self.covered = range(inherited_until + 1, complete_until + 1)
        changing = [attempt for attempt in run.attempts() if attempt.changes]
        self.changed_at = {attempt.from_step or 0 for attempt in changing}
        self.changed_keys = {key for attempt in changing for key in attempt.changed_keys}
        self._run, self._settings = run, settings
        self._lines = run.read_log()

    def entries(self, side: int) -> Iterator[_SideRow]:
        last: dict[str, int] = {}
        for line in self._lines.after(-1):
            yield _SideRow(line.step, side, line, last.get(line.event, 0))
            last[line.event] = line.step

    def survey(self, until: int | None) -> LogSurvey:
        """What is damaged or missing, up to the step `until`."""
        last = self.covered.stop - 1 if until is None else min(self.covered.stop - 1, until)
        return survey_log(self._lines, expected_rows(self._run, self._settings, last), until)


def compare_logs(
    a: RunLog,
    b: RunLog,
    until: int | None = None,
    evaluations: bool = True,
    same_cadence: bool = False,
) -> LogComparison:
    """Compare the rows that both logs have. Without `evaluations`, only their training values.

    A skip row that only one log has is a difference. With `same_cadence`, so is any other row.
    """
    result = LogComparison()
    for log in (a, b):
        result.unreadable += log.survey(until).problems(log.folder)
    may_be_damaged = bool(result.unreadable)
    resumes = a.changed_at | b.changed_at
    for step, event, in_a, in_b in _pairs(a, b):
        if until is not None and step > until:
            break
        found = None
        if not (in_a and in_b):
            if (same_cadence or event == "skip") and step in (b if in_a else a).covered:
                found = f"only {'A' if in_a else 'B'} has a {event} row"
        elif may_be_damaged and not (in_a.line.row() and in_b.line.row()):
            continue
        elif event == "preview":
            if evaluations and "path" in (row := in_a.line.row()):
                found = _compare_previews(a.folder, b.folder, row, in_b.line.row(), result)
        else:
            # A resume that changes how often it logs can start a window without writing a row.
            alike = in_a.since == in_b.since and not any(in_a.since <= at < step for at in resumes)
            found = _difference(in_a.line, in_b.line, alike or event == "epoch", evaluations)
            if alike or event != "train":
                result.rows += 1
                result.last_step = step
        if found:
            result.first = LogDifference(step, found)
            break
    return result


def _compare_previews(
    a: Folder, b: Folder, row: Row, row_b: Row, result: LogComparison
) -> str | None:
    if row != row_b:
        return "the previews differ in their kind, their captions or their number"
    found = None
    for path in (row["path"], *row.get("other_paths", ())):
        files = [(folder, folder.read_if_present(path)) for folder in (a, b)]
        if gone := [folder for folder, data in files if data is None]:
            result.unreadable += [f"{folder.show(path)} is missing" for folder in gone]
            return None
        if files[0][1] != files[1][1]:
            found = f"{path} is a different {'picture' if path.endswith('.png') else 'file'}"
            break
    result.previews += 1
    result.last_step = row["step"]
    return found


def _pairs(a: RunLog, b: RunLog) -> Iterator[tuple[int, str, _SideRow | None, _SideRow | None]]:
    by_step = attrgetter("step")
    merged = heapq.merge(a.entries(0), b.entries(1), key=by_step)
    for step, group in itertools.groupby(merged, by_step):
        found = {(entry.line.event, entry.side): entry for entry in group}
        for event in _EVENTS:
            in_a, in_b = found.get((event, 0)), found.get((event, 1))
            if in_a or in_b:
                yield step, event, in_a, in_b


def _difference(a: LogLine, b: LogLine, same_window: bool, evaluations: bool) -> str | None:
    if a.text.partition(_ELAPSED)[0] == b.text.partition(_ELAPSED)[0]:
        return None
    row_a, row_b = a.row(), b.row()
    # Try the losses first, since they tell the user more than the counters do.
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
