"""Letting workers that need different collectives agree on the next one.

Plain FSDP2 needs every worker to run the same blocks in the same order, and otherwise hangs or
mixes up blocks of equal size. Here each worker first says what it needs, and all take part in that.
So a microbatch may skip or repeat a block, a worker may have no microbatch, and rank 0 may draw a
preview while the others only send it their rows.

That message costs host time, which grows with the workers and is hidden while the GPU has work.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from unbroken.errors import WorkerLostError
from unbroken.parallel.group import WorkerGroup
from unbroken.runtime.heap import Trimmer


class Request(NamedTuple):
    block: int
    time: int = 0  # 0 asks for its weights. n brings gradients from it, for the n-th time.
    microbatch: int = 0
    counts: bool = True  # whether those gradients belong in the sum


# Does the collective for the request. Gets the microbatch of each worker that asked and counts, by
# rank, and what this worker has brought if it asked.
Serve = Callable[[Request, dict[int, int], Any], None]

_NOTHING = Request(-1)


class Requests:
    def __init__(self, group: WorkerGroup, serve: Serve, trimmer: Trimmer) -> None:
        self._group, self._serve, self._trimmer = group, serve, trimmer

    def make(self, request: Request, own: Any) -> None:
        """Return once it has been served."""
        while self._serve_next(request, own) != request:
            pass

    def finish(self) -> None:
        """Serve the others until they have all called this too."""
        while self._serve_next(_NOTHING, None):
            pass

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Finish before each of the group's gathers, and at the end."""
        self._group.before_gather = self.finish
        try:
            yield
        except WorkerLostError:
            raise
        except Exception:
            self.finish()  # the caller may catch it and go on, as a rehearsal does
            raise
        else:
            self.finish()
        finally:
            self._group.before_gather = None

    def _serve_next(self, mine: Request, own: Any) -> Request | None:
        """Returns `mine` if that was served, None if nobody asked, and else another request."""
        self._trimmer.trim_if_grown()
        everyone = (Request._make(numbers) for numbers in self._group.gather_numbers(mine))
        waiting = [(rank, each) for rank, each in enumerate(everyone) if each != _NOTHING]
        if not waiting:
            return None
        # No worker gets a round ahead, or its gradients would pile up waiting for their siblings.
        size = self._group.size
        first = min(each.microbatch // size for _, each in waiting)
        askers: dict[tuple[int, int], dict[int, Request]] = {}
        for rank, each in waiting:
            if each.microbatch // size == first:
                askers.setdefault((each.block, each.time), {})[rank] = each
        served = _NOTHING
        for key, alike in askers.items():
            is_mine = self._group.rank in alike
            senders = {rank: each.microbatch for rank, each in alike.items() if each.counts}
            self._serve(Request(*key), senders, own if is_mine else None)
            served = mine if is_mine else served
        return served
