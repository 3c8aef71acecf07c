"""A TorchTrainer worker: the training function, joined to Ray."""

import contextlib
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

import ray
import ray.train
import ray.train.torch
import torch
from ray.train.v2._internal.execution.context import get_train_context

from unbroken.errors import InputError, WorkerLostError, explain
from unbroken.events import Said, Stepped, Stop
from unbroken.launching.on_ray.embedded import restore_user_home
from unbroken.launching.on_ray.relay import Failure, Message
from unbroken.launching.signals import STOP_SIGNALS, StopSwitch
from unbroken.training.function import run_job
from unbroken.training.job import Job, Worker

_POST_SECONDS = 0.2
PREEMPTED = Stop("preemption", int(signal.SIGTERM))

_switch = StopSwitch()


class PermanentFailure(Exception):
    """Tells the controller not to restart. The driver has the details already."""


def prepare_process(working_directory: str) -> None:
    """Runs before the training function, on the main thread, where signals can be taken."""
    restore_user_home()
    with contextlib.suppress(OSError):  # another node need not have it
        os.chdir(working_directory)
    for number in STOP_SIGNALS:
        signal.signal(number, _switch.on_signal)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def train_on_worker(job: Job, relay: Any) -> None:
    context = ray.train.get_context()
    device = ray.train.torch.get_device() if torch.cuda.is_available() else torch.device("cpu")
    link = _Link(relay)
    worker = Worker(context.get_world_rank(), context.get_world_size(), device, link.send, _switch)
    with link.open():
        try:
            outcome = run_job(job, worker)
        except (WorkerLostError, torch.AcceleratorError):
            raise  # another worker or a GPU failed, so Ray restarts the group
        except (Exception, SystemExit) as error:  # noqa: BLE001
            link.send(Failure(explain(error), isinstance(error, InputError)))
            raise PermanentFailure from None
        if worker.rank == 0:
            link.send(outcome)


class _Link:
    """Talks to the relay from a thread of its own, so that no step waits for Ray."""

    def __init__(self, relay: Any) -> None:
        self._relay = relay
        self._outbox: list[Message] = []
        self._lock = threading.Lock()
        self._closing = threading.Event()

    def send(self, message: Message) -> None:
        with self._lock:
            if self._outbox and isinstance(message, Stepped) and type(self._outbox[-1]) is Stepped:
                self._outbox.pop()
            self._outbox.append(message)

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        self._post()
        thread = threading.Thread(target=self._keep_posting, daemon=True, name="unbroken-link")
        thread.start()
        try:
            with (
                contextlib.redirect_stdout(_Echo(sys.stdout, self)),
                contextlib.redirect_stderr(_Echo(sys.stderr, self)),
            ):
                yield
        finally:
            self._closing.set()
            thread.join()
            self._post()

    def _keep_posting(self) -> None:
        while not self._closing.wait(_POST_SECONDS):
            self._post()

    def _post(self) -> None:
        with self._lock:
            messages, self._outbox = self._outbox, []
        try:
            stop = ray.get(self._relay.post.remote(messages))
        except ray.exceptions.RayError:
            stop = Stop("the driver is gone")
        # Not ray.train.get_preemption_info(), which is a barrier. Our own vote does the agreeing.
        if get_train_context().preemption_context.preemption_info is not None:
            stop = stop or PREEMPTED
        if stop:
            _switch.request(stop)


class _Echo(io.TextIOBase):
    """Also sends to the driver what the recipe prints. Ray's own chatter stays in its log files."""

    def __init__(self, stream: Any, link: _Link) -> None:
        self._stream = stream
        self._link = link
        self._pid = os.getpid()
        self._line = ""

    def write(self, text: str) -> int:
        if os.getpid() == self._pid:  # a forked loader worker has no link
            *lines, self._line = (self._line + text).split("\n")
            self._line = self._line.rpartition("\r")[2]
            for line in lines:
                self._link.send(Said(line))
        return self._stream.write(text)

    def flush(self) -> None:
        self._stream.flush()

    def fileno(self) -> int:
        return self._stream.fileno()
