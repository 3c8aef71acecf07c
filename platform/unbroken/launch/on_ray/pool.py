"""Sharing independent tasks among Ray actors, and giving a dead actor's task to a new one."""

import collections
import contextlib
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cloudpickle

from unbroken.errors import InputError, UnbrokenError, explain
from unbroken.launch.on_ray.capacity import Capacity, check_this_machine, embedded_cpus
from unbroken.launch.on_ray.connection import connect, will_embed
from unbroken.launch.on_ray.shipping import enter_users_environment
from unbroken.launch.options import LaunchOptions
from unbroken.monitoring.events import EventSink, Info, Warned

# Calls the function on each task, and yields the results as they come.
MapTasks = Callable[[Sequence[Any]], Iterator[Any]]

_MOST_DEATHS = 3  # on one task
_START = "start"  # in place of a task: an actor gets none until it has found a node


class _Actor:
    def start(self, pickled: bytes, working_directory: str) -> None:
        enter_users_environment(working_directory)  # first, since the function may be the user's
        self._function = _explained(cloudpickle.loads, pickled)

    def call(self, task: Any) -> Any:
        return _explained(self._function, task)


def _explained(function: Callable[[Any], Any], argument: Any) -> Any:
    try:
        return function(argument)
    except UnbrokenError:
        raise
    except Exception as error:  # noqa: BLE001 (the user's code may raise anything)
        raise UnbrokenError(f"A worker failed:\n{explain(error)}") from None


@contextlib.contextmanager
def worker_pool(
    function: Callable[[Any], Any], options: LaunchOptions, report: EventSink
) -> Iterator[MapTasks]:
    """Each worker gets one copy of `function`. By default, as many start as have room."""
    try:
        pickled = cloudpickle.dumps(function)
    except (TypeError, AttributeError, pickle.PicklingError) as error:
        raise InputError(
            f"The data or the function cannot be sent to workers: {error}. Pass a class, which "
            "each worker builds for itself, or local=True."
        ) from None
    wanted = options.workers
    if will_embed(options.address):
        check_this_machine(wanted.least if wanted else 1, options.hardware)
    cpus = embedded_cpus((wanted.most if wanted else 1) * (options.hardware.cpus or 1))
    script = getattr(sys.modules["__main__"], "__file__", None)
    with connect(options.address, script and str(Path(script).parent), cpus, report):
        capacity = Capacity.of_cluster()
        resources = capacity.worker_resources(options.hardware, threads=1)
        capacity.require(wanted.least if wanted else 1, resources)
        if reason := capacity.why_waiting(1, resources):
            report(Info(reason))
        count = wanted.most if wanted else max(capacity.room_now(resources), 1)
        with contextlib.closing(_Pool(pickled, count, resources, report)) as pool:
            yield pool.map


class _Pool:
    def __init__(
        self, pickled: bytes, count: int, resources: dict[str, float], report: EventSink
    ) -> None:
        import ray

        self._pickled, self._count, self._report = ray.put(pickled), count, report
        rest = dict(resources)
        self._new_actor: Any = ray.remote(_Actor).options(
            num_cpus=rest.pop("CPU"), num_gpus=rest.pop("GPU", 0), resources=rest
        )
        self._idle: list[Any] = []
        self._busy: dict[Any, tuple[Any, Any]] = {}  # by call, the actor and its task

    def map(self, tasks: Sequence[Any]) -> Iterator[Any]:
        import ray

        waiting, left = collections.deque(tasks), len(tasks)
        deaths: collections.Counter[Any] = collections.Counter()
        while left:
            while len(self._idle) + len(self._busy) < min(self._count, left):
                actor = self._new_actor.remote()
                self._busy[actor.start.remote(self._pickled, str(Path.cwd()))] = actor, _START
            while self._idle and waiting:
                actor, task = self._idle.pop(), waiting.popleft()
                self._busy[actor.call.remote(task)] = actor, task
            (call,), _ = ray.wait(list(self._busy))
            actor, task = self._busy.pop(call)
            try:
                result = ray.get(call)
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None
            except ray.exceptions.RayError as error:
                ray.kill(actor)
                deaths[task] += 1
                if deaths[task] >= _MOST_DEATHS * (self._count if task is _START else 1):
                    raise UnbrokenError(f"Workers keep dying, the last so: {error}") from None
                self._report(Warned("A worker was lost. A new one takes over its work."))
                waiting.extendleft([] if task is _START else [task])
                continue
            self._idle.append(actor)
            if task is not _START:
                left -= 1
                yield result

    def close(self) -> None:
        import ray

        for actor in (*self._idle, *(actor for actor, _ in self._busy.values())):
            ray.kill(actor)
