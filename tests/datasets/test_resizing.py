"""The data order when the batch size changes."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import unbroken
from unbroken.datasets.order import DataOrder
from unbroken.datasets.order.arrangement import Arrangement, arrangement_of
from unbroken.datasets.order.lanes import LaneOrder
from unbroken.datasets.order.resizing import ResizedOrder

SIZE = 101
BUCKETS = arrangement_of(unbroken.Buckets(range(SIZE), np.arange(SIZE) % 3), "test")
KINDS = {
    "plain": lambda plain: plain,
    "lanes": lambda plain: LaneOrder.like(plain, Arrangement(plain.size, None).stream, None),
    "buckets": lambda plain: BUCKETS.order(plain, None),
}
CHANGES = st.dictionaries(st.integers(0, 25), st.integers(3, 40), min_size=1, max_size=4)
CUTS = st.dictionaries(st.integers(0, 25), st.integers(1, 12), min_size=1, max_size=4)


def resized(kind, changes, first=12, size=SIZE, drop_last=False):
    def order_for(batch_size):
        return KINDS[kind](DataOrder(size, batch_size, 0, True, drop_last, 3))

    return ResizedOrder.after(order_for(first), order_for, sorted(changes.items()))


@pytest.mark.parametrize("kind", KINDS)
@given(changes=CHANGES, drop_last=st.booleans())
def test_each_epoch_gives_each_example_once_and_the_past_stays(kind, changes, drop_last):
    order, seen = resized(kind, changes, drop_last=drop_last), 0
    for epoch, steps in itertools.groupby(range(40), lambda step: order.position(step)[0]):
        used = []
        for number, step in enumerate(steps):
            batch, past = order.batch(step).tolist(), order.as_of(step)
            size = changes.get(max((at for at in changes if at <= step), default=-1), 12)
            parts = [order.microbatch(step, n) for n in range(len(order.cut(step)[0]))]
            assert batch == past.batch(step).tolist() == np.concatenate(parts).tolist()
            assert (order.position(step), order.examples_before(step)) == ((epoch, number), seen)
            assert len(batch) == size or (order.ends_epoch(step) and not drop_last)
            assert kind != "buckets" or all(len({*(part % 3)}) == 1 for part in parts)
            used, seen = used + batch, seen + len(batch)
        assert len(used) == len({*used})
        assert len(used) == SIZE or drop_last or step == 39


def test_plain_data_goes_on_in_the_same_sequence():
    order, whole = resized("plain", {2: 5, 4: 30}), DataOrder(SIZE, SIZE, 0)
    examples = np.concatenate([order.batch(step) for step in range(11)])
    assert examples.tolist() == [*whole.batch(0), *whole.batch(1)]


def test_each_microbatch_stays_in_its_lane():
    order, unchanged = (resized("lanes", c, size=1200) for c in ({5: 30, 9: 6}, {}))
    for number in range(3):
        own = np.concatenate([order.microbatch(step, number) for step in range(20)])
        lane = np.concatenate([unchanged.microbatch(step, number) for step in range(30)])
        assert own.tolist() == lane[: len(own)].tolist()


@pytest.mark.parametrize("kind", KINDS)
@given(cuts=CUTS)
def test_other_microbatches_keep_each_example_once_in_its_epoch(kind, cuts):
    def order_for(microbatches):
        return KINDS[kind](DataOrder(SIZE, 12, 0, True, False, microbatches))

    first = order_for(1)
    order = ResizedOrder.after(first, order_for, sorted(cuts.items()))
    for epoch in range(4):
        used = []
        for step in range(epoch * 9, epoch * 9 + 9):
            count = cuts.get(max((at for at in cuts if at <= step), default=None), 1)
            parts = [order.microbatch(step, n).tolist() for n in range(len(order.cut(step)[0]))]
            assert step % 9 == 8 or order.is_ragged(step) or len(parts) == count
            used += (batch := [*itertools.chain(*parts)])
            assert kind != "plain" or batch == first.batch(step).tolist()
            assert kind != "buckets" or all(len({i % 3 for i in part}) == 1 for part in parts)
        assert sorted(used) == list(range(SIZE))
