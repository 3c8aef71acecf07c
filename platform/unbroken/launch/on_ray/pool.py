"""Sharing independent tasks among Ray actors, and giving a dead actor's task to a new one."""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import cloudpickle

from unbroken.determinism.numerics import local_device
from unbroken.errors import UnbrokenError, explain
from unbroken.launch.on_ray.shipping import enter_users_environment, scripts_code
from unbroken.launch.tasks import StartWorker
from unbroken.monitoring.events import Event, EventSink, Warned
from unbroken.recipes.code import Code
from unbroken.recipes.importer import use

_MOST_DEATHS = 3  # on one task
_LEAD = 8  # tasks for each actor that may be done ahead of the oldest one, whose results must wait
_START = -1  # in place of a task's number: an actor gets no task until it has started

_Answer = tuple[Any, list[Event]]


class _Actor:
    """Each call returns a result, and the events that the work has reported meanwhile."""

    def start(
        self, work: tuple[bytes, Code, str], working_directory: str, has_gpu: bool
    ) -> _Answer:
        pickled, code, folder = work
        enter_users_environment(working_directory)
        use(code, folder)  # first, since the work may be the user's
        self._events: list[Event] = []
        self._stack = contextlib.ExitStack()  # never closed, as it ends with the process
        with _explained():
            start: StartWorker = cloudpickle.loads(pickled)
            worker = start(local_device(has_gpu), self._events.append)
            self._do_task = self._stack.enter_context(worker)
        return self._answer(None)

    def call(self, task: Any) -> _Answer:
        with _explained():
            return self._answer(self._do_task(task))

    def _answer(self, result: Any) -> _Answer:
        events = self._events.copy()
        self._events.clear()
        return result, events


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except UnbrokenError:
        raise
    except Exception as error:  # noqa: BLE001 (the user's code may raise anything)
        raise UnbrokenError(f"A worker failed:\n{explain(error)}") from None


class ActorPool:
    def __init__(
        self, pickled: bytes, count: int, resources: dict[str, float], report: EventSink
    ) -> None:
        import ray

        self._work, self._count, self._report = ray.put((pickled, *scripts_code())), count, report
        rest = dict(resources)
        self._new_actor: Any = ray.remote(_Actor).options(
            num_cpus=rest.pop("CPU"),
            num_gpus=rest.pop("GPU", 0),
            resources=rest,
            scheduling_strategy="DEFAULT",  # not in the placement group of a sweep's trial
        )
        self._loads: dict[Any, int] = {}  # by actor, the calls that it has yet to answer
        self._started: set[Any] = set()
        self._busy: dict[Any, tuple[Any, int]] = {}  # by call, the actor and its task's number
        self._has_gpu = "GPU" in resources
        self._reported: set[Event] = set()  # every actor may have the same to say

    def map(self, tasks: Sequence[Any]) -> Iterator[Any]:
        import ray

        fresh = iter(range(len(tasks)))
        waiting = collections.deque(itertools.islice(fresh, _LEAD * self._count))
        results: dict[int, Any] = {}
        deaths: collections.Counter[int] = collections.Counter()
        for oldest in range(len(tasks)):
            while oldest not in results:
                self._start_actors(min(self._count, len(tasks) - oldest - len(results)))
                self._hand_out(tasks, waiting)
                (call,), _ = ray.wait(list(self._busy))
                actor, number = self._busy.pop(call)
                try:
                    result, events = ray.get(call)
                except ray.exceptions.RayTaskError as error:
                    raise error.cause from None
                except ray.exceptions.RayError as error:
                    lost = sorted([number, *self._drop(actor)])
                    deaths[lost[0]] += 1
                    if deaths[lost[0]] >= _MOST_DEATHS * (self._count if number == _START else 1):
                        raise UnbrokenError(f"Workers keep dying, the last so: {error}") from None
                    self._report(Warned("A worker was lost. A new one takes over its work."))
                    waiting.extendleft(each for each in reversed(lost) if each != _START)
                    continue
                self._loads[actor] -= 1
                self._started.add(actor)
                self._report_new(events)
                if number != _START:
                    results[number] = result
            waiting.extend(itertools.islice(fresh, 1))
            self._hand_out(tasks, waiting)  # so that no actor waits while the result is written
            yield results.pop(oldest)

    def _hand_out(self, tasks: Sequence[Any], waiting: collections.deque[int]) -> None:
        """An actor gets its next task in advance, except for the last, which go to the idle."""
        while waiting and self._started:
            actor = min(self._started, key=self._loads.__getitem__)
            if self._loads[actor] > (len(waiting) > self._count):
                return
            number = waiting.popleft()
            self._busy[actor.call.remote(tasks[number])] = actor, number
            self._loads[actor] += 1

    def _drop(self, actor: Any) -> list[int]:
        """Returns the numbers of the tasks that it still had."""
        import ray

        ray.kill(actor)
        del self._loads[actor]
        self._started.discard(actor)
        calls = [call for call, (owner, _) in self._busy.items() if owner is actor]
        return [self._busy.pop(call)[1] for call in calls]

    def _start_actors(self, count: int) -> None:
        while len(self._loads) < count:
            actor = self._new_actor.remote()
            call = actor.start.remote(self._work, str(Path.cwd()), self._has_gpu)
            self._busy[call], self._loads[actor] = (actor, _START), 1

    def _report_new(self, events: list[Event]) -> None:
        for event in events:
            if event not in self._reported:
                self._reported.add(event)
                self._report(event)

    def close(self) -> None:
        for actor in list(self._loads):
            self._drop(actor)
