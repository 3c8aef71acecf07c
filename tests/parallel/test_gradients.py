import math
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

from benchmarks import traffic
from tests.support.processes import run_on_gloo
from unbroken.determinism.microbatches import share
from unbroken.determinism.tree import join_siblings
from unbroken.parallel import shared_memory
from unbroken.parallel.buffers import Buffers
from unbroken.parallel.gradients import GradientSum, InPlaceGradients, joint_norm
from unbroken.parallel.group import WorkerGroup
from unbroken.parallel.piggyback import Piggyback
from unbroken.training.exchange import exchange as join_results

CPU = torch.device("cpu")


def gradient(weight, microbatch, index):
    """Of wildly different sizes, so that any other order of additions shows. Some are missing."""
    generator = torch.Generator().manual_seed(100 * microbatch + index)
    if index == 3 or torch.rand((), generator=generator) < 0.25:
        return None
    values = torch.randn(weight.shape, generator=generator) * 10.0 ** (microbatch % 5)
    return torch.empty_like(weight).copy_(values.where(values > -1, -0.0))


def exchange(total, group, shares, said=b""):
    """The summed gradients, and what each worker said."""
    group.piggyback = Piggyback(lambda: said)
    gradients, _ = join_results(group, shares, total, Buffers(nn.Module(), group), {}, False)
    return gradients, group.piggyback.delivered or [said]


def summed(group, counts):
    shapes = [(37,), (2, 3, 2, 2), (5,), (1,)]
    dtypes = [torch.float32, torch.float32, torch.bfloat16, torch.float64]
    weights = [nn.Parameter(torch.zeros(s, dtype=d)) for s, d in zip(shapes, dtypes, strict=True)]
    weights[1].data = weights[1].data.contiguous(memory_format=torch.channels_last)
    total = GradientSum(weights, group)
    for count in counts:
        shares = [share(count, rank, group.size) for rank in range(group.size)]
        total.begin()
        for microbatch in shares[group.rank]:
            for index, weight in enumerate(weights):
                weight.grad = gradient(weight, microbatch, index)
            total.collect(microbatch)
        # Some of these are too long for one collective.
        said = [bytes(range(256))[rank:] * (count % 4) for rank in range(group.size)]
        gradients, heard = exchange(total, group, shares, said[group.rank])
        assert heard == said
        assert weights[3].grad is None
        present = [weight for weight in weights if weight.grad is not None]
        assert all(weight.grad.stride() == weight.stride() for weight in present)
        yield (
            joint_norm(gradients)(),
            [w.grad.flatten().view(torch.uint8).tolist() for w in present],
        )


def compare_with_one_process(clusters):
    shared_memory.ROUND_BYTES = 3001  # so that a bucket takes a few rounds
    counts = [*range(1, 18), 3, 1]
    expected = list(summed(WorkerGroup(0, 1, CPU), counts))
    for nodes in clusters:
        group = WorkerGroup(dist.get_rank(), dist.get_world_size(), CPU)
        assert group.connect(nodes[group.rank]) == list(nodes)
        assert list(summed(group, counts)) == expected, nodes
    for length in (1, 10_000, 3):
        assert group.gather("x" * length * group.rank) == [
            "x" * length * r for r in range(group.size)
        ]


def exchange_losses():
    group = WorkerGroup(dist.get_rank(), 3, CPU)
    group.connect("node")
    weights = [nn.Parameter(torch.zeros(3))]
    # Workers have unequal numbers of them, and one has none.
    shares, third = [range(2), range(2, 3), range(3, 3)], torch.tensor(1 / 3, dtype=torch.float64)
    losses = [{"loss": torch.tensor([1.5]).bfloat16(), "a": 2}, {"loss": third}]
    losses.append({"b": torch.tensor(2**40 + 1), "loss": torch.tensor(-math.inf)})
    for group.has_gpus in (False, True):
        total, mine = GradientSum(weights, group), {n: losses[n] for n in shares[group.rank]}
        for microbatch in mine:
            total.collect(microbatch)
        _, read = join_results(group, shares, total, Buffers(nn.Module(), group), mine, False)
        assert read() == {
            0: {"loss": 1.5, "a": 2},
            1: {"loss": 1 / 3},
            2: {"b": 2**40 + 1, "loss": -math.inf},
        }


def test_every_worker_reads_every_loss_exactly():
    run_on_gloo(3, exchange_losses)


@pytest.mark.parametrize("clusters", ["aa ab", "aaa abb abc", "aaaaa aabbc babba"])
def test_any_number_of_microbatches_sums_to_the_same_bits_on_any_group(clusters):
    """A letter names each rank's node."""
    run_on_gloo(clusters.index(" "), compare_with_one_process, clusters.split())


def share_memory(obstacle):
    group = WorkerGroup(dist.get_rank(), 2, CPU)
    with pytest.MonkeyPatch.context() as patch:
        if obstacle and group.rank == 1:
            patch.setattr(os, obstacle, {"memfd_create": refuse, "getpid": os.getppid}[obstacle])
        group.connect("one name")
    rows = torch.full((2, 2**20), group.rank + 1.0)
    sent = traffic.between("ab", lambda: group.all_gather_rows(rows))
    assert [row.unique().tolist() for row in rows] == [[1], [2]]
    assert (sent > rows.nbytes) if obstacle else (sent < rows.nbytes / 100)


def refuse(_):
    raise PermissionError


@pytest.mark.parametrize("obstacle", [None, "memfd_create", "getpid"])
def test_workers_on_one_node_share_memory_if_they_all_can(obstacle):
    """With another's process id, a worker looks as it would from a container of its own."""
    run_on_gloo(2, share_memory, obstacle)


def scatter_rounds():
    rank, size = dist.get_rank(), dist.get_world_size()

    def leaf(microbatch):
        return torch.randn(size, 3, generator=torch.Generator().manual_seed(microbatch))

    for nodes in ("aaaaa", "aabbb", "abbab"):
        group = WorkerGroup(rank, size, CPU)
        group.connect(nodes[rank])
        rows = {}
        for first in (0, 5, 10):  # in the last round, two workers have no microbatch
            owned = [[range(n, n + 1)] if n < 13 else [] for n in range(first, first + size)]
            mine = [leaf(subtree.start).view(-1) for subtree in owned[rank]]
            rows |= group.scatter_sums(owned, mine, torch.empty(size * 3))
        (total,) = join_siblings(rows, torch.add, 13).values()
        (expected,) = join_siblings(
            {range(n, n + 1): leaf(n) for n in range(13)}, torch.add, 13
        ).values()
        assert torch.equal(total, expected[rank]), nodes


def test_scattered_rows_can_be_kept_from_round_to_round():
    run_on_gloo(5, scatter_rounds)


def count_traffic():
    aware, unaware = traffic.ratios("aaaabb", microbatches=6, layer=2**16)
    assert 1 <= aware <= 1.1
    assert unaware > 2


def test_little_more_leaves_a_node_than_in_a_hierarchical_all_reduce():
    run_on_gloo(6, count_traffic)


def test_a_sparse_gradient_is_summed_like_a_dense_one():
    table = nn.Embedding(4, 2, sparse=True)
    total = GradientSum([table.weight], WorkerGroup(0, 1, CPU))
    for microbatch in range(2):
        table(torch.tensor([microbatch, 3])).sum().backward()
        total.collect(microbatch)
    total.finish(total.unused)
    assert table.weight.grad[:, 0].tolist() == [1, 1, 0, 2]


@pytest.mark.parametrize("alone", [True, False])
def test_gradients_that_autograd_made_of_one_tensor_are_scaled_once(alone):
    weights = [nn.Parameter(torch.zeros(2, 2)) for _ in range(2)]
    table = nn.Embedding(2, 2, sparse=True)
    weights.append(table.weight)
    total = InPlaceGradients(weights) if alone else GradientSum(weights, WorkerGroup(0, 1, CPU))
    joined = (weights[0].view(-1) + weights[1].view(-1)) * torch.full((4,), 3.0)
    (joined.sum() + table(torch.tensor([0, 0, 0, 1, 1, 1])).sum()).backward()
    total.collect(0)
    gradients = total.finish(total.unused)
    assert joint_norm(gradients)() == pytest.approx(3 * 12**0.5)
    torch._foreach_mul_(gradients, 0.5)
    assert [weight.grad.unique().item() for weight in weights] == [1.5] * 3
