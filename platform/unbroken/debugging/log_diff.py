"""Where the logs and previews of two runs first differ, among what can be compared.

Training losses are logged as means since the last row of their kind. So two rows of one step are
comparable only if their windows began at one step too.
"""

import heapq
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from unbroken.debugging.logs import Line, LogLines
from unbroken.rundir.attempts import changed_on_resume
from unbroken.rundir.directory import LOG
from unbroken.storage.folder import Folder
from unbroken.wording import listed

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
    unread: list[str] = field(default_factory=list)  # what is damaged or gone


class _Entry(NamedTuple):
    step: int
    side: int
    line: Line
    since: int  # the step of the last such row


class RunLog:
    def __init__(
        self,
        folder: Folder,
        complete_until: int = -1,
        inherited_until: int = -1,
        settings: Mapping[str, Any] = {},
    ) -> None:
        """It must have every row after `inherited_until`, up to `complete_until`."""
        self.folder = folder
        self.covered = range(inherited_until + 1, complete_until + 1)
        self.changes = changed_on_resume(folder)
        self.changed_keys = set[str]().union(*self.changes.values())
        self._steady = {k: v for k, v in settings.items() if k not in self.changed_keys}
        self._lines = LogLines(folder)

    def entries(self, side: int) -> Iterator[_Entry]:
        last: dict[str, int] = {}
        for line in self._lines.after(-1):
            yield _Entry(line.step, side, line, last.get(line.event, 0))
            last[line.event] = line.step

    def faults(self, until: int | None) -> tuple[list[str], set[Line | None]]:
        """What is damaged or lacking, in words, and the damaged lines."""
        damaged, lacking = {}, self._due_steps(until)
        for number, line in self._lines.numbered():
            if line and until is not None and line.step > until:
                break
            if line:
                lacking.discard(line.step)
            if not (line and line.row()):
                damaged[number] = line
        path, faults = self.folder.show(LOG), []
        if damaged:
            faults.append(f"{path} is damaged in line{'s' * (len(damaged) > 1)} {listed(damaged)}")
        if lacking:
            steps = f"step{'s' * (len(lacking) > 1)} {listed(sorted(lacking))}"
            is_gone = LOG not in self.folder.list()
            faults.append(f"{path} is missing" if is_gone else f"{path} lacks {steps}")
        return faults, set(damaged.values())

    def _due_steps(self, until: int | None) -> set[int]:
        """Those that must have a row, by the settings that no resume has changed."""
        end = self.covered.stop if until is None else min(self.covered.stop, until + 1)
        periods = map(self._steady.get, ("log_every_updates", "val_every_updates", "max_steps"))
        due = (step for period in periods if period for step in range(period, end, period))
        return {step for step in due if step in self.covered}


def compare_logs(
    a: RunLog,
    b: RunLog,
    until: int | None = None,
    evaluations: bool = True,
    same_cadence: bool = False,
) -> LogComparison:
    """The rows that both have. Both must have the same skips, or with `same_cadence` all rows.

    Without `evaluations`, only what training itself logged.
    """
    (faults_a, damaged_a), (faults_b, damaged_b) = a.faults(until), b.faults(until)
    result = LogComparison(unread=faults_a + faults_b)
    resumes = {*a.changes, *b.changes}
    for step, event, in_a, in_b in _pairs(a, b):
        if until is not None and step > until:
            break
        found = None
        if not (in_a and in_b):
            if (same_cadence or event == "skip") and step in (b if in_a else a).covered:
                found = f"only {'A' if in_a else 'B'} has a {event} row"
        elif in_a.line in damaged_a or in_b.line in damaged_b:
            continue
        elif event == "preview":
            if path := evaluations and in_a.line.row().get("path"):
                found = _compare_previews(a.folder, b.folder, path, step, result)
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


def _compare_previews(
    a: Folder, b: Folder, path: str, step: int, result: LogComparison
) -> str | None:
    pictures = [(folder, folder.read_if_present(path)) for folder in (a, b)]
    if gone := [folder for folder, picture in pictures if picture is None]:
        result.unread += [f"{folder.show(path)} is missing" for folder in gone]
        return None
    result.previews, result.last_step = result.previews + 1, step
    return None if pictures[0][1] == pictures[1][1] else f"{path} is another picture"


def _pairs(a: RunLog, b: RunLog) -> Iterator[tuple[int, str, _Entry | None, _Entry | None]]:
    by_step = attrgetter("step")
    merged = heapq.merge(a.entries(0), b.entries(1), key=by_step)
    for step, group in itertools.groupby(merged, by_step):
        found = {(entry.line.event, entry.side): entry for entry in group}
        for event in _EVENTS:
            in_a, in_b = found.get((event, 0)), found.get((event, 1))
            if in_a or in_b:
                yield step, event, in_a, in_b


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
