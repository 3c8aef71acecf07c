"""Measuring where the time goes. It reads only the host's clock, and never waits for a GPU."""

import resource
import time

import torch

from unbroken.monitoring.activity import Activity, ActivityClock
from unbroken.monitoring.timing import PARTS, Timing
from unbroken.training.progress import Progress

_PERIOD_SECONDS = 1.0
_PART_OF = {
    Activity.FETCH: "data",
    Activity.BEFORE_STEP: "compute",
    Activity.COMPUTE: "compute",
    Activity.UPDATE: "compute",
    Activity.EXCHANGE: "exchange",
    Activity.VALIDATION: "validation",
    Activity.METRICS: "validation",
    Activity.PREVIEW: "validation",
    Activity.SAVE: "saves",
}


def peak_memory(device: torch.device) -> tuple[int, int]:
    """This process's bytes on the host, and on its GPU."""
    host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return host, torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0


class Meter:
    def __init__(self, clock: ActivityClock, progress: Progress, device: torch.device) -> None:
        self._clock, self._progress, self._device = clock, progress, device
        self._origin: Timing | None = None
        self._next_reading = 0.0
        self.timing: Timing | None = None

    def after_step(self) -> bool:
        """Returns whether there is a new `timing`."""
        if is_due := time.monotonic() >= self._next_reading:
            self.read()
        return is_due

    def read(self) -> None:
        seconds = dict.fromkeys(PARTS, 0.0)
        for activity, spent in self._clock.seconds_spent().items():
            if activity in _PART_OF:
                seconds[_PART_OF[activity]] += spent
        progress = self._progress
        now = Timing(progress.examples, seconds, *peak_memory(self._device), progress.tokens or 0)
        self._origin = self._origin or now
        self.timing = now.since(self._origin)
        self._next_reading = time.monotonic() + _PERIOD_SECONDS
