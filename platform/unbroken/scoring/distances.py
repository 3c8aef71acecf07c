"""How far apart two sets of feature vectors lie. Rows are vectors."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

NEIGHBOURS = 3
_BLOCK_VALUES = 2**24  # distances held at a time


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """‖μ₁ - μ₂‖² + tr(Σ₁ + Σ₂ - 2·√(Σ₁Σ₂)), as in Heusel et al. 2017.

    With Σ = RᵀR, the trace of the root is the sum of the singular values of R₁R₂ᵀ. Unlike a matrix
    root, that stays exact when there are fewer vectors than features, or constant features.
    """
    (mean_1, root_1), (mean_2, root_2) = _moments(first), _moments(second)
    spread = root_1.square().sum() + root_2.square().sum()
    shared = torch.linalg.svdvals(root_1 @ root_2.T).sum()
    return max(((mean_1 - mean_2).square().sum() + spread - 2 * shared).item(), 0.0)


def _moments(vectors: Tensor) -> tuple[Tensor, Tensor]:
    vectors = vectors.double()
    mean = vectors.mean(0)
    return mean, torch.linalg.qr(vectors - mean, mode="r").R / math.sqrt(len(vectors) - 1)


def covered_share(points: Tensor, centres: Tensor) -> float:
    """The share of `points` within some centre's distance to its third-nearest other centre.

    Of samples by real images this is precision, and the other way round it is recall
    (Kynkäänniemi et al. 2019).
    """
    points, centres = points.double(), centres.double()
    nearest = (block.topk(NEIGHBOURS + 1, largest=False) for block in _distances(centres, centres))
    radii = torch.cat([block.values[:, -1] for block in nearest])  # the first is the centre itself
    inside = sum(int((block <= radii).any(1).sum()) for block in _distances(points, centres))
    return inside / len(points)


def _distances(rows: Tensor, columns: Tensor) -> Iterator[Tensor]:
    return (torch.cdist(block, columns) for block in rows.split(-(-_BLOCK_VALUES // len(columns))))


def compare(samples: Tensor, real: Tensor) -> dict[str, float]:
    if not (samples.isfinite().all() and real.isfinite().all()):
        return dict.fromkeys(("frechet", "precision", "recall"), math.nan)
    return {
        "frechet": frechet_distance(samples, real),
        "precision": covered_share(samples, real),
        "recall": covered_share(real, samples),
    }
