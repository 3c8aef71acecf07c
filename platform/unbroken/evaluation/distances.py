"""How far apart two sets of feature vectors are: the Fréchet distance, KID, precision, recall."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

NEIGHBOURS = 3
_CHUNK_VALUES = 2**24  # how many pairs of vectors are in memory at a time


class Gaussian(NamedTuple):
    mean: Tensor
    root: Tensor  # R, such that the covariance is RᵀR

    @classmethod
    def of_vectors(cls, vectors: Tensor) -> "Gaussian":
        vectors = vectors.double()
        mean = vectors.mean(0)
        return cls(mean, torch.linalg.qr(vectors - mean, mode="r").R / math.sqrt(len(vectors) - 1))

    @classmethod
    def of_moments(cls, mean: Tensor, covariance: Tensor) -> "Gaussian":
        variances, axes = torch.linalg.eigh(covariance.double())
        return cls(mean.double(), (axes * variances.clamp(min=0).sqrt()).T)


def frechet_distance(first: Gaussian, second: Gaussian) -> float:
    """‖μ₁ - μ₂‖² + tr(Σ₁ + Σ₂ - 2·√(Σ₁Σ₂)), as in Heusel et al. 2017.

    The trace of the root is the sum of the singular values of R₁R₂ᵀ. Unlike a matrix root, that
    stays exact when there are fewer vectors than features, or constant features.
    """
    spread = first.root.square().sum() + second.root.square().sum()
    shared = torch.linalg.svdvals(first.root @ second.root.T).sum()
    return max(((first.mean - second.mean).square().sum() + spread - 2 * shared).item(), 0.0)


def kernel_distance(first: Tensor, second: Tensor) -> float:
    """KID: the unbiased MMD² with the kernel (x·y / d + 1)³ (Bińkowski et al. 2018).

    Other tools average it over random subsets. All pairs at once give the limit of that average.
    """
    first, second = first.double(), second.double()

    def kernel(products: Tensor) -> Tensor:
        return (products / first.shape[1] + 1) ** 3

    def total(rows: Tensor, columns: Tensor) -> float:
        return sum(kernel(chunk @ columns.T).sum().item() for chunk in _chunks(rows, columns))

    def within(vectors: Tensor) -> float:
        with_itself = kernel(vectors.square().sum(1)).sum().item()
        return (total(vectors, vectors) - with_itself) / (len(vectors) * (len(vectors) - 1))

    return within(first) + within(second) - 2 * total(first, second) / (len(first) * len(second))


def covered_share(points: Tensor, centres: Tensor) -> float:
    """The share of `points` within some centre's distance to its third-nearest other centre.

    With samples as points and real images as centres this is precision, and the other way round
    it is recall (Kynkäänniemi et al. 2019).
    """
    points, centres = points.double(), centres.double()
    nearest = (chunk.topk(NEIGHBOURS + 1, largest=False) for chunk in _distances(centres, centres))
    radii = torch.cat([chunk.values[:, -1] for chunk in nearest])  # topk includes the centre itself
    inside = sum(int((chunk <= radii).any(1).sum()) for chunk in _distances(points, centres))
    return inside / len(points)


def _distances(rows: Tensor, columns: Tensor) -> Iterator[Tensor]:
    return (torch.cdist(chunk, columns) for chunk in _chunks(rows, columns))


def _chunks(rows: Tensor, columns: Tensor) -> tuple[Tensor, ...]:
    return rows.split(math.ceil(_CHUNK_VALUES / len(columns)))
