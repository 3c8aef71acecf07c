"""The driver's watch over a group on Ray. It kills a worker that hangs, and Ray restarts all."""

from collections.abc import Callable

from unbroken.launch.on_ray.relay import Heartbeat
from unbroken.launch.on_ray.roster import Roster
from unbroken.launch.watchdog.stalls import Hang, StallMonitor, WakingTime
from unbroken.launch.watchdog.stragglers import Stragglers
from unbroken.monitoring.events import EventSink
from unbroken.run.stall_notice import Stall

_QUIET_SECONDS = 3.0  # after which a worker that has not said goodbye counts as gone


class Supervisor:
    def __init__(
        self, hang_timeout: float | None, report: EventSink, publish: Callable[[Stall | None], None]
    ) -> None:
        self._now = WakingTime()
        self._restarts = hang_timeout is not None
        self._stalls = StallMonitor(hang_timeout, report, publish, self._now)
        self._stragglers = Stragglers(report, self._now)
        self._roster = Roster(self._now)
        # When each process was last heard, by node and id. The retired are those of ended groups.
        self._heard: dict[tuple[str, int], float] = {}
        self._retired: set[tuple[str, int]] = set()

    def note(self, rank: int, heartbeat: Heartbeat) -> None:
        process = heartbeat.node_id, heartbeat.pid
        self._heard[process] = -_QUIET_SECONDS if heartbeat.has_ended else self._now()
        if process in self._retired or not heartbeat.reading:
            return
        self._roster.note(rank, heartbeat)
        self._stalls.note(rank, heartbeat.node, heartbeat.reading)
        self._stragglers.note(rank, heartbeat.node, heartbeat.reading)
        if heartbeat.has_ended:
            self._stalls.forget(rank)

    def check(self, is_stopping: bool) -> Hang | None:
        """Returns the hang, if this has killed a worker."""
        self._stragglers.check()
        hang = self._stalls.check(is_stopping)
        if not hang and self._restarts and (frozen := self._roster.find_frozen()):
            hang = Hang(frozen.sender, f"Worker {frozen.sender} {frozen.symptom}")
        if hang:
            self._roster.kill(hang.rank)
            self.retire_group()
        return hang

    def retire_group(self) -> None:
        """The group has failed. What its survivors do until Ray ends them is no stall."""
        self._retired.update(self._heard)
        self._stalls.forget()
        self._stragglers.forget()
        self._roster.clear()

    def has_survivors(self) -> bool:
        """Whether a worker of a failed group still runs, and so may be saving the last step."""
        return any(self._now() - self._heard[process] < _QUIET_SECONDS for process in self._retired)
