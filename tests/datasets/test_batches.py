import collections
import gc
import os
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

from tests.support.recipes import Augmented
from unbroken.datasets import handover
from unbroken.datasets.batches import Batches, BatchRequest
from unbroken.datasets.order import DataOrder, permute
from unbroken.determinism.microbatches import microbatch_count, share


@given(st.integers(1, 20_000), st.integers(16, 9000), st.integers(0, 2**70), st.integers(0, 99))
def test_each_epoch_has_each_example_once(size, batch_size, seed, epoch):
    order = DataOrder(size, batch_size, seed)
    steps = range(epoch * order.steps_per_epoch, (epoch + 1) * order.steps_per_epoch)
    seen = np.concatenate([order.batch(step) for step in steps])
    assert np.array_equal(np.sort(seen), np.arange(size))
    assert order.examples_before(steps.stop) == (epoch + 1) * size


@given(st.integers(8, 200), st.integers(1, 8), st.booleans())
def test_drop_last_leaves_only_full_batches(size, batch_size, shuffle):
    order = DataOrder(size, batch_size, 0, shuffle, drop_last=True)
    batches = [order.batch(step) for step in range(order.steps_per_epoch)]
    assert {len(batch) for batch in batches} == {batch_size}
    assert len(set(np.concatenate(batches))) == size - size % batch_size


def test_the_order_is_pinned_because_stored_runs_resume_into_it():
    assert DataOrder(1000, 6, seed=1).batch(500).tolist() == [811, 212, 492, 7]


def test_every_order_of_a_tiny_set_is_about_as_likely():
    counts = collections.Counter(tuple(permute(np.arange(4), 4, 0, e)) for e in range(1200))
    chi_square = sum((count - 50) ** 2 / 50 for count in counts.values())
    assert len(counts) == 24
    assert chi_square < 50  # the 99.9th percentile for 23 degrees of freedom


def test_a_huge_data_set_needs_no_table():
    batch = DataOrder(10**15, 512, seed=0).batch(10**14)
    assert len(set(batch)) == 512
    assert batch.min() < 10**14 < 9 * 10**14 < batch.max() < 10**15


@given(st.data())
def test_microbatches_cover_a_batch_and_none_is_empty_or_oversized(data):
    batch_size = data.draw(st.integers(1, 100))
    length, microbatches = (data.draw(st.integers(1, batch_size)) for _ in range(2))
    count = microbatch_count(length, batch_size, microbatches)
    ranges = [share(length, index, count) for index in range(count)]
    assert [position for rows in ranges for position in rows] == list(range(length))
    assert all(0 < len(rows) <= -(-batch_size // microbatches) for rows in ranges)
    assert count == microbatches or length < batch_size


def test_augmentation_follows_the_key():
    batches = Batches(Augmented(10, seed=0))
    first, again, other = (
        batches[BatchRequest((key,), np.arange(4))].batch["x"] for key in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("indices", [[3], [4, 0, 4]])
def test_the_shortcut_for_tensors_gives_what_collation_would(indices):
    dataset = TensorDataset(torch.randn(5, 2), torch.arange(5))
    request = BatchRequest((0,), np.array(indices))
    slow = Batches(dataset, torch.utils.data.default_collate)[request].batch
    torch.testing.assert_close(Batches(dataset)[request].batch, slow, rtol=0, atol=0)


class Collecting:
    """Each item says whether its process has finalised the garbage that `finalised` watches."""

    def __init__(self):
        self.finalised = []

    def __len__(self):
        return 1

    def __getitem__(self, index):
        gc.collect()
        return os.getpid() in self.finalised, gc.isenabled()


def test_a_loader_worker_leaves_its_parents_garbage_alone():
    dataset, garbage = Collecting(), Collecting()
    garbage.cycle = garbage
    weakref.finalize(garbage, lambda: dataset.finalised.append(os.getpid()))
    gc.collect()  # which makes it old, so that only a full collection will find it
    del garbage
    (loaded,) = Batches(dataset).stream([BatchRequest((0,), np.arange(1))], processes=1)
    assert [bool(value) for value in loaded.batch] == [False, True]
    assert dataset[0] == (True, True)


def varied(number):
    pixels = torch.arange(2**19, dtype=torch.int32).view(2, 4, -1) + number
    small = {"half": torch.full((3,), number).bfloat16(), "none": torch.ones(0), "text": "é"}
    odd = {"sparse": torch.eye(2).to_sparse(), "array": np.arange(3), "few": torch.arange(99)[5:7]}
    return {"pixels": pixels, "turned": pixels.permute(2, 0, 1)[1:], **small, **odd}


@pytest.mark.parametrize("slot_bytes", [2**28, 2**21, 64])
@pytest.mark.parametrize("kept", [1, 12])
def test_batches_cross_from_workers_unchanged_and_stay_so(monkeypatch, slot_bytes, kept):
    monkeypatch.setattr(handover, "_SLOT_BYTES", slot_bytes)
    requests = [BatchRequest((0,), np.array([number])) for number in range(12)]
    held = collections.deque(maxlen=kept)
    stream = Batches(range(12), lambda numbers: varied(numbers[0])).stream(requests, processes=1)
    for number, (batch, _) in enumerate(stream):
        held.append((batch, varied(number)))
        for found, expected in (held[0], held[-1]):
            assert all(torch.equal(found[key], expected[key]) for key in ("pixels", "turned"))
    assert batch.pop("text") == expected.pop("text")
    torch.testing.assert_close(batch, expected, rtol=0, atol=0, check_stride=True)
    batch["pixels"].zero_()
    assert not batch["turned"].any()


def test_slots_are_used_again_and_default_collate_makes_no_shared_memory():
    def collate(examples):
        return (batch := torch.utils.data.default_collate(examples)), batch.is_shared()

    requests = [BatchRequest((0,), np.arange(2))] * 12
    stream = Batches([torch.ones(2**18)] * 2, collate).stream(requests, processes=1)
    found = [(batch.data_ptr(), batch.is_shared(), was_shared) for (batch, was_shared), _ in stream]
    assert len(set(found)) <= 5
    assert {own[1:] for own in found} == {(False, False)}
