import numpy as np
import pytest
import scipy.linalg
import torch
from sklearn.neighbors import NearestNeighbors

from unbroken.evaluation import distances
from unbroken.evaluation.distances import Gaussian, covered_share


def cloud(count, width, seed, shift=0.0):
    numbers = np.random.default_rng(seed)
    mixing = np.eye(width) + numbers.normal(size=(width, width)) / 5
    return torch.from_numpy(numbers.normal(size=(count, width)) @ mixing + shift)


def frechet_distance(first, second):
    return distances.frechet_distance(Gaussian.of_vectors(first), Gaussian.of_vectors(second))


def test_frechet_agrees_with_the_matrix_root():
    a, b = cloud(300, 12, seed=0), cloud(200, 12, seed=1, shift=0.3)
    first, second = np.cov(a.T.numpy()), np.cov(b.T.numpy())
    spread = np.trace(first + second - 2 * scipy.linalg.sqrtm(first @ second).real)
    expected = (a.mean(0) - b.mean(0)).square().sum().item() + spread
    assert frechet_distance(a, b) == pytest.approx(expected, rel=1e-9)


def test_frechet_is_exact_with_fewer_vectors_than_features():
    a = cloud(5, 40, seed=0)
    a[:, :7] = 1  # like the border of a digit
    assert frechet_distance(a, a) == pytest.approx(0, abs=1e-10)
    assert frechet_distance(a, a + 0.5) == pytest.approx(40 * 0.25, rel=1e-10)


def test_coverage_agrees_with_a_neighbour_search(monkeypatch):
    monkeypatch.setattr(distances, "_CHUNK_VALUES", 1000)
    points, centres = cloud(90, 4, seed=0, shift=1), cloud(70, 4, seed=1)
    radii = NearestNeighbors(n_neighbors=3).fit(centres).kneighbors()[0][:, -1]
    gaps = np.linalg.norm(points.numpy()[:, None] - centres.numpy(), axis=2)
    assert 0 < covered_share(points, centres) == (gaps <= radii).any(1).mean() < 1


def test_a_dropped_mode_costs_recall_and_not_precision():
    real = torch.cat([cloud(200, 2, seed=0), cloud(200, 2, seed=1, shift=50)])
    samples = cloud(400, 2, seed=0)
    assert covered_share(samples, real) > 0.9
    assert 0.4 < covered_share(real, samples) <= 0.5
