"""Comparing samples with real images: the Fréchet distance, precision and recall."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unbroken.datasets.batches import BatchRequest, to_device
from unbroken.datasets.order import Indices
from unbroken.determinism.randomness import seed_generators
from unbroken.errors import InputError
from unbroken.evaluation.features import load_features
from unbroken.evaluation.sampling import Sampler, batch_ranges
from unbroken.parallel.group import WorkerGroup
from unbroken.recipes.recipe import NoImagesError, require_sample
from unbroken.recipes.setup import Setup
from unbroken.samples.returned import are_images, as_uint8, describe
from unbroken.settings import limits

NEIGHBOURS = 3
_IMAGES_TRIED = (
    64  # real images that are tried at the start, if some may be damaged or of other sizes
)
_CHUNK_VALUES = 2**24  # how many pairwise distances are in memory at a time

# Takes a progress bar's title, a function of a batch's number and the batches. See evaluator.py.
MapBatches = Callable[[str, Callable[[int], Any], list[range]], list[Any]]


class SampleScorer:
    def __init__(self, setup: Setup, features: str, group: WorkerGroup, map_: MapBatches) -> None:
        """Tries the features on real images, so that a fault shows now and not hours later."""
        require_sample(setup.recipe)
        self._setup, self._group, self._map = setup, group, map_
        settings, size = setup.settings, setup.data.order.size
        limits.SCORED_SAMPLES.check(settings.eval_samples, "eval_samples")  # a stored one too
        if size <= NEIGHBOURS:
            raise InputError(f"{size} training images are too few to compare samples with.")
        self.real_count = min(size, settings.eval_real_images or settings.eval_samples)
        seed_generators(settings.val_seed, "features")
        self.features = load_features(features, setup.device)
        may_differ = setup.data.train.arrangement.key_names or settings.skip_damaged
        images = self._real_images(range(min(self.real_count, _IMAGES_TRIED) if may_differ else 2))
        self._shape = images.shape[1:]
        self.features(as_uint8(images))

    def score(self, model: nn.Module) -> dict[str, float]:
        """Every worker draws samples. Only rank 0 logs, so the others skip the comparison."""
        settings, device = self._setup.settings, self._setup.device
        real = self._real_features
        sampler = Sampler(self._setup, model, settings.eval_samples, settings.val_seed)
        samples = self._embed("Scoring samples", sampler.images, sampler.batches)
        if self._group.rank:
            return {}
        scores = compare(samples.to(device), real.to(device))
        return {f"{name}_{self.features.name}": value for name, value in scores.items()}

    @functools.cached_property
    def _real_examples(self) -> Indices:
        """Taken from a seeded shuffle, since the training data may be sorted by class."""
        return self._setup.data.first_order.sample(self.real_count, self._setup.settings.val_seed)

    @functools.cached_property
    def _real_features(self) -> Tensor:
        batches = batch_ranges(self.real_count, self._setup.settings.sample_batch_size)
        return self._embed("Scoring real images", self._real_images, batches)

    def _embed(self, title: str, images: Callable[[range], Tensor], batches: list[range]) -> Tensor:
        def embed(index: int) -> np.ndarray:
            batch = images(batches[index])
            if batch.shape[1:] != self._shape:
                raise InputError(
                    f"Images of shape {tuple(batch.shape[1:])} cannot be compared with the real "
                    f"ones, of shape {tuple(self._shape)}. See sample() and images()."
                )
            # as_uint8 turns NaN into black, which must not get a score.
            vectors = self.features(as_uint8(batch)).numpy()
            return vectors if batch.isfinite().all() else vectors * np.nan

        return torch.from_numpy(np.concatenate(self._map(title, embed, batches)))

    @torch.no_grad()
    def _real_images(self, positions: range) -> Tensor:
        indices = self._real_examples[positions.start : positions.stop]
        passes = self._setup.data.train.passes(indices, len(indices))
        parts = [part for own in passes for part in self._images_of(own, positions.start)]
        if len({part.shape[1:] for part in parts}) > 1:
            raise NoImagesError("Samples cannot be compared with real images of several sizes.")
        if not parts:
            raise InputError(f"{len(indices)} real images in a row are damaged. Mend the data.")
        return torch.cat(parts)

    def _images_of(self, indices: Indices, start: int) -> list[Tensor]:
        """Nothing if all are damaged."""
        seed, device = self._setup.settings.val_seed, self._setup.device
        batch, damaged = self._setup.data.train[
            BatchRequest((seed, "real", "data", start), indices)
        ]
        if not (count := len(indices) - len(damaged)):
            return []
        seed_generators(seed, "real", "images", start)
        images = self._setup.recipe.images(to_device(batch, device))
        if not are_images(images, count):
            raise InputError(
                f"images() must return a tensor of shape ({count}, C, H, W) with 1, 3 or "
                f"4 channels, but returned {describe(images)}."
            )
        return [images.to(device)]


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """‖μ₁ - μ₂‖² + tr(Σ₁ + Σ₂ - 2·√(Σ₁Σ₂)), as in Heusel et al. 2017. Rows are vectors.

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

    With samples as points and real images as centres this is precision, and the other way round
    it is recall (Kynkäänniemi et al. 2019).
    """
    points, centres = points.double(), centres.double()
    nearest = (chunk.topk(NEIGHBOURS + 1, largest=False) for chunk in _distances(centres, centres))
    radii = torch.cat([chunk.values[:, -1] for chunk in nearest])  # topk includes the centre itself
    inside = sum(int((chunk <= radii).any(1).sum()) for chunk in _distances(points, centres))
    return inside / len(points)


def _distances(rows: Tensor, columns: Tensor) -> Iterator[Tensor]:
    for chunk in rows.split(math.ceil(_CHUNK_VALUES / len(columns))):
        yield torch.cdist(chunk, columns)


def compare(samples: Tensor, real: Tensor) -> dict[str, float]:
    if not (samples.isfinite().all() and real.isfinite().all()):
        return dict.fromkeys(("frechet", "precision", "recall"), math.nan)
    return {
        "frechet": frechet_distance(samples, real),
        "precision": covered_share(samples, real),
        "recall": covered_share(real, samples),
    }
