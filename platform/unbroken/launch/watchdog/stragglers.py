"""Naming a worker that is steadily slower than the others, which all wait for it in every step."""

import collections
import statistics
from collections.abc import Callable

from unbroken.monitoring.activity import Reading
from unbroken.monitoring.events import EventSink, Warned

WINDOW_SECONDS = 10.0
_WINDOW_MICROBATCHES = 5  # of each worker, so that a window is not one slow example
_WINDOWS = 3  # in a row
_SLOWER = 1.5  # than the median of the others
_SHARE_OF_TIME = 0.1  # that the delay must take of a window, or it is not worth a word


class Stragglers:
    def __init__(self, report: EventSink, now: Callable[[], float]) -> None:
        self._report, self._now = report, now
        self._named: set[tuple[int, str]] = set()
        self.forget()

    def forget(self) -> None:
        """The group has ended."""
        self._latest: dict[tuple[int, str], Reading] = {}
        self._at_start: dict[tuple[int, str], Reading] = {}
        self._started = self._now()
        self._in_a_row: collections.Counter[tuple[int, str]] = collections.Counter()

    def note(self, rank: int, node: str, reading: Reading) -> None:
        self._latest[rank, node] = reading

    def check(self) -> None:
        window = self._now() - self._started
        if window < WINDOW_SECONDS:
            return
        counts = {
            w: self._latest[w].microbatches - r.microbatches for w, r in self._at_start.items()
        }
        if len(counts) > 1:
            if min(counts.values()) < _WINDOW_MICROBATCHES:
                return
            self._compare(counts, window)
        self._at_start, self._started = dict(self._latest), self._now()

    def _compare(self, counts: dict[tuple[int, str], int], window: float) -> None:
        paces = {
            worker: (self._latest[worker].microbatch_seconds - start.microbatch_seconds)
            / counts[worker]
            for worker, start in self._at_start.items()
        }
        usual = statistics.median_low(paces.values())
        for worker, pace in paces.items():
            delay = (pace - usual) * counts[worker]
            is_slow = pace > _SLOWER * usual and delay > _SHARE_OF_TIME * window
            self._in_a_row[worker] = self._in_a_row[worker] + 1 if is_slow else 0
            if self._in_a_row[worker] >= _WINDOWS and worker not in self._named:
                self._named.add(worker)
                self._report(
                    Warned(
                        f"Worker {worker[0]} on {worker[1]} is steadily slow: it takes "
                        f"{pace:.3g} s for a microbatch, and the others {usual:.3g} s. "
                        "Its GPU may be throttled, or its CPUs or disk shared."
                    )
                )
