"""A mailbox between the driver and its workers or trials.

Ray Train's own `report` is a barrier, and it has no way to ask workers to stop. The `Relay` actor
carries events to the driver, and work and stop requests back, outside the training step. It dies
with the driver. This module imports Ray late, for --local, and never torch, for the controller.
"""

import contextlib
import dataclasses
import io
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from unbroken.credentials import redacted
from unbroken.launch.signals import StopFlag
from unbroken.monitoring.activity import ActivityClock, Reading
from unbroken.monitoring.events import Event, Info, Outcome, Started, Stepped, Stop

# Each post takes CPU from training, and all go to one actor. So ranks above 0 post less often:
# they have no progress to show, and they also learn of a stop from rank 0 in every step.
_POST_SECONDS = 0.3
_QUIET_POST_SECONDS = 1.0
WORKERS = "workers"  # as the recipient of an order


@dataclass(frozen=True)
class Failure:
    """An error that a restart would only repeat."""

    text: str
    is_bad_input: bool


@dataclass(frozen=True)
class Restarting:
    cause: str


@dataclass(frozen=True)
class Heartbeat:
    """Comes with every post, as a sign of life."""

    node: str  # for people
    node_id: str
    pid: int
    actor: Any
    reading: Reading | None = None
    has_ended: bool = False


Message = Event | Outcome | Failure | Restarting


def node_name(hostname: str, node_id: str) -> str:
    """With a part of Ray's id, since one machine or pod name can serve several nodes."""
    return f"{hostname} (node {node_id[:8]})"


class Mail(NamedTuple):
    messages: list[tuple[int, Message]]  # with their senders
    heartbeats: dict[int, Heartbeat]


class Relay:
    def __init__(self) -> None:
        self._messages: list[tuple[int, Message]] = []
        self._heartbeats: dict[int, Heartbeat] = {}  # only the newest of each sender
        self._stop: Stop | None = None
        self._last_step: int | None = None
        self._orders: dict[object, Any] = {}

    def post(
        self, sender: int, messages: list[Message], heartbeat: Heartbeat | None = None
    ) -> Stop | None:
        """Called by a worker or a trial. Stores its messages, and returns any stop request."""
        self._messages += [(sender, message) for message in messages]
        if heartbeat:
            self._heartbeats[sender] = heartbeat
        for message in messages:
            if isinstance(message, Started | Stepped):
                self._last_step = message.step
        return self._stop

    def order(self, recipient: object, work: Any) -> None:
        """Called by the driver. Leaves work for those who wait for it. None withdraws it."""
        self._orders[recipient] = work

    def ordered(self, recipient: object) -> Any:
        return self._orders.get(recipient)

    def take_last_step(self) -> int | None:
        """Called by the controller. The last step reported by the workers that just failed."""
        step, self._last_step = self._last_step, None
        return step

    def collect(self, stop: Stop | None) -> Mail:
        """Called by the driver. Stores its stop request, and hands over the messages."""
        self._stop = stop
        mail = Mail(self._messages, self._heartbeats)
        self._messages, self._heartbeats = [], {}
        return mail


def start_relay() -> Any:
    """Start the actor on the driver's node, so that it survives the loss of any other node."""
    import ray

    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    options = {"num_cpus": 0, "label_selector": here, "scheduling_strategy": "DEFAULT"}
    return ray.remote(**options)(Relay).remote()  # type: ignore[call-overload]


process_stop_flag = StopFlag()  # of this process, if it is a worker or a sweep's trial


class RelayClient:
    """A worker's or trial's client of the relay. A thread posts, so that no step waits for Ray."""

    def __init__(
        self,
        relay: Any,
        sender: int,
        also_watch: Callable[[], Stop | None],
        quiet: bool = False,
        clock: ActivityClock | None = None,
    ) -> None:
        import ray

        context = ray.get_runtime_context()
        self.node = node_name(socket.gethostname(), node_id := context.get_node_id())
        self._heartbeat = Heartbeat(self.node, node_id, os.getpid(), context.current_actor)
        self._clock = clock
        self._period = _QUIET_POST_SECONDS if quiet else _POST_SECONDS
        self._relay = relay
        self._sender = sender
        self._also_watch = also_watch
        self._outbox: list[Message] = []
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self.driver_stop: Stop | None = None

    def send(self, message: Message) -> None:
        with self._lock:
            if self._outbox and isinstance(message, Stepped) and type(self._outbox[-1]) is Stepped:
                self._outbox.pop()  # only the newest step is worth showing
            self._outbox.append(message)

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        self._post()
        thread = threading.Thread(target=self._keep_posting, daemon=True, name="unbroken-relay")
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
        while not self._closing.wait(self._period):
            self._post()

    def _post(self) -> None:
        import ray

        with self._lock:
            messages, self._outbox = self._outbox, []
        reading, has_ended = self._clock.read() if self._clock else None, self._closing.is_set()
        heartbeat = dataclasses.replace(self._heartbeat, reading=reading, has_ended=has_ended)
        try:
            self.driver_stop = ray.get(self._relay.post.remote(self._sender, messages, heartbeat))
        except ray.exceptions.RayError:
            self.driver_stop = Stop("the driver is gone")
        if stop := self.driver_stop or self._also_watch():
            process_stop_flag.request(stop)


class _Echo(io.TextIOBase):
    """A stream that also sends each line to the driver, since Ray's log_to_driver is off."""

    def __init__(self, stream: Any, client: RelayClient) -> None:
        self._stream = stream
        self._client = client
        self._pid = os.getpid()
        self._line = ""

    def write(self, text: str) -> int:
        text = redacted(text)  # Ray keeps a worker's output in files
        if os.getpid() == self._pid:  # a forked loader worker has no relay client
            *lines, self._line = (self._line + text).split("\n")
            self._line = self._line.rpartition("\r")[2]
            for line in lines:
                self._client.send(Info(line))
        return self._stream.write(text)

    def flush(self) -> None:
        self._stream.flush()

    def fileno(self) -> int:
        return self._stream.fileno()
