"""What a worker is doing now. The training thread marks it, and the watchdog reads it."""

import enum
import sys
import threading
import time
import traceback
from dataclasses import dataclass

_STACK_AFTER_SECONDS = 1.0  # a stack takes a while to format, so only a lasting activity has one
_COMPILER_FILES = ("/_dynamo/convert_frame.py", "/_inductor/compile_fx.py")


class Activity(enum.StrEnum):
    START = "start-up"
    BEFORE_STEP = "before_step"
    FETCH = "fetch"
    COMPUTE = "forward and backward"
    EXCHANGE = "exchange"
    UPDATE = "update"
    VALIDATION = "validation"
    METRICS = "metrics"  # and the scores of samples
    PREVIEW = "preview"
    SAVE = "save"


_OUTSIDE_STEPS = (
    *(Activity.START, Activity.SAVE),
    *(Activity.VALIDATION, Activity.METRICS, Activity.PREVIEW),
)


class Interrupted(BaseException):
    """Ends a hang. It is no Exception, so that a recipe's `except Exception` lets it through."""


@dataclass(frozen=True)
class Reading:
    """An ActivityClock at one moment."""

    activity: Activity
    step: int | None  # finished steps, or None during start-up
    is_first: bool  # whether the process did this activity in no earlier step, or compiles now
    marks: int  # grows with any progress
    exchanges: int  # begun so far. The worker with the fewest is the one that the others wait for.
    microbatches: int
    microbatch_seconds: float  # in total, to fetch and compute them
    stack: list[traceback.FrameSummary]


class ActivityClock:
    """Make it on the training thread, which calls `enter`. Any thread may call `read`."""

    def __init__(self) -> None:
        self.activity, self._since = Activity.START, time.monotonic()
        self.step: int | None = None
        self.microbatches = 0  # computed so far
        self.is_interrupted = False  # makes `enter` raise, in case the first raise was swallowed
        self.is_cut_off = False  # from the other workers, so no collective's result can be trusted
        self._thread = threading.get_ident()
        self._counts = dict.fromkeys(Activity, 0)
        self._seconds = dict.fromkeys(Activity, 0.0)
        self._charged = self.activity  # what the time since then counts as
        self._first_steps: dict[Activity, int | None] = {}

    def enter(self, activity: Activity) -> None:
        """Mark progress. Entering the current activity again counts too."""
        if self.is_interrupted:
            raise Interrupted
        now = time.monotonic()
        self._seconds[self._charged] += now - self._since
        # A wait for the others within a validation or a save is part of that.
        if activity is not Activity.EXCHANGE or self._charged not in _OUTSIDE_STEPS:
            self._charged = activity
        self._counts[activity] += 1
        self._first_steps.setdefault(activity, self.step)
        self.activity, self._since = activity, now

    def charge_to(self, activity: Activity) -> None:
        """Count the time since the last mark as spent on `activity`."""
        self._charged = activity

    def seconds_spent(self) -> dict[Activity, float]:
        current = self._seconds[self._charged] + time.monotonic() - self._since
        return self._seconds | {self._charged: current}

    def restart(self) -> None:
        """The training starts up again in this process."""
        self.step, self.is_interrupted, self._first_steps = None, False, {}
        self.enter(Activity.START)

    def read(self) -> Reading:
        activity, step = self.activity, self.step
        first_step = self._first_steps.get(activity, step)
        is_lasting = time.monotonic() - self._since > _STACK_AFTER_SECONDS
        frame = sys._current_frames().get(self._thread) if is_lasting else None
        stack: list[traceback.FrameSummary] = traceback.extract_stack(frame) if frame else []
        is_compiling = any(each.filename.endswith(_COMPILER_FILES) for each in stack)
        return Reading(
            activity,
            step,
            is_first=activity is Activity.START or first_step == step or is_compiling,
            marks=sum(self._counts.values()),
            exchanges=self._counts[Activity.EXCHANGE],
            microbatches=self.microbatches,
            microbatch_seconds=self._seconds[Activity.FETCH] + self._seconds[Activity.COMPUTE],
            stack=stack,
        )
