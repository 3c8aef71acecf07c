"""The workers of one run, and the collectives that they use."""

import contextlib
import functools
import pickle
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from unbroken import torch_private
from unbroken.errors import NoContactError, WorkerLostError
from unbroken.monitoring.activity import Activity, ActivityClock
from unbroken.parallel.background import BackgroundStream, BackgroundThread
from unbroken.parallel.piggyback import Piggyback
from unbroken.parallel.shared_memory import SharedMemory
from unbroken.parallel.tree_exchange import Owned, TreeExchange, all_gather_single

T = TypeVar("T")

_LENGTH_BYTES = 8  # a packed message starts with its length
_POLL = timedelta(seconds=0.25)
_GRADIENTS = "unbroken_gradients"  # describes the process group that only gradients use
_HINTS = {
    "nccl": "NCCL_DEBUG=INFO shows more.",
    "gloo": "GLOO_SOCKET_IFNAME names the network interface that it uses.",
}


class WorkerGroup:
    """Every worker must make the same calls in the same order. A group of one sends nothing."""

    def __init__(
        self,
        rank: int,
        size: int,
        device: torch.device,
        process_group: Any = None,
        clock: ActivityClock | None = None,
    ) -> None:
        self.rank = rank
        self.size = size
        self.device = device
        self._process_group = process_group
        self.clock = clock or ActivityClock()
        self.recipe_communicates = False  # whether any loss has been seen to call a collective
        self.has_gpus = device.type == "cuda"  # NCCL and gloo are fast at different collectives
        self.before_gather: Callable[[], None] | None = None  # see `Requests.serving`
        self.piggyback = Piggyback()
        self._own_collectives = 0
        self._host_channel: Any = None  # a gloo group of all workers, once connected
        self._message_size = 256
        # Until `connect` has learned the nodes, each worker is taken to have its own.
        self._exchange = TreeExchange(rank, [*map(str, range(size))], process_group, self.has_gpus)
        self._background_exchange = self._exchange

    @classmethod
    def single(cls, device: torch.device) -> Self:
        return cls(0, 1, device)

    def go_on_alone(self) -> None:
        """Become a group of one, after another worker was lost."""
        self.rank, self.size = 0, 1

    @contextlib.contextmanager
    def exchanging(self) -> Iterator[None]:
        """Wrap collectives, and the wait for their results. A failure is a WorkerLostError."""
        before, begun = self.clock.activity, self._collectives()
        self.clock.enter(Activity.EXCHANGE)
        try:
            yield
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise  # these are this worker's own faults
        except RuntimeError as error:
            raise WorkerLostError(f"Lost contact with another worker: {error}") from error
        finally:
            self._own_collectives += self._collectives() - begun
        if self.clock.is_cut_off:  # an aborted NCCL collective raises nothing, and returns rubbish
            raise WorkerLostError("Lost contact with another worker.")
        self.clock.enter(before)

    def recipes_collectives(self) -> int:
        """How many collectives others than this class have begun, in any of torch's groups."""
        return self._collectives() - self._own_collectives

    def _collectives(self) -> int:
        if self.size == 1:
            return 0
        counting = (
            group for group in torch_private.process_groups() if group.name() in ("gloo", "nccl")
        )
        shared = (group for group in counting if group.group_desc != _GRADIENTS)
        return sum(map(torch_private.collectives_begun, shared))

    def connect(self, node: str) -> list[str]:
        """Learn the name of each worker's node. Do so before loading data, as NCCL now connects."""
        if self.size == 1:
            return [node]
        with _as_first_contact(dist.get_backend(self._process_group)):
            nodes = self.gather(node)
            with self.exchanging():
                for_gradients = _gradients_process_group(self.device)
                for process_group in (self._process_group, for_gradients) if self.has_gpus else ():
                    self._open_connections(process_group)
        with _as_first_contact("gloo"):
            with self.exchanging():
                self._host_channel = _host_channel(dist.group.WORLD, self.device)
            self._exchange = self._exchange_among(nodes, self._process_group)
            self._background_exchange = self._exchange_among(nodes, for_gradients)
        return nodes

    def _open_connections(self, process_group: Any) -> None:
        """NCCL allocates at a collective's first use, when torch's cache may hold all memory."""
        rows = torch.zeros(self.size, device=self.device)
        dist.all_reduce(rows, group=process_group)
        dist.all_to_all_single(rows, rows.clone(), group=process_group)

    def _exchange_among(self, nodes: list[str], process_group: Any) -> TreeExchange:
        may_share = not self.has_gpus and len(set(nodes)) == 1
        shared = SharedMemory.open(self.rank, self.size, self.gather) if may_share else None
        return TreeExchange(self.rank, nodes, process_group, self.has_gpus, shared)

    def gather(self, message: T) -> list[T]:
        """Every worker's message, by rank. It takes a second collective only for a long message."""
        if self.size == 1:
            return [message]
        if self.before_gather:
            self.before_gather()
        slots = self._gather_on_host(_pack(message, self._message_size))
        while (everyone := _unpack(slots)) is None:
            needed = _size_needed(slots)
            slots = self._gather_on_host(_pack(message, needed))
            self._message_size = min(2 * needed, 4096)
        return everyone

    def gather_numbers(self, mine: Sequence[int]) -> list[list[int]]:
        """Every worker's, by rank. Each must bring as many."""
        if self.size == 1:
            return [list(mine)]
        return self._gather_on_host(torch.tensor(mine, device="cpu")).tolist()

    def _gather_on_host(self, mine: Tensor) -> Tensor:
        """A row for each rank. In a connected group, the host does not wait for its GPU."""
        rows = mine.repeat(self.size, 1)
        with self.exchanging():
            if self._exchange.shares_memory:
                self._exchange.all_gather(rows)
            elif self._host_channel:  # gloo's all-gather would take a hop for each worker
                channel = self._host_channel
                self._wait(dist.all_to_all_single(rows, rows.clone(), group=channel, async_op=True))
            else:
                rows = rows.to(self.device)
                all_gather_single(rows.view(-1), mine.to(self.device), self._process_group)
            return rows.cpu()

    def _wait(self, work: Any) -> None:
        """Aborting NCCL frees a survivor from a node that has vanished. gloo has no such abort."""
        while not (self.clock.is_cut_off or work.is_completed()):
            with contextlib.suppress(RuntimeError):  # which is how it says that the time is up
                work.wait(_POLL)
        if not self.clock.is_cut_off:
            work.wait()

    def gather_on_device(self, mine: Tensor) -> Tensor:
        """Every worker's tensor, stacked by rank. The host does not wait for the result."""
        rows = mine.repeat(self.size, *[1] * mine.ndim)
        self.all_gather_rows(rows.view(self.size, -1))
        return rows

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite `tensors` with rank 0's."""
        if self.size == 1 or not tensors:
            return
        as_bytes = [t.detach().contiguous().view(-1).view(torch.uint8) for t in tensors]
        packed = torch.cat(as_bytes)
        with self.exchanging():
            dist.broadcast(packed, group=self._process_group, group_src=0)
        if self.rank:
            parts = packed.split([len(part) for part in as_bytes])
            for tensor, part in zip(tensors, parts, strict=True):
                tensor.detach().copy_(part.clone().view(tensor.dtype).view(tensor.shape))

    def from_rank_0(self, value: T) -> T:
        """Rank 0's `value`, on every worker. Unlike a gathered message, it may be large."""
        if self.size == 1:
            return value
        data = bytearray(b"" if self.rank else pickle.dumps(value))
        length = self.gather(len(data))[0]
        sent = torch.frombuffer(data or bytearray(length), dtype=torch.uint8).to(self.device)
        with self.exchanging():
            dist.broadcast(sent, group=self._process_group, group_src=0)
            received = sent.cpu()
        return pickle.loads(received.numpy().data) if self.rank else value

    def finish_tree(self, owned: Owned, mine: Sequence[Tensor], out: Tensor) -> None:
        """Finish a TreeSum that is spread over the workers. Each gets the total in `out`.

        `owned` lists each worker's subtrees, and `mine` holds this worker's sums of them. All are
        flat tensors whose length the group's size divides. `out` may be one of `mine`.
        """
        with self.exchanging():
            self._exchange.all_reduce(owned, mine, out)

    def start_finishing_tree(self, owned: Owned, mine: Sequence[Tensor], out: Tensor) -> None:
        """As `finish_tree`, but done only after `background.wait()`, inside `exchanging()`.

        Other collectives may be called before that only in a group that has been connected.
        """
        exchange = self._background_exchange
        self.background.submit(lambda: exchange.all_reduce(owned, mine, out))

    def scatter_sums(
        self, owned: Owned, mine: Sequence[Tensor], like: Tensor
    ) -> dict[range, Tensor]:
        """A reduce-scatter that stops short of the root: this worker's row of each subtree.

        `owned` lists each worker's subtrees, which may leave gaps. `mine` holds this worker's sums
        of them. Each is flat, as long as `like`, and has a row for each rank. Siblings come back
        joined, and in order. The caller may keep the rows, and add into them.
        """
        with self.exchanging():
            rows = self._exchange.reduce_scatter(owned, mine, like)
        return {subtree: row.clone() for subtree, row in rows.items()}

    def all_gather_rows(self, rows: Tensor) -> None:
        """`rows` has one for each rank. Fill in those of the other workers."""
        if self.size > 1:
            with self.exchanging():
                self._exchange.all_gather(rows)

    @functools.cached_property
    def background(self) -> BackgroundThread | BackgroundStream:
        return BackgroundStream(self.device) if self.has_gpus else BackgroundThread()


@contextlib.contextmanager
def _as_first_contact(backend: str) -> Iterator[None]:
    try:
        yield
    except WorkerLostError as error:
        lines = f"The first collective over {backend} failed.", error.__cause__, _HINTS.get(backend)
        raise NoContactError("\n".join(map(str, filter(None, lines)))) from error


def _gradients_process_group(device: torch.device) -> Any:
    """A second group of all workers, made once in a process.

    Buckets leave at moments that differ from worker to worker. In a shared group, one could be
    paired with a collective that the recipe calls in its backward pass.
    """
    for group in torch_private.process_groups():
        if group.group_desc == _GRADIENTS:
            return group
    # A new group would get torch's default, which a long evaluation on rank 0 can exceed.
    timeout = torch_private.timeout_of(dist.group.WORLD, device)
    return dist.new_group(timeout=timeout, group_desc=_GRADIENTS)


@functools.lru_cache(maxsize=1)
def _host_channel(world: Any, device: torch.device) -> Any:
    """A gloo group of all workers."""
    if world.name() == "gloo":
        return world
    return dist.new_group(backend="gloo", timeout=torch_private.timeout_of(world, device))


def _pack(message: object, size: int) -> Tensor:
    """A small Python value as exactly `size` bytes. A longer one is cut short."""
    data = pickle.dumps(message)
    framed = len(data).to_bytes(_LENGTH_BYTES, "little") + data
    return torch.frombuffer(bytearray(framed[:size].ljust(size, b"\0")), dtype=torch.uint8)


def _unpack(slots: Tensor) -> list[Any] | None:
    """A message from each row, or None if any was cut short."""
    rows = [row.tobytes() for row in slots.numpy()]
    if not all(_size(row) <= len(row) for row in rows):
        return None
    return [pickle.loads(row[_LENGTH_BYTES:]) for row in rows]


def _size_needed(slots: Tensor) -> int:
    return max(_size(header.tobytes()) for header in slots[:, :_LENGTH_BYTES].numpy())


def _size(framed: bytes) -> int:
    return _LENGTH_BYTES + int.from_bytes(framed[:_LENGTH_BYTES], "little")
