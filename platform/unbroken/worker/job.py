"""The two arguments of the training function."""

import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from unbroken.interop.init_from.lineage import Lineage
from unbroken.monitoring.activity import ActivityClock
from unbroken.monitoring.events import EventSink, Outcome, Stop
from unbroken.recipes.reference import RecipeReference
from unbroken.run.revision import Revision
from unbroken.storage.location import Location

if TYPE_CHECKING:  # a driver makes jobs, and need not import the step
    from unbroken.training.observer import Observer
    from unbroken.training.state import State


@dataclass(frozen=True)
class Job:
    """What to train, and where to store it. Every worker gets the same job."""

    location: Location
    ticket: str  # with which the command owns the run directory
    recipe: RecipeReference
    values: dict[str, Any]  # every setting and option, resolved
    stop_at: int | None = None
    change_notes: tuple[str, ...] = ()  # each setting that this command changed, in words
    lineage: Lineage | None = None  # where the first checkpoint comes from
    kept_steps: tuple[int, ...] = ()  # where a sweep's other trials branch off
    revision: Revision | None = None  # which rank 0 commits once a first step has shown no fault
    sweep_metric: str | None = None  # a recipe's own, by which a sweep will rank the run
    first_trial: Location | None = None  # of its sweep, which shows what release began that
    is_cut_by_workers: bool = False  # a new run's `microbatches` is only its number of workers
    given: frozenset[str] = frozenset()  # the settings that must take effect
    is_dry: bool = False  # it takes a few steps, stores nothing, and does not own the run
    inexact: bool = False  # go on where a check finds that the run cannot be exact
    launched_at: float = field(default_factory=time.time)


@dataclass(frozen=True)
class Worker:
    """What differs between workers. Several workers share torch.distributed's default group."""

    rank: int
    world_size: int
    device: torch.device
    report: EventSink  # may be called from any thread
    should_stop: Callable[[], Stop | None]
    clock: ActivityClock = field(default_factory=ActivityClock)
    node: str = field(default_factory=socket.gethostname)
    observe: "Callable[[State], Observer | None] | None" = None  # gets the restored state


TrainingFunction = Callable[[Job, Worker], Outcome]
