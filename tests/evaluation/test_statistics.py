import io
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_limits

from unbroken import InputError
from unbroken.determinism.randomness import CPU
from unbroken.evaluation import statistics
from unbroken.evaluation.statistics import Statistics, read_reference

MU, SIGMA = np.zeros(3), np.eye(3)


class RunsCodeWhenUnpickled:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.fixture(autouse=True)
def _few_are_kept(monkeypatch):
    monkeypatch.setattr(statistics, "KEPT_VECTORS", 300)


def statistics_of(vectors):
    found = Statistics(*vectors.shape, seed=0)
    for start in range(0, len(vectors), 128):
        found.add(vectors[start : start + 128])
    return found


def cloud(count, width=8):
    return np.random.default_rng(0).normal(1e4, 1, (count, width)).astype(np.float32)


@pytest.mark.parametrize("count", [300, 2048, 2500])
def test_the_moments_are_numpys_even_far_from_zero(count):
    mean, root = statistics_of(vectors := cloud(count)).gaussian(CPU)
    np.testing.assert_allclose(mean, vectors.mean(0, dtype=np.float64), rtol=1e-14)
    np.testing.assert_allclose(root.T @ root, np.cov(vectors.T, dtype=np.float64), atol=1e-12)


def test_the_size_does_not_grow_with_the_count():
    few, many = (len(pickle.dumps(statistics_of(cloud(n, 64)))) for n in (2048, 40 * 1024))
    assert many < 1.1 * few


def test_the_kept_vectors_are_fair_to_sorted_and_to_alternating_classes():
    kept = statistics_of(np.arange(3000, dtype=np.float32)[:, None]).kept(CPU).long()
    assert len(kept) == 300
    for classes in (kept // 600, kept % 5):
        assert classes.flatten().bincount(minlength=5).min() > 40


def test_the_bits_do_not_depend_on_the_threads_of_the_process_that_adds():
    found = []
    for threads in (1, 2):
        with threadpool_limits(threads):
            found.append(statistics_of(cloud(2048, 250)))
    assert torch.equal(*(each.gaussian(CPU).root for each in found))


def test_one_vector_that_is_not_finite_is_noticed():
    vectors = cloud(2000)
    vectors[1500, 3] = np.inf
    assert not statistics_of(vectors).are_finite


def test_a_reference_may_be_compressed_and_hold_other_arrays():
    sigma = np.asfortranarray(np.cov(cloud(9, 3).T), np.float32)
    np.savez_compressed("adm.npz", arr_0=np.array([RunsCodeWhenUnpickled()]), mu=MU, sigma=sigma)
    assert np.array_equal(read_reference("adm.npz")[1], sigma)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("arrays", "reason"),
    [
        ({"mu": MU}, "it has no sigma"),
        ({"mu": MU, "sigma": np.eye(4)}, r"their shapes are \(3,\) and \(4, 4\)"),
        ({"mu": MU * np.nan, "sigma": SIGMA}, "not finite"),
        ({"mu": MU, "sigma": np.tri(3)}, "not symmetric"),
        ({"mu": np.array([RunsCodeWhenUnpickled()]), "sigma": SIGMA}, "its mu is object"),
    ],
)
def test_a_reference_with_other_arrays_is_refused(arrays, reason):
    np.savez("bad.npz", **arrays)
    with pytest.raises(InputError, match=reason):
        read_reference("bad.npz")
    assert not Path("ran").exists()


def test_a_file_that_is_no_reference_is_refused():
    Path("edm2.pkl").write_bytes(pickle.dumps(RunsCodeWhenUnpickled()))
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(huge := io.BytesIO(), header)
    with zipfile.ZipFile("huge.npz", "w") as npz:
        npz.writestr("mu.npy", huge.getvalue())
    reasons = {"edm2.pkl": "A pickle is never loaded", "huge.npz": "shape", "no.npz": "Cannot read"}
    for name, reason in reasons.items():
        with pytest.raises(InputError, match=reason):
            read_reference(name)
    assert not Path("ran").exists()
