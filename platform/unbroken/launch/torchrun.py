"""The torchrun form of the launcher: torchrun's processes become the workers of one run.

Rank 0 plans the run and owns its folder, as the driver does on Ray. It sends the others two
messages through torchrun's store: the job, and then how the command ended.
"""

import contextlib
import itertools
import json
import os
import pickle
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any, Self, TypeVar

import cloudpickle
import torch
import torch.distributed as dist

from unbroken.credentials import MASK
from unbroken.errors import InputError, UnbrokenError
from unbroken.launch.local import LocalLauncher
from unbroken.launch.options import COLLECTIVE_TIMEOUT_SECONDS, LaunchOptions
from unbroken.launch.signals import StopFlag
from unbroken.launch.watchdog.in_process import run_watched
from unbroken.launch.worker_limit import how_to_grow, most_workers
from unbroken.monitoring.events import EventSink, Outcome
from unbroken.settings.config import Config
from unbroken.worker.job import Job, TrainingFunction, Worker

T = TypeVar("T")

_TIMEOUT = timedelta(seconds=COLLECTIVE_TIMEOUT_SECONDS)
_JOINING_SECONDS, _POLL_SECONDS = 300.0, 0.02
_calls = itertools.count()  # a script may train several runs in turn


def torchrun_size() -> int:
    """How many processes torchrun has started, or 1 without it."""
    return int(os.environ.get("WORLD_SIZE", 1)) if dist.is_torchelastic_launched() else 1


class TorchrunLauncher(LocalLauncher):
    """It trains one job on all ranks. A pool is rank 0 alone."""

    def __init__(self, options: LaunchOptions, meeting: dist.Store, rank: int, size: int) -> None:
        super().__init__(options)
        self._meeting, self.rank, self.size = meeting, rank, size

    @classmethod
    def join(cls, options: LaunchOptions, run_dir: str) -> Self | None:
        """None without torchrun, if each process names a run of its own, or if one trains none."""
        if torchrun_size() == 1:
            return None
        store, rank, size = next(dist.rendezvous("env://", timeout=_TIMEOUT))
        meeting = _meet(dist.PrefixStore(f"unbroken/{next(_calls)}", store), rank, size, run_dir)
        return None if meeting is None else cls(options, meeting, rank, size)

    def lead(self, command: Callable[[], T]) -> T:
        """On rank 0."""
        try:
            result = command()
        except BaseException as error:
            is_ours = isinstance(error, UnbrokenError | SystemExit)
            ending = error if is_ours else UnbrokenError(f"Rank 0 has failed: {error!r}")
            with contextlib.suppress(RuntimeError):  # the store may be what has failed
                _end(self._meeting, ending)
            raise
        _end(self._meeting, result)
        return result

    def follow(self, report: EventSink) -> Any:
        """On the other ranks. They wait for rank 0, since their exit could cut its save short."""
        stop_flag = StopFlag()
        with stop_flag.listening():
            if work := pickle.loads(self._meeting.get("job")):
                function, job = work
                with self._process_group() as device:
                    job = _with_secrets(job, device)
                    function(job, Worker(self.rank, self.size, device, report, stop_flag))
            ending = pickle.loads(self._meeting.get("ending"))
        if isinstance(ending, BaseException):
            raise ending
        return ending

    def train(
        self,
        function: TrainingFunction,
        job: Job,
        config: Config,
        report: EventSink,
        stop_flag: StopFlag,
    ) -> Outcome:
        settings = config.settings
        if self.size > (most := most_workers(job, config)):
            raise InputError(
                f"The run has microbatches={most}, so it cannot use torchrun's {self.size} "
                f"processes. Start at most {most}. {how_to_grow(job, config, self.size)}"
            )
        values = json.loads(json.dumps(job.values))  # which leaves the masks of its secrets
        work = function, replace(job, recipe=job.recipe.portable(), values=values)
        self._meeting.set("job", cloudpickle.dumps(work))
        with self._process_group() as device:
            job = _with_secrets(job, device)
            worker = Worker(0, self.size, device, report, stop_flag)
            restarts = 0  # torchrun does the restarting
            return run_watched(function, job, worker, stop_flag, settings.hang_timeout, restarts)

    @contextlib.contextmanager
    def _process_group(self) -> Iterator[torch.device]:
        """Yields this process's device. A process group that the script has made is used as is."""
        if (device := self._device()).type == "cuda":
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        if dist.is_initialized():
            yield device
            return
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend, store=self._meeting, rank=self.rank, world_size=self.size, timeout=_TIMEOUT
        )
        yield device
        dist.destroy_process_group()  # not after an error, when it could wait for a lost process


def _with_secrets(job: Job, device: torch.device) -> Job:
    """Rank 0's. They avoid the store, which anyone who reaches its port can read."""
    values = [job.values]
    if MASK in json.dumps(job.values):
        dist.broadcast_object_list(values, src=0, device=device)
    return replace(job, values=values[0])


def _meet(store: dist.Store, rank: int, size: int, run_dir: str) -> dist.Store | None:
    """A part of `store` that only the live processes share, or None if each is to train alone.

    torchrun keeps its store across restarts, with the keys of the old processes, and its count of
    restarts differs from node to node. So rank 0 opens a new meeting, and every other rank takes a
    new ticket and waits to be told that meeting's number. No old key can answer a new ticket.
    """
    patience = timedelta(seconds=_JOINING_SECONDS)
    if rank == 0:
        number = store.add("meetings", 1)
    else:
        ticket = f"ticket/{store.add('tickets', 1)}"
        try:
            store.wait([ticket], patience)
        except RuntimeError:
            return None
        number = int(store.get(ticket))
    meeting = dist.PrefixStore(f"meeting/{number}", store)
    meeting.set(f"run_dir/{rank}", run_dir or "-")
    is_together = False
    if rank == 0:
        # Ranks that still wait for the last rank 0 must fail, so that torchrun restarts them too.
        previous = dist.PrefixStore(f"meeting/{number - 1}", store)
        _end(previous, UnbrokenError("Rank 0 has been restarted."))
        run_dirs, answered = [f"run_dir/{each}" for each in range(size)], 0
        deadline = time.monotonic() + _JOINING_SECONDS
        while not (have_all_come := meeting.check(run_dirs)) and time.monotonic() < deadline:
            while answered < store.add("tickets", 0):
                answered += 1
                store.set(f"ticket/{answered}", str(number))
            time.sleep(_POLL_SECONDS)
        is_together = have_all_come and len(set(map(meeting.get, run_dirs))) < size
    else:
        with contextlib.suppress(RuntimeError):
            meeting.wait(["together"], patience)
    # The first to decide does so for all, or a process that gave up would be waited for.
    return meeting if meeting.compare_set("together", "", str(is_together)) == b"True" else None


def _end(meeting: dist.Store, ending: object) -> None:
    """Release the other ranks, wherever they wait, with rank 0's result or error."""
    messages = {"together": b"True", "job": pickle.dumps(None), "ending": cloudpickle.dumps(ending)}
    for key, message in messages.items():
        meeting.compare_set(key, "", message)  # unless it is set already
