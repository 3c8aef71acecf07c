"""What a running job tells whoever watches it, and what it can be told."""

from collections.abc import Callable
from dataclasses import dataclass, field
from signal import SIGTERM
from typing import Literal


@dataclass(frozen=True)
class Started:
    step: int
    max_steps: int
    workers: int
    device: str


@dataclass(frozen=True)
class Stepped:
    step: int
    loss: float


@dataclass(frozen=True)
class Validated:
    step: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class Saved:
    step: int


@dataclass(frozen=True)
class Said:
    """A line of news, or one that a remote worker printed."""

    text: str


@dataclass(frozen=True)
class Warned:
    text: str


Event = Started | Stepped | Validated | Saved | Said | Warned
Report = Callable[[Event], None]


@dataclass(frozen=True)
class Stop:
    """A request to finish the current step, save and return."""

    reason: str
    signal: int | None = None


AT_STEP = Stop("--stop-at")
PREEMPTED = Stop("preemption", int(SIGTERM))
REGROUPING = Stop("the group changes size")


@dataclass(frozen=True)
class Outcome:
    """How the training function ended."""

    status: Literal["finished", "stopped", "diverged"]
    step: int
    reason: str = ""
    signal: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    first_bad_step: int | None = None  # of a run that diverged
