"""Where a user's own loop is in its data. Its loaders note that, and its Checkpointer saves it."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from unbroken.errors import InputError


@dataclass
class Place:
    data: str  # all that fixes the order of the examples, apart from the fields below
    workers: int  # at the start
    batch_sizes: list[list[int]]  # [batches before, size over all workers], from the first on
    taken: int = 0  # batches
    number: int = 0  # the step that the loop was given with the last of them

    @property
    def batch_size(self) -> int:
        return self.batch_sizes[-1][1]

    @property
    def key(self) -> tuple[str, int]:
        return self.data, self.batch_size

    def replaces(self, other: "Place") -> bool:
        """A loop may make a loader for each validation. Of like ones, that furthest on trains."""
        return self.key == other.key and self.taken >= other.taken


@dataclass
class Places:
    """Those of one Checkpointer. A loop never introduces the two, so loaders look in `_open`."""

    step: int = 0  # of the restored checkpoint
    restored: list[Place] = field(default_factory=list)  # which no loader has taken up yet
    live: dict[tuple[str, int], Place] = field(default_factory=dict)

    def state(self) -> list[dict[str, Any]]:
        places = sorted((*self.live.values(), *self.restored), key=lambda place: place.key)
        return [asdict(place) for place in places]

    def restore(self, step: int, state: list[dict[str, Any]]) -> None:
        self.step, self.restored = step, [Place(**place) for place in state]

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        _open[id(self)] = self
        try:
            yield
        finally:
            del _open[id(self)]


_open: dict[int, Places] = {}


def keep(place: Place) -> None:
    """Have each open Checkpointer save `place`, and not the one that it continues."""
    for places in _open.values():
        places.restored = [old for old in places.restored if not place.replaces(old)]
        if place.replaces(places.live.get(place.key, place)):
            places.live[place.key] = place


def take_up(new: Place, done: int | None, read_ahead: int) -> tuple[Place, int]:
    """The saved place that a loader which would start as `new` goes on from, and its last step."""
    found = [(p.step, old) for p in _open.values() for old in p.restored if old.data == new.data]
    if done == 0 or not found:
        return new, done or 0

    def likeness(entry: tuple[int, Place]) -> tuple[bool, ...]:
        step, old = entry
        return done in (step, old.number), old.number >= step, old.key == new.key

    step, place = max(found, key=likeness)
    if done is None:
        done = place.number
    elif 0 < place.number - done <= read_ahead:
        place.taken, place.number = place.taken - (place.number - done), done
    elif done == step < place.number:
        if place.number % step:
            raise InputError(
                f"Step {step} was saved after the loader gave batch {place.number}, and the loop "
                f"asks for batch {done + 1}. If it used all those batches, start it with "
                "loader.steps(None, total). If it fetches batches before it needs them, "
                f"give loader.steps(..., read_ahead={place.number - done})."
            )
        done = place.number  # gradients accumulate, and the checkpoint counts updates
    if place.batch_size != new.batch_size:
        place.batch_sizes.append([place.taken, new.batch_size])
        place.number = done
    return place, done
