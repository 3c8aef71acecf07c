"""Prefetching batches in DataLoader's worker processes, and replacing those that die."""

import collections
import contextlib
import gc
import os
import signal
import sys
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from multiprocessing.connection import wait
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader, Dataset

from unbroken import torch_private
from unbroken.datasets.handover import Parcel, Slot, Slots, packed
from unbroken.errors import UnbrokenError
from unbroken.monitoring.events import EventSink, Warned
from unbroken.runtime.heap import keep_freed_memory
from unbroken.wording import listed

if TYPE_CHECKING:
    from unbroken.datasets.batches import BatchRequest

BATCHES_AHEAD = 2  # for each worker
_MOST_DEATHS = 3  # over the same few batches
_DYING_SECONDS = 0.5  # a worker's pipes can fail just before its death shows


def prefetched(
    batches: Dataset[Any],
    requests: Iterable["BatchRequest"],
    processes: int,
    pin: bool,
    report: EventSink,
) -> Iterator[Any]:
    """A batch depends on its request alone, so new workers can redo whatever was under way."""
    requests = iter(requests)
    pending: collections.deque[BatchRequest] = collections.deque()

    def new_requests() -> Iterator["BatchRequest"]:
        for request in requests:
            pending.append(request)
            yield request

    def load(
        requests: Iterable["BatchRequest"], **options: Any
    ) -> Generator[Any, None, str | None]:
        """Returns how a worker died, if one did."""
        # DataLoader sends out a further request just before it gives a batch.
        slots = Slots(options["num_workers"] * options["prefetch_factor"] + 1)
        jobs = ((request, slots.take()) for request in requests)
        loader = _start(batches, jobs, pin_memory=pin, **options)
        try:
            for batch in loader:
                if isinstance(batch, UnbrokenError):
                    raise batch
                loaded = batch.opened() if isinstance(batch, Parcel) else batch
                pending.popleft()
                yield loaded
        except UnbrokenError:
            raise
        except Exception:
            if not (death := _describe_death(torch_private.loader_processes(loader))):
                raise
            return death
        finally:
            torch_private.shut_down(loader)
            for worker in torch_private.loader_processes(loader):
                worker.kill()  # a frozen one ignores the shutdown
        return None

    while death := (
        yield from load(new_requests(), num_workers=processes, prefetch_factor=BATCHES_AHEAD)
    ):
        report(Warned(f"{death}. New ones take over, and no batch changes."))
        # One at a time, so that a death now shows which batch causes it.
        deaths = 1
        while death := (yield from load(list(pending), num_workers=1, prefetch_factor=1)):
            if (deaths := deaths + 1) == _MOST_DEATHS:
                raise UnbrokenError(
                    f"{death}, {deaths} times, last while it loaded the examples "
                    f"{listed(pending[0].indices)}. One of them may crash a decoder, or memory may "
                    "be short. With loader_workers=0, the fault shows in the training process."
                )


class _Packed(Dataset[Any]):
    """Our errors are returned as values, since DataLoader would bury them in a traceback."""

    def __init__(self, batches: Dataset[Any]) -> None:
        self._batches = batches

    def __getitem__(self, job: tuple["BatchRequest", Slot | None]) -> Any:
        request, slot = job
        try:
            return packed(self._batches[request], slot)
        except UnbrokenError as error:
            return error


def _start(batches: Dataset[Any], requests: Iterable[Any], **options: Any) -> Any:
    unstarted = DataLoader(
        _Packed(batches),
        sampler=requests,
        batch_size=None,
        collate_fn=_unchanged,
        worker_init_fn=_prepare_worker,
        multiprocessing_context="fork" if sys.platform == "linux" else None,
        generator=torch.Generator(),  # otherwise DataLoader draws from the global generator
        **options,
    )
    with _without_garbage_collection():
        loader: Any = iter(unstarted)
    torch_private.stop_watching_processes(loader)  # or a death could interrupt an update
    return loader


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A process that is forked meanwhile collects nothing until `_prepare_worker` lets it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _describe_death(workers: Sequence[Any]) -> str | None:
    ended = wait([worker.sentinel for worker in workers], _DYING_SECONDS)
    for worker in (worker for worker in workers if worker.sentinel in ended):
        worker.join()
        if code := worker.exitcode:
            how = f"status {code}" if code > 0 else signal.Signals(-code).name
            return f"A loader worker ended with {how}"
    return None


def _unchanged(batch: Any) -> Any:
    return batch


def _prepare_worker(_: int) -> None:
    gc.freeze()  # the parent's garbage may hold CUDA objects, and freeing one aborts a fork
    gc.enable()
    keep_freed_memory()  # or each batch's examples would be page-faulted in anew
    _ignore_outside_signals()


def _ignore_outside_signals() -> None:
    """Terminals and SLURM signal every process, but the parent needs batches until it has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    if sys.platform != "linux":
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def exit_on_sigterm_from_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            continue
        os._exit(0)

    threading.Thread(target=exit_on_sigterm_from_parent, daemon=True).start()
