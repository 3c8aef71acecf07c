"""The events that a running job reports, the stop requests that it obeys, and its outcome."""

from collections.abc import Callable
from dataclasses import dataclass, field
from signal import SIGTERM
from typing import Literal

from unbroken.monitoring.timing import Timing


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
    timing: Timing | None = None
    tokens: float | None = None  # so far, where targets are counted


@dataclass(frozen=True)
class Validated:
    step: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class Saved:
    step: int


@dataclass(frozen=True)
class Info:
    """A line for the user, from the platform or printed by a remote worker."""

    text: str


@dataclass(frozen=True)
class Warned:
    text: str


class MachineFailed(Warned):
    """An audit has blamed a machine, and recorded that with the run."""


Event = Started | Stepped | Validated | Saved | Info | Warned
EventSink = Callable[[Event], None]


def ignore(event: Event) -> None:
    """The EventSink for work that nobody watches."""


@dataclass(frozen=True)
class Stop:
    """A request to finish the current step, save and return."""

    reason: str
    signal: int | None = None


AT_STEP = Stop("--stop-at")
PREEMPTED = Stop("preemption", int(SIGTERM))
REGROUPING = Stop("the group changes size")
FAULTY_NODE = Stop("a node is faulty")


@dataclass(frozen=True)
class Outcome:
    """How the training function ended."""

    status: Literal["finished", "stopped", "diverged"]
    step: int
    reason: str = ""
    signal: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    first_bad_step: int | None = None  # of a run that diverged

    @classmethod
    def stopped(cls, stop: Stop, step: int) -> "Outcome":
        return cls("stopped", step, stop.reason, stop.signal)
