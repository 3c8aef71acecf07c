"""The bytes that pass between nodes in one exchange, as the kernel counts them on gloo's sockets.

The nodes are simulated: all workers run on this machine, and are told different node names.
"""

import contextlib
import socket
import struct
from collections.abc import Callable, Sequence

import psutil
import torch
import torch.distributed as dist
from torch import nn

from benchmarks.timing import print_row
from tests.support.processes import run_on_gloo
from unbroken.determinism.microbatches import share
from unbroken.determinism.randomness import CPU
from unbroken.parallel.gradients import GradientSum
from unbroken.parallel.group import WorkerGroup

# A letter names each rank's node. The number is that of the microbatches.
CLUSTERS = [
    ("aaaaaaaabbbbbbbb", 16),
    ("aaaabbbbccccdddd", 16),
    ("aaaabbbbcccc", 12),
    ("aaaabbbb", 32),
    ("aaaabbb", 7),
    ("aaaabbbb", 24),
    ("aaabbb", 6),
    ("abababab", 8),
]
_BYTES_RECEIVED = struct.Struct("128xQ")  # tcpi_bytes_received in Linux's struct tcp_info


def between_nodes(rounds: int = 1) -> None:
    """The counts do not vary, so one round is enough."""
    print("\nBytes that leave a node in an exchange of 4M weights, ÷ a hierarchical all-reduce\n")
    print_row("Node of each rank", "Microbatches", "Unbroken", "Without relays")
    print_row(*["---"] * 4)
    for nodes, microbatches in CLUSTERS * rounds:
        output = run_on_gloo(len(nodes), _print_ratios, nodes, microbatches)[0]
        print_row(nodes, str(microbatches), *output.split()[-2:])


def _print_ratios(nodes: str, microbatches: int) -> None:
    print(*(f"{ratio:.2f}" for ratio in ratios(nodes, microbatches, layer=2**20)))


def ratios(nodes: str, microbatches: int, layer: int) -> list[float]:
    """Call it on every worker. Our traffic over the baseline's, knowing the nodes and not."""
    weights = [nn.Parameter(torch.zeros(layer)) for _ in range(4)]
    baseline = between(nodes, _hierarchical_all_reduce(nodes, 4 * layer))
    names = (nodes[dist.get_rank()], str(dist.get_rank()))
    return [between(nodes, _ours(name, weights, microbatches)) / baseline for name in names]


def _ours(node: str, weights: Sequence[nn.Parameter], microbatches: int) -> Callable[[], object]:
    group = WorkerGroup(dist.get_rank(), dist.get_world_size(), CPU)
    group.connect(node)
    total = GradientSum(weights, group)
    shares = [share(microbatches, rank, group.size) for rank in range(group.size)]
    for microbatch in shares[group.rank]:
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        total.collect(microbatch)
    return lambda: (total.send(shares), total.finish(unused=()))


def _hierarchical_all_reduce(nodes: str, length: int) -> Callable[[], None]:
    """A reduce to each node's first worker, a ring all-reduce among those, and a broadcast."""
    members = [[r for r, own in enumerate(nodes) if own == node] for node in sorted(set(nodes))]
    local, _ = dist.new_subgroups_by_enumeration(members)
    firsts = dist.new_group([ranks[0] for ranks in members])
    gradients = torch.ones(length)

    def all_reduce() -> None:
        dist.reduce(gradients, group=local, group_dst=0)
        if local.rank() == 0:
            dist.all_reduce(gradients, group=firsts)
        dist.broadcast(gradients, group=local, group_src=0)
        assert gradients.min() == gradients.max() == len(nodes)

    return all_reduce


def between(nodes: str, exchange: Callable[[], object]) -> int:
    """The bytes that all workers together receive from other nodes than their own."""
    group = WorkerGroup(dist.get_rank(), dist.get_world_size(), CPU)
    before = _received()
    dist.barrier()  # or a fast worker's bytes would arrive before a slow one has counted
    exchange()
    everyone = group.gather({ends: n - before.get(ends, 0) for ends, n in _received().items()})
    node_at = {ends: nodes[rank] for rank, counts in enumerate(everyone) for ends in counts}
    return sum(
        count
        for counts in everyone
        for (near, far), count in counts.items()
        if node_at[near, far] != node_at[far, near]
    )


def _received() -> dict[tuple[object, object], int]:
    """The bytes so far on each of this process's connections, by its two ends."""
    counts: dict[tuple[object, object], int] = {}
    for each in psutil.Process().net_connections("tcp"):
        if each.raddr:
            with contextlib.closing(socket.fromfd(each.fd, each.family, each.type)) as copy:
                info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
            (counts[each.laddr, each.raddr],) = _BYTES_RECEIVED.unpack(info)
    return counts
