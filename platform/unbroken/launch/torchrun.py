"""`--local` under torchrun: the processes become the workers of one run.

Rank 0 plans the run and owns its folder, as a driver does on Ray. It sends the job to the others.
"""

import contextlib
import itertools
import os
import pickle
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
_JOINING_SECONDS, _LEAVING_SECONDS = 300.0, 120.0
_calls = itertools.count()  # a script may train several runs in turn


def torchrun_size() -> int:
    """How many processes torchrun has started, or 1 without it."""
    return int(os.environ.get("WORLD_SIZE", 1)) if dist.is_torchelastic_launched() else 1


class Torchrun:
    def __init__(self) -> None:
        store, self.rank, self.size = next(dist.rendezvous("env://", timeout=_TIMEOUT))
        # torchrun keeps its store when it restarts the processes, with the keys of the old ones.
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = dist.PrefixStore(f"unbroken/{restarts}/{next(_calls)}", store)
        self.has_sent = False

    @classmethod
    def join(cls, run_dir: str) -> Self | None:
        """None without torchrun, if each process names a run of its own, or if one trains none."""
        if torchrun_size() == 1:
            return None
        group = cls()
        group._store.set(f"run_dir/{group.rank}", run_dir or "-")
        keys, is_together = [f"run_dir/{rank}" for rank in range(group.size)], False
        with contextlib.suppress(RuntimeError):
            group._store.wait(keys, timedelta(seconds=_JOINING_SECONDS))
            is_together = len(set(map(group._store.get, keys))) < group.size
        # The first to decide does so for all, or one that comes late would wait for the others.
        verdict = group._store.compare_set("together", "", str(is_together))
        return group if verdict == b"True" else None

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
            if not self.has_sent:
                is_ours = isinstance(error, UnbrokenError)
                self.send(error if is_ours else UnbrokenError(f"Rank 0 has failed: {error!r}"))
            raise

    @contextlib.contextmanager
    def leaving(self) -> Iterator[None]:
        """The first process to exit with a status makes torchrun end all, so rank 0 goes first."""
        if self.rank:
            with contextlib.suppress(RuntimeError):
                self._store.wait(["left"], timedelta(seconds=_LEAVING_SECONDS))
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
