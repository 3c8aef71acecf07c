"""Bringing one run in one tracker up to date with the run's own files."""

import contextlib
import itertools
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from pathlib import Path, PurePosixPath

import xxhash

from unbroken.monitoring.timing import Timing
from unbroken.run.attempts import Attempt, attempt_numbers, read_attempt
from unbroken.run.layout import SAMPLES, SWEEP_RECORD, TRIALS
from unbroken.run.log_format import Row, parse_row, plotted
from unbroken.run.log_reader import LogReader
from unbroken.run.run import RunReader
from unbroken.settings.config import PREFIX
from unbroken.settings.secret_options import for_showing
from unbroken.storage import open_parent
from unbroken.storage.folder import Folder
from unbroken.tracking.tracker import Identity, Step, TrackerRun, open_tracker_run

_STEPS_IN_A_BATCH = 100
_STEERING_KEYS = {prefix + key for prefix in ("", PREFIX) for key in ("changes", "skip_steps")}


class Mirror:
    """After an error, make a new one. It asks the tracker where to go on."""

    def __init__(self, folder: Folder, tracker: str, on_progress: Callable[[], None]) -> None:
        self._run, self._tracker, self._on_progress = RunReader(folder), tracker, on_progress
        self._attempts: dict[int, Attempt] = {}
        self._key: str | None = None
        self.copy: TrackerRun | None = None  # None until the run has begun

    def update(self) -> None:
        run, known = self._run, len(self._attempts)
        attempts = self._read_attempts()
        if not (attempts or run.logged_step()) or not (record := run.read_record()):
            return
        if (key := _key_of(attempts, run.folder)) != self._key:
            self.close("stopped")
            self.copy = open_tracker_run(self._tracker, _identity(key, attempts, run.folder))
            self._key, self._sent, known = key, self.copy.sent, -1
            self._anchor = 0, b""  # the last line that is dealt with, and its offset
        assert self.copy
        if len(attempts) != known:
            self._timing: Timing | None = None
            self.copy.set_settings({k: for_showing(k, v) for k, v in record.settings.items()})
        ready = self._whole_steps(self._last)
        while batch := list(itertools.islice(ready, _STEPS_IN_A_BATCH)):
            with tempfile.TemporaryDirectory() as scratch:
                steps = [self._step(rows, Path(scratch)) for rows in batch]
                if len(batch) < _STEPS_IN_A_BATCH:
                    steps[-1].values.update(self._new_figures())
                self.copy.log(steps)
            self._sent = steps[-1].step
            self._on_progress()

    def close(self, state: str | None = None) -> None:
        if self.copy:
            self.copy.close(state or self._last.status or "killed")

    def abandon(self) -> None:
        """After an error. W&B refuses to open a run again that this process still has open."""
        with contextlib.suppress(Exception):
            self.close("running")

    @property
    def _last(self) -> Attempt:
        return self._attempts[max(self._attempts)] if self._attempts else Attempt()

    def _read_attempts(self) -> list[Attempt]:
        """Only the newest can still change."""
        newest = max(self._attempts, default=0)
        for number in attempt_numbers(self._run.folder):
            if number >= newest:
                self._attempts[number] = read_attempt(self._run.folder, number)
        return list(self._attempts.values())

    def _whole_steps(self, last: Attempt) -> Iterator[list[Row]]:
        """The rows of each new step that can get no more, since a tracker takes a step once."""
        newest = self._run.checkpoints.newest_manifest()
        whole: float = newest.step - (not newest.run_details.observed) if newest else -1
        # Until an attempt has trained, the log may have rows of a history that was rolled back.
        is_cut_back = bool(last.timing or not last.token or (last.ended and not last.is_move))
        if not is_cut_back:
            whole = min(whole, last.from_step or 0)
        elif last.status == "diverged":
            whole = math.inf

        rows: list[Row] = []
        for place, row in self._new_rows():
            if rows and row["step"] != rows[0]["step"]:
                yield rows
                rows = []
            if row["step"] > whole and not is_cut_back:
                return
            if not rows:
                self._anchor = place
            if row["step"] > self._sent:
                rows.append(row)
        if rows and rows[0]["step"] <= whole:
            yield rows

    def _new_rows(self) -> Iterator[tuple[tuple[int, bytes], Row]]:
        """From the anchor on, or from the start if a resume has cut the log back past that."""
        offset, known = self._anchor
        lines = LogReader.read(self._run.folder, start=offset).lines()
        if offset and (first := next(lines, b"")) == known:
            lines = itertools.chain([first], lines)
        elif offset:
            offset, lines = 0, self._run.read_log().lines()
        for line in lines:
            if line.endswith(b"\n") and (row := parse_row(line)):
                yield (offset, line), row
            offset += len(line)

    def _step(self, rows: Sequence[Row], scratch: Path) -> Step:
        previews = []
        for row in (row for row in rows if row["event"] == "preview"):
            for name in (PurePosixPath(p).name for p in (row["path"], *row.get("other_paths", ()))):
                if (content := self._run.folder.read_if_present(f"{SAMPLES}/{name}")) is not None:
                    previews.append(scratch / name)
                    previews[-1].write_bytes(content)
        values = {name: value for row in rows for name, value in plotted(row).items()}
        elapsed_s = max(row.get("elapsed_s") or 0 for row in rows)
        return Step(rows[0]["step"], elapsed_s, values, previews)

    def _new_figures(self) -> dict[str, float]:
        """For the time since they were last sent."""
        timing = self._last.timing
        recent = timing.since(self._timing) if timing and self._timing else timing
        if not (recent and recent.examples > 0):
            return {}
        self._timing, lost = timing, sum(attempt.lost_s for attempt in self._attempts.values())
        return {f"time/{k}": v for k, v in (recent.figures() | {"lost_s": lost}).items()}


def _key_of(attempts: Sequence[Attempt], folder: Folder) -> str:
    """No tracker can take rows back, so a run that alters steps it has logged gets a new key."""
    for before, attempt in reversed(list(itertools.pairwise(attempts))):
        goes_back = before.step is None or before.step > (attempt.from_step or 0)
        if attempt.is_roll_back or (goes_back and attempt.changed_keys & _STEERING_KEYS):
            return attempt.token
    first = attempts[0] if attempts else Attempt()
    return first.token or xxhash.xxh3_64_hexdigest(f"{first.started} {folder}".encode())


def _identity(key: str, attempts: Sequence[Attempt], folder: Folder) -> Identity:
    parent, name = open_parent(folder.location)
    sweep, home = None, open_parent(parent.location)[0] if parent.location.name == TRIALS else None
    if home and home.stamp(SWEEP_RECORD):
        name = f"{home.location.name}/{name}"
        sweep = f"{home.location.name}-{xxhash.xxh32_hexdigest(str(home).encode())[:4]}"
    started = next((each.started for each in attempts if each.started), None)
    started_at = datetime.fromisoformat(started).timestamp() if started else time.time()
    return Identity(key, name, str(folder), started_at, sweep)
