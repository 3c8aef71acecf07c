"""`--local` under torchrun: the processes become the workers of one run.

Rank 0 plans the run and owns its folder, as a driver does on Ray. It sends the job to the others.
"""

import contextlib
import itertools
import os
import pickle
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, Self

import cloudpickle
import torch
import torch.distributed as dist

from unbroken.determinism.numerics import local_device
from unbroken.errors import UnbrokenError
from unbroken.launch.options import COLLECTIVE_TIMEOUT_SECONDS

_TIMEOUT = timedelta(seconds=COLLECTIVE_TIMEOUT_SECONDS)
_JOINING_SECONDS, _POLL_SECONDS = 300.0, 0.02
_calls = itertools.count()  # a script may train several runs in turn


def torchrun_size() -> int:
    """How many processes torchrun has started, or 1 without it."""
    return int(os.environ.get("WORLD_SIZE", 1)) if dist.is_torchelastic_launched() else 1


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
        _cancel(dist.PrefixStore(f"meeting/{number - 1}", store))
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


def _cancel(meeting: dist.Store) -> None:
    """Fail the processes that still wait for an earlier rank 0, so that torchrun restarts them."""
    error = cloudpickle.dumps(UnbrokenError("Rank 0 has been restarted."))
    for key, value in (("message", error), ("left", "yes"), ("together", "True")):
        meeting.compare_set(key, "", value)


class Torchrun:
    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store, self.rank, self.size = store, rank, size
        self.has_sent = False

    @classmethod
    def join(cls, run_dir: str) -> Self | None:
        """None without torchrun, if each process names a run of its own, or if one trains none."""
        if torchrun_size() == 1:
            return None
        store, rank, size = next(dist.rendezvous("env://", timeout=_TIMEOUT))
        meeting = _meet(dist.PrefixStore(f"unbroken/{next(_calls)}", store), rank, size, run_dir)
        return None if meeting is None else cls(meeting, rank, size)

    def send(self, message: object) -> None:
        """From rank 0 to the others, once."""
        self._store.set("message", cloudpickle.dumps(message))
        self.has_sent = True

    def receive(self) -> Any:
        if isinstance(message := pickle.loads(self._store.get("message")), UnbrokenError):
            raise message
        return message

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """On rank 0. Until it has sent something, the others would wait for it."""
        try:
            yield
        except Exception as error:
            self._store.set("left", "yes")
            if not self.has_sent:
                is_ours = isinstance(error, UnbrokenError)
                self.send(error if is_ours else UnbrokenError(f"Rank 0 has failed: {error!r}"))
            raise

    @contextlib.contextmanager
    def leaving(self) -> Iterator[None]:
        """The first process to exit with a status makes torchrun end all, so rank 0 goes first."""
        if self.rank:
            with contextlib.suppress(RuntimeError):
                self._store.wait(["left"])
        try:
            yield
        finally:
            if not self.rank:
                self._store.set("left", "yes")

    @contextlib.contextmanager
    def connected(self, wants_gpu: bool | None) -> Iterator[torch.device]:
        """Yields this process's device. A process group that the script has made is used as is."""
        if (device := local_device(wants_gpu)).type == "cuda":
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        if dist.is_initialized():
            yield device
            return
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend, store=self._store, rank=self.rank, world_size=self.size, timeout=_TIMEOUT
        )
        yield device
        dist.destroy_process_group()  # not after an error, when it could wait for a lost process
