"""How a run is to be launched. None of this changes its bits."""

import re
from dataclasses import dataclass
from datetime import timedelta

from unbroken.errors import InputError

DEFAULT_MAX_FAILURES = 10

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_DURATION = re.compile("".join(rf"(?:(\d+(?:\.\d+)?){unit})?" for unit in _UNITS))


@dataclass(frozen=True)
class Request:
    workers: int | None = None
    local: bool = False
    stop_at: int | None = None
    stop_after: float | None = None  # seconds
    max_failures: int = DEFAULT_MAX_FAILURES

    def __post_init__(self) -> None:
        if self.workers is not None and not (isinstance(self.workers, int) and self.workers >= 1):
            raise InputError(f"--workers must be a whole number from 1 up, not {self.workers!r}.")
        if self.local and self.workers not in (None, 1):
            raise InputError(
                "--local is one process, so it takes no --workers. "
                f"microbatches={self.workers} gives it the bits of {self.workers} workers."
            )
        if self.stop_at is not None and self.stop_at < 0:
            raise InputError(f"--stop-at must be a step, not {self.stop_at}.")
        if self.max_failures < -1:
            raise InputError("--max-failures must be a count, or -1 for no limit.")


def parse_duration(duration: str | float | timedelta | None) -> float | None:
    """Seconds, from `3h50m`, `90s`, a number of seconds or a timedelta."""
    if duration is None:
        return None
    if isinstance(duration, timedelta):
        seconds = duration.total_seconds()
    elif not isinstance(duration, str):
        seconds = duration
    elif match := _DURATION.fullmatch(duration.replace(" ", "").lower()):
        amounts = zip(match.groups("0"), _UNITS.values(), strict=True)
        seconds = sum(float(amount) * unit for amount, unit in amounts)
    else:
        seconds = float(duration) if duration.replace(".", "", 1).isdecimal() else 0
    if not seconds > 0:
        raise InputError(f"--stop-after takes a time such as 3h50m or 90s, not {duration!r}.")
    return seconds
