"""The three places where a shard's edges, or the order of arrival, could reach the bits."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from unbroken.determinism.tree import TreeSum
from unbroken.parallel.group import WorkerGroup
from unbroken.parallel.sharding.norm import spread_norm
from unbroken.parallel.sharding.whole_vectors import in_whole_vectors
from unbroken.parallel.unordered_tree import UnorderedTreeSum

ALONE = WorkerGroup.single(torch.device("cpu"))


def norm_of(tensors, group):
    return spread_norm(tensors, group)()


def drawn(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, generator=generator) * torch.randn(count, generator=generator).exp()


@given(st.lists(st.integers(0, 500), max_size=4), st.integers(-120, 100))
def test_the_norm_ignores_how_the_elements_are_cut(cuts, exponent):
    values = drawn(500, 0) * 2.0**exponent
    norm = norm_of([values], ALONE)
    assert norm_of(values.tensor_split(sorted(cuts))[::-1], ALONE) == norm
    assert norm == pytest.approx(
        float(values.double().norm()), rel=1e-3 if exponent < -100 else 1e-6
    )


def test_the_norm_in_a_gpus_large_chunks_is_the_same():
    as_on_gpus = WorkerGroup.single(torch.device("cpu"))
    as_on_gpus.has_gpus = True
    values = [
        torch.full([2**22 + 5], 0.999),
        drawn(9, 0).bfloat16() / 99,
        drawn(7, 1).double() / 99,
    ]
    expected = float(torch.cat(values).norm())  # whose squares add up to more than 64 bits hold
    assert norm_of(values, as_on_gpus) == norm_of(values, ALONE) == pytest.approx(expected)


def test_the_norm_of_nothing_is_zero_and_a_bad_element_shows():
    assert norm_of([], ALONE) == norm_of([torch.zeros(3), torch.ones(0)], ALONE) == 0
    assert norm_of([torch.tensor([1.0, -math.inf])], ALONE) == math.inf
    assert math.isnan(norm_of([torch.ones(2), torch.tensor([1.0, math.nan])], ALONE))


@given(st.integers(1, 23), st.integers(1, 6), st.randoms())
def test_gradients_that_come_late_or_never_are_added_in_the_trees_order(count, workers, random):
    present = {n for n in range(count) if random.random() < 0.8} or {0}
    expected = TreeSum(torch.add)
    for n in range(count):
        expected.push(range(n, n + 1), drawn(9, n) if n in present else torch.full([9], -0.0))

    tree = UnorderedTreeSum()
    for first in range(0, count, workers):
        arriving = [n for n in range(first, first + workers) if n in present]
        random.shuffle(arriving)
        for n in arriving:
            tree.push({range(n, n + 1): drawn(9, n)}, settled=first)
            assert len(tree.parts) <= workers + first.bit_length()
    assert tree.total().view(torch.int32).equal(expected.total().view(torch.int32))


@pytest.mark.parametrize("cut", [1, 7, 64, 103, 299])
def test_a_fused_optimizer_ignores_where_a_shard_ends(cut):
    def trained(*spans):
        weights = [drawn(300, 0)[span].clone() for span in spans]
        optimizer = torch.optim.AdamW(weights, 0.1, fused=True)
        for step in range(1, 5):
            for weight, span in zip(weights, spans, strict=True):
                weight.grad = drawn(300, step)[span]
            with in_whole_vectors(optimizer):
                optimizer.step()
        return torch.cat(weights)

    assert trained(slice(cut), slice(cut, None)).equal(trained(slice(None)))
