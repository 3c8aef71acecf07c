"""One worker's microbatches, fetched in the order in which it will compute them."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

from unbroken.datasets.batches import BatchRequest, Loaded, to_device
from unbroken.determinism.microbatches import in_order
from unbroken.monitoring.activity import Activity
from unbroken.monitoring.events import EventSink
from unbroken.parallel.group import WorkerGroup
from unbroken.recipes.setup import Setup

_STEPS_AT_ONCE = 16


class Microbatch(NamedTuple):
    number: int
    targets: float  # the terms that its loss averages over
    weight: float  # its share of the whole batch's targets
    fetch: Callable[[], Any]  # gives it on the device


class MicrobatchFeed:
    def __init__(self, setup: Setup, group: WorkerGroup, steps: range, report: EventSink) -> None:
        self._setup = setup
        self._group = group
        self._last_step, self._report = steps.stop, report
        # These count from 0, and the setting counts from 1.
        self.steps_to_skip = frozenset(step - 1 for step in setup.config.settings.skip_steps or ())
        self._open(steps.start)
        self.targets: list[float] = []  # of every microbatch in the step that was taken last
        self.shares: list[range] = []  # each worker's microbatches in that step
        self.damaged: list[str] = []  # the examples that were left out of that step
        self._read_ahead: list[Loaded] = []
        # Then a microbatch's weight is known only once it has been read.
        self._must_count = setup.counts_targets or setup.settings.skip_damaged

    def _open(self, first: int) -> None:
        """Read only up to the next stage, since loader workers keep their first options."""
        setup = self._setup
        stop = min([self._last_step, *(step for step, _ in setup.config.stages if step > first)])
        self._batches: Generator[Loaded, None, None] = setup.data.train.stream(
            self._all_requests(range(first, stop)),
            setup.settings.loader_workers,
            pin=setup.device.type == "cuda",
            report=self._report,
        )

    def _all_requests(self, steps: range) -> Iterator[BatchRequest]:
        """Worked out for many steps at once, which is quicker than once between every two."""
        for start in steps[::_STEPS_AT_ONCE]:
            some = range(start, min(start + _STEPS_AT_ONCE, steps.stop))
            yield from [
                each for s in some if s not in self.steps_to_skip for each in self.requests(s)
            ]

    def reopen(self, step: int) -> None:
        """Read on from `step`, after a change of the settings or of the workers."""
        self.close()
        self._read_ahead = []
        self._open(step)

    def close(self) -> None:
        self._batches.close()

    def cut(self, step: int) -> tuple[list[range], list[range]]:
        """Each microbatch's positions in that step's batch, and each worker's microbatches."""
        in_rounds = self._setup.settings.sharding == "model"
        return self._setup.data.order.cut(step, self._group.size, in_rounds)

    def requests(self, step: int) -> Iterator[BatchRequest]:
        """The examples of each of this worker's microbatches."""
        for number in self.cut(step)[1][self._group.rank]:
            yield self._request(step, number)

    def take(self, step: int, passes: int) -> list[Microbatch]:
        """This worker's microbatches. Each will be fetched `passes` times, in order.

        Where they are counted or used again, all are read now and wait in host memory.
        """
        positions, shares = self.cut(step)
        self._step, self.shares = step, shares
        numbers = shares[self._group.rank]
        counts: list[float] = [*map(len, positions)]
        fetches: list[Callable[[], Any]] = [self._next_on_device] * len(numbers)
        if self._must_count or passes != 1:
            held = [self._next() for _ in numbers]
            # A loss may change its batch in place, which the next phase must not see.
            fetches = [functools.partial(self._on_device, batch, passes > 1) for batch in held]
        if self._must_count:  # before any backward pass, so fp16 sees a plain batch's scale
            own = [
                (
                    self._setup.count(loaded, len(positions[number])),
                    [d.text for d in loaded.damaged],
                )
                for number, loaded in zip(numbers, held, strict=True)
            ]
            everyone = in_order(itertools.chain(*self._group.gather(own)), shares)
            counts = [count for count, _ in everyone]
            self.damaged = [name for _, names in everyone for name in names]
        self.targets, self._total = counts, math.fsum(counts) or 1
        return [*map(self._microbatch, numbers, fetches)]

    def take_again(self, number: int) -> Microbatch:
        """Any worker's microbatch of the step that was taken last, fetched anew in this process."""
        request = self._request(self._step, number)
        return self._microbatch(number, lambda: self._on_device(self._setup.data.train[request]))

    def with_targets(self) -> list[list[int]]:
        """For each worker, its microbatches that are computed in the step that was taken last."""
        return [[n for n in share if self.targets[n]] for share in self.shares]

    def _request(self, step: int, number: int) -> BatchRequest:
        key = (self._setup.settings.seed, "data", step, number)
        return BatchRequest(key, self._setup.data.order.microbatch(step, number))

    def _microbatch(self, number: int, fetch: Callable[[], Any]) -> Microbatch:
        return Microbatch(number, self.targets[number], self.targets[number] / self._total, fetch)

    def _next(self) -> Loaded:
        self._group.clock.enter(Activity.FETCH)
        return self._read_ahead.pop() if self._read_ahead else next(self._batches)

    def _next_on_device(self) -> Any:
        return to_device(self._next().batch, self._setup.device)

    def _on_device(self, loaded: Loaded, as_copy: bool = False) -> Any:
        batch = copy.deepcopy(loaded.batch) if as_copy else loaded.batch
        return to_device(batch, self._setup.device)

    def read_ahead(self, step: int) -> None:
        """Fetch the first microbatch of the coming `step`, while the GPU is still busy."""
        # An earlier phase may have done so, and a short batch may leave this worker none.
        if (
            self._read_ahead
            or step in self.steps_to_skip
            or not self.cut(step)[1][self._group.rank]
        ):
            return
        self._group.clock.enter(Activity.FETCH)
        self._setup.recipe.step = step  # what `collate` would see after a resume
        try:
            self._read_ahead += itertools.islice(self._batches, 1)  # nothing, at the end of a stage
        finally:
            self._setup.recipe.step = step - 1
