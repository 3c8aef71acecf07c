"""Agreeing to stop or to save. Signals and clocks differ between workers, so none acts alone."""

from collections.abc import Callable
from typing import NamedTuple

from unbroken.monitoring.events import Stop
from unbroken.parallel.group import WorkerGroup
from unbroken.worker.run_writer import RunWriter


class Votes(NamedTuple):
    stop: Stop | None
    save: bool


class Ballot:
    def __init__(
        self, group: WorkerGroup, should_stop: Callable[[], Stop | None], writer: RunWriter | None
    ) -> None:
        self._group, self._should_stop, self._writer = group, should_stop, writer
        group.piggyback.write = self._vote

    def count(self) -> Votes:
        """Call it after each step. It takes a collective only if that step exchanged nothing."""
        if self._group.size == 1:
            return Votes(*self._vote())
        piggyback = self._group.piggyback
        everyone = piggyback.delivered or self._group.gather(self._vote())
        piggyback.delivered = None
        stops, saves = zip(*everyone, strict=True)
        return Votes(next(filter(None, stops), None), any(saves))

    def _vote(self) -> tuple[Stop | None, bool]:
        return self._should_stop(), self._writer is not None and self._writer.save_is_overdue()
