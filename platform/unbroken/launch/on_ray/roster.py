"""The driver's list of the remote processes at work: which are frozen, and how to end one."""

import collections
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil

from unbroken.launch.on_ray.relay import Heartbeat
from unbroken.launch.watchdog.stalls import PATIENCE

FROZEN_SECONDS = 30.0  # of silence. A process that works posts at least once a second.
_PROBE_SECONDS = 15.0
_BUSY_PERCENT = 10  # of one core. Ray's own threads use less.


@dataclass
class _Member:
    heartbeat: Heartbeat
    heard_at: float


class Frozen(NamedTuple):
    sender: int
    symptom: str  # a sentence without its subject


class Roster:
    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._members: dict[int, _Member] = {}
        self._freezes: collections.Counter[Any] = collections.Counter()

    def note(self, sender: int, heartbeat: Heartbeat) -> None:
        if heartbeat.has_ended:
            self._members.pop(sender, None)
        else:
            self._members[sender] = _Member(heartbeat, self._now())

    def clear(self) -> None:
        self._members.clear()

    def find_frozen(self, is_stopping: bool = False) -> Frozen | None:
        """Unless `is_stopping`, a silent process that uses its CPU is left alone."""
        for sender, member in list(self._members.items()):
            heartbeat, silence = member.heartbeat, self._now() - member.heard_at
            # A long call that holds the GIL looks frozen too, and a restart would repeat it. So
            # each freeze at one step makes the next wait longer.
            place = sender, heartbeat.reading and heartbeat.reading.step
            if silence < FROZEN_SECONDS * PATIENCE ** self._freezes[place]:
                continue
            if (percent := _cpu_percent(heartbeat)) is None:
                del self._members[sender]  # Ray deals with the dead
            elif percent >= _BUSY_PERCENT and not is_stopping:
                member.heard_at = self._now()
            else:
                self._freezes[place] += 1
                symptom = (
                    f"on {heartbeat.node} is frozen, and has not answered for {silence:.0f} s."
                )
                return Frozen(sender, symptom)
        return None

    def kill(self, sender: int) -> None:
        """Ray counts it as dead at once, and its node sends SIGKILL within seconds."""
        import ray

        if member := self._members.pop(sender, None):
            ray.kill(member.heartbeat.actor, no_restart=True)


def _cpu_percent(heartbeat: Heartbeat) -> float | None:
    """Measured from another process on its node. None if it is gone, and 0 if the node is mute."""
    import ray

    there = {"num_cpus": 0, "label_selector": {"ray.io/node-id": heartbeat.node_id}}
    probe = ray.remote(_measure).options(scheduling_strategy="DEFAULT", **there)
    task = probe.remote(heartbeat.pid)
    try:
        return ray.get(task, timeout=_PROBE_SECONDS)
    except ray.exceptions.RayError:
        ray.cancel(task)
        is_alive = any(n["Alive"] and n["NodeID"] == heartbeat.node_id for n in ray.nodes())
        return 0.0 if is_alive else None


def _measure(pid: int) -> float | None:
    with contextlib.suppress(psutil.NoSuchProcess):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return process.cpu_percent(interval=1.0)
    return None
