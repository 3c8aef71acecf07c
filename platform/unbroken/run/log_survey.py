"""Finding what is damaged or missing in log.jsonl, in one pass and in little memory."""

import heapq
import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from unbroken.errors import InputError
from unbroken.run.attempts import attempt_numbers, read_attempts
from unbroken.run.layout import LOG
from unbroken.run.log_format import parse_row
from unbroken.run.log_reader import LogReader
from unbroken.run.run import RunReader
from unbroken.storage.folder import Folder
from unbroken.wording import listed

LOG_MEND = "Training is not affected. Only a copy of the file can bring those rows back."

_MAX_LISTED = 6
# A kill can leave the start of a row at the end of the log.
_ROW_START = b'{"event": "'
_TORN_ROW = re.compile(rb'\{"event": "(?:(?!\{"event")[ -~])*')


class ExpectedRows(NamedTuple):
    """The log must have a row of this event at each of these steps."""

    event: str
    steps: range


@dataclass
class Tally:
    """How many numbers there are, and the first few of them."""

    count: int = 0
    first: list[int] = field(default_factory=list)

    def add(self, number: int) -> None:
        self.count += 1
        if self.count <= _MAX_LISTED:
            self.first.append(number)

    def describe(self, noun: str) -> str:
        more = [f"{self.count - _MAX_LISTED:,} more"] if self.count > _MAX_LISTED else []
        return f"{noun}{'s' * (self.count > 1)} {listed([*self.first, *more], _MAX_LISTED + 1)}"


@dataclass
class LogSurvey:
    damaged: Tally = field(default_factory=Tally)  # lines
    missing: Tally = field(default_factory=Tally)  # steps
    end: int = 0  # the offset after the last row of the steps that were asked for
    damaged_before_end: Tally = field(default_factory=Tally)

    @property
    def has_damage_past_the_end(self) -> bool:
        return self.damaged.count > self.damaged_before_end.count

    def problems(self, folder: Folder, past_the_end: bool = True) -> list[str]:
        path, found = folder.show(LOG), []
        if (damaged := self.damaged if past_the_end else self.damaged_before_end).count:
            found.append(f"{path} is damaged in {damaged.describe('line')}")
        if self.missing.count:
            is_gone = not (folder.stamp(LOG) or folder.log(LOG).size())
            lack = "is missing" if is_gone else f"lacks {self.missing.describe('step')}"
            found.append(f"{path} {lack}")
        return found


def survey_log(
    log: LogReader, due: Iterable[ExpectedRows], until: int | None = None, reads_on: bool = False
) -> LogSurvey:
    """A line is damaged if it is no row, or if its step is lower than that of the row before.

    It stops at the first row after the step `until`, unless it `reads_on`.
    """
    found, checklist = LogSurvey(), [(*rows, bytearray(len(rows.steps))) for rows in due]
    number, offset, previous, damaged_before_end = 1, 0, 0, 0
    for line in log.lines():
        offset += len(line)
        row = parse_row(line)
        step = row.get("step", previous)
        for event, steps, is_there in checklist:
            if row.get("event") == event and step in steps:
                is_there[steps.index(step)] = True
        if row and step >= previous:
            if until is None or step <= until:
                found.end, damaged_before_end = offset, found.damaged.count
            elif not reads_on:
                break
        elif not (offset == log.size and _is_torn(line)) and number not in found.damaged.first:
            found.damaged.add(number)
        number, previous = number + line.endswith(b"\n"), step
    found.damaged_before_end = Tally(damaged_before_end, found.damaged.first[:damaged_before_end])
    absent = (_unticked(steps, is_there) for _, steps, is_there in checklist)
    for step, _ in itertools.groupby(heapq.merge(*absent)):
        found.missing.add(step)
    return found


def _is_torn(line: bytes) -> bool:
    return _ROW_START.startswith(line) or _TORN_ROW.fullmatch(line) is not None


def _unticked(steps: range, ticks: bytearray) -> Iterable[int]:
    return (step for step, tick in zip(steps, ticks, strict=True) if not tick)


def expected_rows(
    run: RunReader, settings: Mapping[str, Any], last_step: int, before_attempt: int | None = None
) -> list[ExpectedRows]:
    """The rows up to `last_step` that `settings` call for, since the last time that each changed.

    It errs towards too few, so that a sparse log is never taken for a short one.
    """
    numbers = range(1, before_attempt or max(attempt_numbers(run.folder), default=0) + 1)
    attempts = read_attempts(run.folder, numbers)
    saved = [m.details.settings for m in run.checkpoints.manifests().values() if m.details]
    # No rows are expected before a fork's start, or of an attempt whose record is lost.
    starts = [attempt.from_step for attempt in attempts] or [None]
    unknown = [_inherited_until(run), starts[0] or -1]
    for start, following in itertools.pairwise([*starts, last_step - 1]):
        if start is None and following is not None:
            unknown.append(following)

    def since(key: str, steps: range) -> range:
        changes = [attempt.from_step or 0 for attempt in attempts if key in attempt.changed_keys]
        if not changes and any(other.get(key) != settings[key] for other in saved):
            changes = [start or 0 for start in starts]  # it changed at one of these, unrecorded
        first = max(*unknown, *changes) + 1
        return steps[len(range(steps.start, first, steps.step)) :]

    due = []
    for event, key in (("train", "log_every_updates"), ("validation", "val_every_updates")):
        if period := settings.get(key):
            due.append(ExpectedRows(event, since(key, range(period, last_step + 1, period))))
    for key in ("val_extra_steps", "max_steps"):
        steps = settings.get(key) or []
        for step in steps if isinstance(steps, list) else [steps]:
            due.append(
                ExpectedRows("validation", since(key, range(step, min(step, last_step) + 1)))
            )
    return due


def _inherited_until(run: RunReader) -> int:
    try:
        record = run.read_record()
    except InputError:
        return -1
    return ((record and record.lineage) or {}).get("first_step") or -1
