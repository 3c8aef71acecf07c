"""The order of examples in blocks, mixtures and buckets, with no files."""

import collections

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset

from unbroken import Buckets, InputError, Mixture, SeekableLoader
from unbroken.datasets.order import DataOrder
from unbroken.datasets.order.arrangement import Arranged, arrangement_of, check_wrapper
from unbroken.datasets.order.lanes import Lanes
from unbroken.datasets.order.windows import InBlocks
from unbroken.datasets.rules import rules_in_force


class Blocked(Arranged):
    """Each example is its own index, and each block its own number."""

    def __init__(self, counts):
        self._arrangement = InBlocks(np.array(counts), int, "fingerprint")

    def __getitem__(self, index):
        return index


def order_of(dataset, batch_size, microbatches=1, window=16, seed=0, shuffle=True, drop_last=False):
    plain = DataOrder(len(dataset), batch_size, seed, shuffle, drop_last, microbatches)
    return arrangement_of(dataset, "training").order(plain, window)


def steps_of(order, epoch=0):
    return range(epoch * order.steps_per_epoch, (epoch + 1) * order.steps_per_epoch)


def examples_of(order, steps):
    return np.concatenate([order.batch(step) for step in steps])


def microbatches_of(order, steps):
    return [order.microbatch(step, n) for step in steps for n in range(len(order.cut(step)[0]))]


BLOCKS = st.lists(st.sampled_from([0, 1, 2, 7, 30, 200]), min_size=1, max_size=30).filter(any)
BATCHES = st.integers(4, 40).flatmap(lambda size: st.tuples(st.just(size), st.integers(1, 4)))


@given(BLOCKS, BATCHES, st.integers(1, 40), st.integers(0, 10**6), st.booleans())
def test_blocks_of_any_sizes_give_each_example_once_an_epoch(counts, batch, window, epoch, drops):
    size = sum(counts)
    drops = drops and size >= batch[0]
    order = order_of(Blocked(counts), *batch, window, drop_last=drops)
    seen = examples_of(order, steps_of(order, epoch)).tolist()
    assert len(set(seen)) == len(seen) == size - drops * (size % batch[0])
    assert set(seen) <= set(range(size))


def test_these_orders_are_pinned_because_stored_runs_resume_into_them():
    blocked = Blocked([50, 20, 70] * 30)
    mixed = Mixture({"a": blocked, "b": range(10)}, {"a": 2, "b": 1})
    bucketed = Buckets(mixed, [n % 3 for n in range(len(mixed))])
    found = [
        order_of(data, 6, 2, seed=1).batch(900).tolist() for data in (blocked, mixed, bucketed)
    ]
    assert found == [
        [3236, 3478, 3247, 2582, 971, 523],
        [1139, 4204, 307, 3, 4209, 3736],
        [4208, 1139, 3143, 3, 4209, 4206],
    ]


def test_a_lane_reads_a_window_at_a_time_and_workers_share_few_blocks():
    data = Blocked([40] * 400)
    order, blocks = order_of(data, 32, 4, window=32), data._arrangement.blocks
    lanes = [[blocks(order.microbatch(step, n)) for step in steps_of(order)] for n in range(4)]
    assert sum(len(set().union(*lane)) for lane in lanes) <= 400 + 3
    for lane in lanes:
        first = {block: step for step, own in reversed(list(enumerate(lane))) for block in own}
        last = {block: step for step, own in enumerate(lane) for block in own}
        assert max(sum(first[b] <= s <= last[b] for b in first) for s in range(len(lane))) <= 2 * 8
        assert max(last[block] - first[block] for block in first) <= 8 * 40 // 8


def test_sorted_classes_are_mixed_nearly_as_by_a_full_shuffle():
    def classes_in_a_batch(order):
        return np.mean([len(set(order.batch(step) // 4000)) for step in range(0, 600, 5)])

    ours = classes_in_a_batch(order_of(Blocked([40] * 1000), 64, 4, window=128))
    assert 9.8 < ours <= classes_in_a_batch(DataOrder(40_000, 64, 0)) + 0.05
    # One large row group is shared among the microbatches at random, and not in quarters.
    assert len(set(order_of(Blocked([40_000]), 256, 4).microbatch(0, 0) // 4000)) >= 9


def test_seeds_and_epochs_differ_and_no_shuffle_keeps_the_stored_order():
    data = Blocked([10] * 50)
    orders = [order_of(data, 20, 2, seed=seed) for seed in (0, 1)]
    assert len({tuple(order.batch(step)) for order in orders for step in (0, 25)}) == 4
    assert examples_of(order_of(data, 20, 2, shuffle=False), range(25)).tolist() == [*range(500)]


def test_a_trillion_examples_need_no_table():
    huge = Blocked([10**7] * 10**5)
    mixed = Mixture({"huge": huge, "few": range(5)}, {"huge": 7, "few": 1})
    assert len(set(order_of(huge, 512, 8).batch(10**12))) == 512
    assert (order_of(mixed, 512, 8).batch(10**12) >= 10**12).sum() == 64


@pytest.mark.parametrize("rows", [range(100, 900, 3), np.random.RandomState(0).permutation(1000)])
def test_a_subset_keeps_to_its_blocks(rows):
    subset = Subset(Blocked([20] * 50), rows)
    order, arrangement = order_of(subset, 10, window=4), arrangement_of(subset, "")
    seen = examples_of(order, steps_of(order))
    assert sorted(seen) == [*range(len(rows))]
    true_blocks = {rows[index] // 20 for index in seen[:12]}
    assert set(arrangement.blocks(seen[:12])) == true_blocks
    assert len(true_blocks) <= 4
    assert arrangement.fingerprint != arrangement_of(Subset(subset, [0, 1]), "").fingerprint


def test_a_wrapper_that_hides_the_arrangement_is_named():
    mixed = Mixture({"a": range(3)}, {"a": 1})
    for hidden in (mixed, Buckets(range(3), [0, 0, 1])):
        with pytest.raises(InputError, match=f"A ConcatDataset wraps a {type(hidden).__name__}"):
            check_wrapper(ConcatDataset([Blocked([3]), hidden]))
    with rules_in_force(1), pytest.warns(UserWarning, match="wraps a Mixture"):  # a stored run
        check_wrapper(ConcatDataset([mixed]))
    check_wrapper(Subset(mixed, range(3)))
    with pytest.warns(UserWarning, match="wraps a Blocked"):
        Mixture({"a": ConcatDataset([Blocked([3])])}, {"a": 1})


@given(st.lists(st.integers(0, 50), min_size=1, max_size=6).filter(any), BATCHES, st.booleans())
def test_a_mixture_follows_its_weights_from_any_step_on(weights, batch, shuffle):
    sets = {n: Blocked([9] * 5) if n % 2 else range(45) for n in range(len(weights))}
    order = order_of(Mixture(sets, dict(enumerate(weights))), *batch, shuffle=shuffle)
    drawn = np.bincount(examples_of(order, range(10**9, 10**9 + 20)) // 45, minlength=len(weights))
    assert drawn.sum() == order.examples_before(20) == 20 * batch[0]
    assert np.abs(drawn - drawn.sum() * np.array(weights) / sum(weights)).max() < 3 * batch[1]
    assert not drawn[np.array(weights) == 0].any()


@pytest.mark.parametrize("small", [range(600), Blocked([7, 13] * 30)], ids=["plain", "blocks"])
def test_a_mixture_goes_through_a_set_before_it_repeats_any_of_it(small):
    mixed = Mixture({"small": small, "large": range(10**6)}, {"small": 1, "large": 1})
    seen = examples_of(order_of(mixed, 50, 4), range(72))  # three passes, give or take a step
    first_pass, counts = seen[: 22 * 50], np.bincount(seen[seen < 600], minlength=600)
    assert len(set(first_pass)) == len(first_pass)
    assert (counts == 3).mean() > 0.9
    assert 2 <= counts.min() <= counts.max() <= 4


def test_a_set_smaller_than_a_batch_is_gone_through_in_passes_too():
    mixed = Mixture({"small": range(100), "large": range(10**6)}, {"small": 1, "large": 9})
    seen = examples_of(order_of(mixed, 250, 8), range(8))
    assert (np.bincount(seen[seen < 100], minlength=100) == 2).mean() > 0.85


@given(st.lists(st.integers(0, 6), min_size=1, max_size=5).filter(any), st.integers(0, 40))
def test_lanes_share_out_every_position(widths, limit):
    lanes = Lanes(widths)
    dealt = [
        lanes.positions(n, 0, 41 * bool(w)) if w else np.arange(0) for n, w in enumerate(widths)
    ]
    assert sorted(np.concatenate(dealt))[:41] == [*range(41)]
    assert lanes.counts_below(limit).tolist() == [(own < limit).sum() for own in dealt]


def test_equal_weights_balance_classes_in_every_batch_and_mixtures_nest():
    rare = Mixture({"b": ["b"] * 3, "c": ["c"] * 30}, {"b": 1, "c": 1})
    mixed = Mixture({"a": ["a"] * 3000, "rare": rare}, {"a": 1, "rare": 2})
    for _, batch in SeekableLoader(mixed, 30).steps(0, 20):
        assert all(9 <= count <= 11 for count in collections.Counter(batch).values())
    assert [mixed[index] for index in (0, 3000, -1)] == ["a", "b", "c"]


def test_fingerprints_follow_weights_and_keys_and_not_their_form():
    def mixed(a, b):
        return Mixture({"a": range(3), "b": range(4)}, {"b": b, "a": a}).fingerprint

    def bucketed(keys):
        return Buckets(range(3), keys).fingerprint

    assert mixed(1, 3) == mixed(0.25, np.float32(0.75)) != mixed(1, 2)
    subsets = (Subset(range(9), rows) for rows in ([0, 1], [0, 2]))
    assert len({Mixture({"a": own, "b": []}, {"a": 1, "b": 0}).fingerprint for own in subsets}) == 2
    pairs = [(1, 2), (2, 1), (1, 2)]
    forms = (
        pairs,
        np.array(pairs),
        torch.tensor(pairs),
        list(torch.tensor(pairs)),
        ["x", "y", "x"],
    )
    assert {bucketed(keys) for keys in forms} == {bucketed([7, 0, 7])} != {bucketed([7, 0, 0])}


@given(BLOCKS, BATCHES, st.integers(1, 9), st.booleans(), st.booleans())
def test_buckets_keep_each_batch_size_and_give_each_example_once(
    counts, batch, kinds, blocked, shuffle
):
    size = sum(counts)
    keys = np.random.RandomState(size).geometric(0.5, size).clip(max=kinds)
    order = order_of(
        Buckets(Blocked(counts) if blocked else range(size), keys), *batch, shuffle=shuffle
    )
    plain, steps = DataOrder(size, batch[0], 0), steps_of(order, epoch=2)
    assert [len(order.batch(step)) for step in steps] == [plain.batch_length(s) for s in steps]
    microbatches = microbatches_of(order, steps)
    assert sorted(np.concatenate(microbatches)) == [*range(size)]
    assert all(len(set(keys[own])) == 1 for own in microbatches)
    assert len(microbatches) <= len(steps) * batch[1] + kinds * batch[1]
    for step in steps[-3:]:
        for workers, in_rounds in ((1, False), (3, False), (3, True)):
            positions, shares = order.cut(step, workers, in_rounds)
            assert positions == order.cut(step)[0]
            assert sorted(n for share in shares for n in share) == [*range(len(positions))]


def test_a_long_epoch_is_bucketed_a_span_at_a_time():
    keys = np.random.RandomState(0).randint(0, 5, 20_001)
    order = order_of(Buckets(range(20_001), keys), 4)
    microbatches = microbatches_of(order, steps_of(order))
    assert sorted(np.concatenate(microbatches)) == [*range(20_001)]
    ragged = [step for step in steps_of(order) if order.is_ragged(step)]
    assert {(step + 6) // 2501 for step in ragged} == {1, 2}  # just before each span's end


@pytest.mark.parametrize("outside", [True, False], ids=["buckets of a mixture", "mixed buckets"])
def test_buckets_and_mixtures_compose(outside):
    sets, weights = {"a": Blocked([25] * 40), "b": range(100)}, {"a": 1, "b": 1}
    keys = np.concatenate([np.arange(1000) % 3, np.arange(100) % 2])
    if outside:
        data = Buckets(Mixture(sets, weights), keys)
    else:
        data = Mixture(
            {
                name: Buckets(own, keys[-100:] if name == "b" else keys[:1000])
                for name, own in sets.items()
            },
            weights,
        )
    order = order_of(data, 20, 2)
    microbatches = microbatches_of(order, steps_of(order, epoch=1))
    assert all(len(set(keys[own])) == 1 for own in microbatches)
    assert (np.concatenate(microbatches) >= 1000).sum() == 550
    assert sum(own.min() < 1000 <= own.max() for own in microbatches) > len(microbatches) / 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Mixture([range(3)], [1]), "takes two dicts"),
        (lambda: Mixture({"a": range(3)}, {"b": 1}), "a set and a weight for 'a' and 'b'"),
        (lambda: Mixture({"a": range(3)}, {"a": -1}), "weight of 'a' is -1"),
        (lambda: Mixture({"a": range(3)}, {"a": float("nan")}), "weight of 'a' is nan"),
        (lambda: Mixture({"a": range(3)}, {"a": 0}), "Every weight"),
        (lambda: Mixture({"a": []}, {"a": 1}), "The 'a' data is empty"),
        (lambda: Mixture({"a": iter([1])}, {"a": 1}), "use unbroken.load_shards"),
        (lambda: Buckets(range(3), [1, 2]), "each of 3 examples, not 2"),
        (lambda: Buckets(range(3), len), "a list or an array"),
        (lambda: Buckets(range(2), [1.0, float("nan")]), "nan cannot be a bucket's key"),
        (lambda: Buckets(range(70_000), range(70_000)), "limit of 65,536 buckets"),
        (lambda: Buckets(Buckets(range(1), [0]), [0]), "has buckets already"),
        (lambda: SeekableLoader(Buckets(range(4), [0] * 4), 2), "Train it with a Recipe"),
        (lambda: order_of(Subset(Mixture({1: range(3)}, {1: 1}), [0]), 1), "subsets first"),
    ],
)
def test_bad_input_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()
