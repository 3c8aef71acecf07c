"""Where a run trains and when it stops. No launch option changes the run's bits."""

import re
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

from unbroken.errors import InputError
from unbroken.settings import limits
from unbroken.wording import shortened

DEFAULT_MAX_FAILURES = 10
# Long, since the other ranks wait for rank 0's previews and metrics. A watchdog ends real hangs.
COLLECTIVE_TIMEOUT_SECONDS = 4 * 3600

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_DURATION = re.compile("".join(rf"(?:(\d+(?:\.\d+)?){unit})?" for unit in _UNITS))


class WorkerRange(NamedTuple):
    least: int
    most: int

    def __str__(self) -> str:
        return f"{self.least}:{self.most}" if self.least < self.most else str(self.most)


@dataclass(frozen=True)
class Hardware:
    """What each worker gets. None stands for the default, which depends on the cluster."""

    gpus: float | None = None
    cpus: float | None = None
    accelerator_type: str | None = None

    def __post_init__(self) -> None:
        limits.THREADS.check(self.cpus or 0, "--cpus-per-worker")
        if self.gpus is not None and not 0 <= self.gpus <= 1:
            raise InputError(
                f"A worker uses at most one GPU, not {self.gpus:g}. For more, add workers."
            )
        if self.cpus is not None and (not self.cpus > 0 or (self.cpus > 1 and self.cpus % 1)):
            raise InputError(f"CPUs per worker must be a fraction or a count, not {self.cpus:g}.")
        if self.accelerator_type and self.gpus == 0:
            raise InputError("An accelerator type needs more than 0 GPUs per worker.")

    @property
    def wants_gpu(self) -> bool | None:
        return None if self.gpus is None else self.gpus > 0


@dataclass(frozen=True)
class LaunchOptions:
    workers: WorkerRange | None = None
    local: bool = False
    stop_at: int | None = None
    stop_after: float | None = None  # seconds
    max_failures: int = DEFAULT_MAX_FAILURES
    address: str | None = None
    hardware: Hardware = Hardware()
    inexact: bool = False

    def __post_init__(self) -> None:
        limits.WORKERS.check(self.workers.most if self.workers else 0, "--workers")
        if self.local and self.workers and self.workers.most > 1:
            raise InputError(
                "--local is one process, so it takes no --workers. "
                f"microbatches={self.workers.most} gives the same bits as that many workers."
            )
        if self.local and self._names_a_cluster_or_resources:
            raise InputError("--local uses no Ray, so it takes no cluster and no Ray resources.")
        if self.stop_at is not None and self.stop_at < 0:
            raise InputError(f"--stop-at must be a step, not {self.stop_at}.")
        if self.max_failures < -1:
            raise InputError("--max-failures must be a count, or -1 for no limit.")

    @property
    def asks_for_ray(self) -> bool:
        return bool(self.workers) or self._names_a_cluster_or_resources

    @property
    def shares_tasks(self) -> bool:
        """Whether a pool may have more than one worker."""
        return not self.local and (self.workers is None or self.workers.most > 1)

    @property
    def _names_a_cluster_or_resources(self) -> bool:
        return bool(self.address or self.hardware.cpus or self.hardware.accelerator_type)

    def placement_flags(self) -> list[str]:
        """The flags that make a later command use the same cluster, workers and hardware."""
        flags = {
            "--workers": self.workers,
            "--address": self.address,
            "--gpus-per-worker": self.hardware.gpus,
            "--cpus-per-worker": self.hardware.cpus,
            "--accelerator-type": self.hardware.accelerator_type,
        }
        words = ["--local"] if self.local else []
        for flag, value in flags.items():
            if value is not None:
                words += [flag, str(value)]
        return words


def parse_workers(workers: int | str | tuple[int, int] | None) -> WorkerRange | None:
    if workers is None:
        return None
    text = ":".join(map(str, workers)) if isinstance(workers, tuple) else str(workers)
    if match := re.fullmatch(r"(\d+)(?::(\d+))?", text.strip()):
        least, most = float(match[1]), float(match[2] or match[1])  # these take any length
        limits.WORKERS.check(most, "--workers")
        if 1 <= least <= most:
            return WorkerRange(int(least), int(most))
    raise InputError(
        f"--workers takes a count such as 4, or a range such as 2:8, not {shortened(text)!r}."
    )


def parse_duration(duration: str | float | timedelta | None) -> float | None:
    """Seconds, from `3h50m`, `90s`, a number of seconds or a timedelta."""
    if duration is None:
        return None
    if isinstance(duration, timedelta):
        seconds = duration.total_seconds()
    elif not isinstance(duration, str):
        seconds = duration if isinstance(duration, int | float) else 0
    elif match := _DURATION.fullmatch(duration.replace(" ", "").lower()):
        amounts = zip(match.groups("0"), _UNITS.values(), strict=True)
        seconds = sum(float(amount) * unit for amount, unit in amounts)
    else:
        seconds = float(duration) if duration.replace(".", "", 1).isdecimal() else 0
    if not seconds > 0:
        raise InputError(f"Expected a time such as 3h50m or 90s, not {shortened(repr(duration))}.")
    return seconds
