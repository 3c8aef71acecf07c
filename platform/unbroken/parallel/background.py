"""Running collectives one after another, while the training thread goes on computing."""

import contextlib
import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

Job = Callable[[], None]


class BackgroundThread:
    """For gloo, whose collectives block their caller."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        self._unfinished = 0
        # An executor would be joined at exit, though its job may wait for a lost worker.
        queues = (self._jobs, self._results)
        threading.Thread(target=_work, args=queues, daemon=True, name="unbroken-exchange").start()
        weakref.finalize(self, self._jobs.put, None)

    def submit(self, job: Job) -> None:
        self._unfinished += 1
        self._jobs.put(job)

    def wait(self) -> None:
        """Until all jobs are done. After one has failed no other runs, and this raises."""
        while self._unfinished:
            self._unfinished -= 1
            if error := self._results.get():
                raise error

    def abandon(self) -> None:
        """Let the jobs' tensors be dropped. A job that still runs holds on to its own."""


def _work(
    jobs: queue.SimpleQueue[Job | None], results: queue.SimpleQueue[Exception | None]
) -> None:
    error = None
    while job := jobs.get():
        error = error or _failure_of(job)
        del job  # and its tensors
        results.put(error)


class BackgroundStream:
    """For NCCL, whose collectives only queue kernels. It has BackgroundThread's methods."""

    def __init__(self, device: torch.device) -> None:
        self._streams = torch.get_device_module(device)
        self._stream = self._streams.Stream(priority=-1)  # ahead of the backward pass's kernels
        self._error: Exception | None = None

    def submit(self, job: Job) -> None:
        self._stream.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._stream):
            self._error = self._error or _failure_of(job)

    def wait(self) -> None:
        """Only the current stream waits. A failed kernel shows at the host's next sync."""
        self.abandon()
        if self._error:
            raise self._error

    def abandon(self) -> None:
        self._streams.current_stream().wait_stream(self._stream)


@contextlib.contextmanager
def on_stream(stream: Any, device: torch.device) -> Iterator[None]:
    """Queue kernels on another stream, in order with those of the current one."""
    streams = torch.get_device_module(device)
    outer = streams.current_stream()
    stream.wait_stream(outer)
    with streams.stream(stream):
        yield
    outer.wait_stream(stream)


def _failure_of(job: Job) -> Exception | None:
    """Raised inside the recipe's backward pass, it would look like the recipe's fault."""
    try:
        job()
    except Exception as error:  # noqa: BLE001
        return error
    return None
