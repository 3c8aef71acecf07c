"""An evaluation's batches, shared among the workers. Any of them can cut it short."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from unbroken.batches.pieces import share
from unbroken.events import Stop
from unbroken.progress_bar import Track
from unbroken.reduction.team import Team

T = TypeVar("T")


class Interrupted(Exception):
    """A worker was asked to stop during an evaluation. Raised on all of them."""

    def __init__(self, stop: Stop) -> None:
        self.stop = stop


@dataclass(frozen=True)
class Passes:
    team: Team
    should_stop: Callable[[], Stop | None]
    track: Track

    def map(self, title: str, work: Callable[[int], T], batches: Sequence[range]) -> list[T]:
        """`work` of each batch's number, in order, on every worker."""
        results, stop = [], None
        if not batches:
            return []
        with self.track(title, batches[-1].stop) as advance:
            for index in share(len(batches), self.team.rank, self.team.size):
                if stop := self.should_stop():
                    break
                results.append(work(index))
                advance(len(batches[index]))
        everyone = self.team.gather((results, stop))
        if stop := next((stop for _, stop in everyone if stop), None):
            raise Interrupted(stop)
        return [result for results, _ in everyone for result in results]
