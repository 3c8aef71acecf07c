"""Judging the workers' readings: whom the others wait for, when to say so, and when to give up."""

import collections
import math
import re
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass

from unbroken.monitoring.activity import Activity, Reading
from unbroken.monitoring.events import EventSink, Info, Warned
from unbroken.run.stall_notice import Stall
from unbroken.wording import printable_lines

# A stall is reported after this multiple of the longest that ended by itself, and at least this
# many seconds. The first pass through an activity gets longer, since it may include compiling.
_WARNING_FACTOR, WARNING_SECONDS, _FIRST_TIME_WARNING_SECONDS = 10, 20.0, 300.0
# The same for ending a stalled worker once a stop has been requested.
_HANG_FACTOR, STOP_SECONDS, _FIRST_TIME_STOP_SECONDS = 3, 20.0, 120.0
_SAVE_STOP_SECONDS = 600.0  # ending a save that is only slow would lose what it saves
STOP_GRACE_SECONDS = 10.0  # from the request, however long the stall has lasted by then
# A stall that comes again may be slow work, so it gets this much more time at each further try.
PATIENCE, MOST_TRIES = 4, 3
_LONGEST_TICK = 2.0
_FRAMES_SHOWN = 20
_LOOP_FILES = re.compile(r"/unbroken/(training|worker)/")
_BETWEEN_STEPS = (
    Activity.START,
    Activity.VALIDATION,
    Activity.METRICS,
    Activity.PREVIEW,
    Activity.SAVE,
)


class WakingTime:
    """A clock that stands still while this process is suspended, so that Ctrl-Z is no stall."""

    def __init__(self) -> None:
        self._total, self._last = 0.0, time.monotonic()

    def __call__(self) -> float:
        now = time.monotonic()
        self._total += min(now - self._last, _LONGEST_TICK)
        self._last = now
        return self._total


@dataclass(frozen=True)
class Hang:
    rank: int
    cause: str
    is_hopeless: bool = False  # it has come too often at one place to try again


@dataclass
class _Worker:
    rank: int
    node: str
    reading: Reading
    since: float  # its last progress


class StallMonitor:
    """One for a whole launch, since what it learns must outlast a restart."""

    def __init__(
        self,
        hang_timeout: float | None,
        report: EventSink,
        publish: Callable[[Stall | None], None],
        now: Callable[[], float] | None = None,
    ) -> None:
        self._timeout = hang_timeout or math.inf
        self._report, self._publish, self._now = report, publish, now or WakingTime()
        self._workers: dict[int, _Worker] = {}
        # The longest stalls that ended by themselves, by activity and `is_first`.
        self._longest: dict[tuple[Activity, bool], float] = collections.defaultdict(float)
        self._tries: collections.Counter[tuple[Activity, int | None]] = collections.Counter()
        self._awaited: tuple[_Worker, float] | None = None  # at the last check, and for how long
        self._has_warned = False
        self._stopping_since = math.inf

    def note(self, rank: int, node: str, reading: Reading) -> None:
        known = self._workers.get(rank)
        is_debugged = any(frame.filename.endswith("/bdb.py") for frame in reading.stack)
        if known and known.reading.marks == reading.marks and not is_debugged:
            known.reading = reading
            return
        if self._awaited and self._awaited[0] is known:
            worker, seconds = self._awaited
            key = worker.reading.activity, worker.reading.is_first
            self._longest[key] = max(self._longest[key], seconds)
            if self._has_warned:
                self._report(Info(f"Worker {rank} goes on, after {seconds:,.0f} s."))
            self._end_stall()
        self._workers[rank] = _Worker(rank, node, reading, self._now())

    def forget(self, rank: int | None = None) -> None:
        """That worker has ended, or all have."""
        self._workers = {r: w for r, w in self._workers.items() if rank not in (r, None)}
        if self._awaited and self._awaited[0].rank not in self._workers:
            self._end_stall()

    def check(self, is_stopping: bool) -> Hang | None:
        """Call it a few times a second. After a Hang, the caller must end that worker."""
        now = self._now()
        self._stopping_since = min(self._stopping_since, now) if is_stopping else math.inf
        if not self._workers:
            return None
        worker = min(self._workers.values(), key=lambda w: (w.reading.exchanges, w.since))
        reading, seconds = worker.reading, now - worker.since
        if reading.activity is Activity.EXCHANGE:  # only from when the last one joined it
            seconds = now - max(each.since for each in self._workers.values())
        self._awaited = worker, seconds

        limit = self._limit(reading)
        is_overdue = seconds >= limit
        if now - self._stopping_since >= STOP_GRACE_SECONDS:
            is_overdue |= seconds >= self._stop_limit(reading)
        if not self._has_warned and (is_overdue or seconds >= self._warning_limit(reading, limit)):
            self._warn(worker, seconds, limit)
        if not is_overdue:
            return None
        self._tries[reading.activity, reading.step] += 1
        cause = _describe(worker, seconds)
        is_hopeless = self._tries[reading.activity, reading.step] >= MOST_TRIES
        if is_hopeless:
            cause += (
                f"\nThis has happened {MOST_TRIES} times, so the run ends. "
                "If that work is only slow, resume with a higher hang_timeout."
            )
        self.forget()
        return Hang(worker.rank, cause, is_hopeless)

    def _limit(self, reading: Reading) -> float:
        if reading.step is None and reading.activity is not Activity.EXCHANGE:
            return math.inf  # preparing data may take hours, and a restart would only repeat it
        patience = PATIENCE ** self._tries[reading.activity, reading.step]
        return float(
            max(self._timeout * patience, _HANG_FACTOR * self._longest_of(reading.activity))
        )

    def _warning_limit(self, reading: Reading, limit: float) -> float:
        longest = self._longest_of(reading.activity)
        if reading.activity is Activity.COMPUTE and not reading.is_first:  # leave out compiling
            longest = self._longest[reading.activity, False]
        # Saves run in the background, except the last, so earlier ones do not predict its time.
        is_unknown = reading.is_first or reading.activity is Activity.SAVE
        least = _FIRST_TIME_WARNING_SECONDS if is_unknown else WARNING_SECONDS
        return min(max(least, _WARNING_FACTOR * longest), limit / 2)

    def _stop_limit(self, reading: Reading) -> float:
        least = _FIRST_TIME_STOP_SECONDS if reading.is_first else STOP_SECONDS
        if reading.activity is Activity.SAVE:
            least = _SAVE_STOP_SECONDS
        return max(least, _HANG_FACTOR * self._longest_of(reading.activity))

    def _longest_of(self, activity: Activity) -> float:
        return max(self._longest[activity, is_first] for is_first in (False, True))

    def _warn(self, worker: _Worker, seconds: float, limit: float) -> None:
        reading, self._has_warned = worker.reading, True
        text = _describe(worker, seconds)
        if reading.activity is Activity.EXCHANGE:
            text += " All have joined it, so the network or a GPU may be at fault."
        elif any("/torch/distributed/" in frame.filename for frame in reading.stack):
            text += " It waits in a collective that the recipe calls, and the others do not."
        elif len(self._workers) > 1:
            text += " The others wait for it."
        if seconds < limit < math.inf:
            text += f" A restart follows at {limit:,.0f} s."
        stack = _format(reading.stack) or "  It does not answer, so its stack is unknown."
        self._report(Warned(printable_lines(f"{text}\n{stack}")))
        self._publish(Stall.lasting(seconds, worker.rank, worker.node, _place(reading), stack))

    def _end_stall(self) -> None:
        if self._has_warned:
            self._publish(None)
        self._awaited, self._has_warned = None, False


def _describe(worker: _Worker, seconds: float) -> str:
    who = f"Worker {worker.rank} on {worker.node}"
    if worker.reading.activity is Activity.EXCHANGE:
        who = f"The workers, first of all {worker.rank} on {worker.node},"
    return f"{who} made no progress for {seconds:,.0f} s {_place(worker.reading)}."


def _format(stack: list[traceback.FrameSummary]) -> str:
    """The stack, from the last frame of the training loop or its step on."""
    ours = (index for index, frame in enumerate(stack) if _LOOP_FILES.search(frame.filename))
    return "".join(traceback.format_list(stack[max(ours, default=0) :][-_FRAMES_SHOWN:])).rstrip()


def _place(reading: Reading) -> str:
    if reading.step is None:
        return "in start-up"
    when = f"after step {reading.step}"
    if reading.activity not in _BETWEEN_STEPS:
        when = f"at step {reading.step + 1}"
    return f"in {reading.activity} {when}"
