"""Scoring a model's samples against real images, in batches that any process can compute."""

import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from unbroken import __version__
from unbroken.checkpointing.metrics import OF_PAPERS, frechet_name
from unbroken.datasets.batches import BatchRequest, to_device
from unbroken.datasets.order import Indices
from unbroken.datasets.order.arrangement import digest
from unbroken.determinism.digests import joint_digest
from unbroken.determinism.randomness import seed_generators
from unbroken.errors import InputError
from unbroken.evaluation.conditions import Condition, ConditionReader
from unbroken.evaluation.distances import (
    NEIGHBOURS,
    covered_share,
    frechet_distance,
    kernel_distance,
)
from unbroken.evaluation.features import features_name, load_features
from unbroken.evaluation.sampling import Sampler, batch_ranges
from unbroken.evaluation.statistics import (
    RealBatch,
    RealImages,
    Statistics,
    Vectors,
    gaussian_of,
    read_reference,
)
from unbroken.recipes.recipe import NoImagesError, require_sample
from unbroken.recipes.setup import Setup
from unbroken.samples.returned import are_images, as_uint8, describe
from unbroken.settings import limits
from unbroken.settings.schema import NAMED_FEATURES, Settings
from unbroken.storage import open_parent
from unbroken.storage.folder import read_errors_as_input
from unbroken.storage.location import is_uri

_PAPERS_SAMPLES = 50_000
_IMAGES_TRIED = 8  # at the start
_UNLIKE_IMAGES_TRIED = 64  # if some may be damaged or of other sizes


class SampleScorer:
    """Embed the real batches, then the samples' batches, add each in order, and `compare`."""

    def __init__(self, setup: Setup) -> None:
        """Tries the features on real images, so that a fault shows now and not hours later."""
        require_sample(setup.recipe)
        self._setup = setup
        settings, size = setup.settings, setup.data.order.size
        limits.SCORED_SAMPLES.check(settings.eval_samples, "eval_samples")  # a stored one too
        if size <= NEIGHBOURS:
            raise InputError(f"{size} training images are too few to compare samples with.")
        reference = settings.eval_reference
        self._moments = None if reference is None else read_reference(reference)
        seed_generators(settings.val_seed, "features")
        self.features = load_features(settings.eval_features or "pixels", setup.device)
        by_default = size if self.features.name in OF_PAPERS else settings.eval_samples
        wanted = settings.eval_samples if reference else settings.eval_real_images or by_default
        self._real_count = min(size, wanted)
        self._shape: torch.Size | None = None
        self._try_out()

    def _try_out(self) -> None:
        setup, settings = self._setup, self._setup.settings
        may_differ = setup.data.train.arrangement.key_names or settings.skip_damaged
        count = min(self._real_count, _UNLIKE_IMAGES_TRIED if may_differ else _IMAGES_TRIED)
        indices = setup.data.first_order.sample(count, settings.val_seed)
        if not (batches := list(self._loaded(indices, 0))):
            raise InputError(f"{count} real images in a row are damaged. Mend the data.")
        images = vectors = None
        if self._moments:  # the data may be latents, with no images to try
            self._width = len(self._moments[0])
            if self.features.name in OF_PAPERS:
                self._vectors(torch.zeros(2, 3, 8, 8, dtype=torch.uint8, device=setup.device))
        else:
            images = _joined([self._images_of(batch, count, 0) for batch, count in batches])
            self._shape = images.shape[1:]
            vectors = self.features(as_uint8(images[:2]))
            self._width = vectors.shape[1]
        # These tell whether free options have changed the real images, or anything their features.
        self.tried_data = joint_digest([self._real_count, indices, batches, images])
        self._tried_vectors = joint_digest(vectors)
        largest = max(batches, key=lambda each: each[1])
        self._conditions = ConditionReader(setup.recipe, *largest)

    @property
    def names(self) -> list[str]:
        """Of the scores, with the Fréchet distance first."""
        features, samples = self.features.name, self._setup.settings.eval_samples
        is_whole = self._moments or self._real_count == self._setup.data.order.size
        frechet = frechet_name(features, samples, None if is_whole else self._real_count)
        return [frechet, *(f"{score}_{features}" for score in self._pairwise)]

    @property
    def _pairwise(self) -> tuple[str, ...]:
        """Published statistics hold no vectors to make pairs of."""
        kid = () if self.features.name == "pixels" else ("kid",)
        return () if self._moments else (*kid, "precision", "recall")

    @property
    def method(self) -> dict[str, Any]:
        return {
            "features": self.features.description,
            "samples": self._setup.settings.eval_samples,
            "real_images": None if self._moments else self._real_count,
            "reference": self._setup.settings.eval_reference,
        }

    @property
    def cache_key(self) -> str | None:
        """For the real images' statistics. Pixels cost no more than reading the images does."""
        if self._moments or self.features.name == "pixels":
            return None
        device, settings = self._setup.device, self._setup.settings
        is_gpu = device.type == "cuda"
        hardware = torch.cuda.get_device_name(device) if is_gpu else torch.get_num_threads()
        software = __version__, str(torch.__version__), settings.deterministic
        batches = settings.val_seed, settings.sample_batch_size
        features = self.features.name, scoring_identity(settings), self._tried_vectors
        return joint_digest([self.tried_data, batches, features, hardware, software])

    @property
    def real_batches(self) -> list[range]:
        is_needed = not self._moments or self._conditions.is_conditional
        return self._batches(self._real_count) if is_needed else []

    @property
    def sample_batches(self) -> list[range]:
        return self._batches(self._setup.settings.eval_samples)

    def _batches(self, count: int) -> list[range]:
        return batch_ranges(count, self._setup.settings.sample_batch_size)

    def new_real(self) -> RealImages:
        settings = self._setup.settings
        return RealImages(self._real_count, self._width, settings.val_seed, settings.eval_samples)

    def new_samples(self) -> Statistics:
        settings = self._setup.settings
        return Statistics(settings.eval_samples, self._width, settings.val_seed)

    def embed_real(self, positions: range, with_vectors: bool = True) -> RealBatch:
        indices = self._real_examples[positions.start : positions.stop]
        images, conditions = [], []
        for batch, count in self._loaded(indices, positions.start):
            conditions += self._conditions(batch, count)
            if not self._moments:
                images.append(self._images_of(batch, count, positions.start))
        none = np.empty((0, self._width), np.float32)
        vectors = self._vectors(_joined(images)) if images and with_vectors else none
        return RealBatch(vectors, conditions, joint_digest(images))

    def embed_samples(
        self, model: nn.Module, positions: range, conditions: Sequence[Condition]
    ) -> Vectors:
        """`conditions` come from `RealImages`. Without any labels, the classes take turns."""
        settings = self._setup.settings
        # A sampler takes the entry at each position, modulo the list's length.
        turned = [
            conditions[(i - positions.start) % len(positions)] for i in range(len(conditions))
        ]
        labels = [each.label for each in turned if each.label is not None]
        prompts = [each.prompt for each in turned if each.prompt is not None]
        count, seed = settings.eval_samples, settings.val_seed
        sampler = Sampler(self._setup, model, count, seed, labels, prompts)
        return self._vectors(sampler.images(positions))

    def compare(self, samples: Statistics, real: RealImages) -> dict[str, float]:
        device, theirs = self._setup.device, real.statistics
        if not (samples.are_finite and theirs.are_finite):
            return dict.fromkeys(self.names, math.nan)
        if not self._moments and theirs.count <= NEIGHBOURS:
            raise InputError(f"Only {theirs.count} real images are undamaged. Mend the data.")
        fitted = gaussian_of(self._moments, device) if self._moments else theirs.gaussian(device)
        values = [frechet_distance(samples.gaussian(device), fitted)]
        if self._pairwise:
            drawn, known = samples.kept(device), theirs.kept(device)
            values += [kernel_distance(drawn, known)] if "kid" in self._pairwise else []
            values += [covered_share(drawn, known), covered_share(known, drawn)]
        return dict(zip(self.names, values, strict=True))

    @functools.cached_property
    def _real_examples(self) -> Indices:
        """From all over the data. Shards are read in order, so that each block is fetched once."""
        data = self._setup.data
        indices = data.first_order.sample(self._real_count, self._setup.settings.val_seed)
        return data.train.arrangement.in_stored_order(indices)

    def _vectors(self, images: Tensor) -> Vectors:
        if self._shape not in (None, images.shape[1:]):
            raise InputError(
                f"Images of shape {tuple(images.shape[1:])} cannot be compared with the real "
                f"ones, of shape {tuple(self._shape or ())}. See sample() and images()."
            )
        vectors = self.features(as_uint8(images.to(self._setup.device))).numpy()
        if vectors.shape[1] != self._width:
            raise InputError(
                f"The real images have {self._width:,} features each, and "
                f"{self.features.description} gives {vectors.shape[1]:,}. Give the --features "
                "that the reference was computed with, such as inception, or eval_reference=null."
            )
        # as_uint8 turns NaN into black, which must not get a score.
        return vectors if images.isfinite().all() else vectors * np.nan

    def _loaded(self, indices: Indices, start: int) -> Iterator[tuple[Any, int]]:
        """A batch for each bucket, on the device, with its number of undamaged examples."""
        train, seed = self._setup.data.train, self._setup.settings.val_seed
        for own in train.passes(indices, len(indices)):
            batch, damaged = train[BatchRequest((seed, "real", "data", start), own)]
            if count := len(own) - len(damaged):
                yield to_device(batch, self._setup.device), count

    @torch.no_grad()
    def _images_of(self, batch: Any, count: int, start: int) -> Tensor:
        seed_generators(self._setup.settings.val_seed, "real", "images", start)
        images = self._setup.recipe.images(batch)
        if not are_images(images, count):
            raise InputError(
                f"images() must return a tensor of shape ({count}, C, H, W) with 1, 3 or "
                f"4 channels, but returned {describe(images)}."
            )
        return images.to(self._setup.device)


def _joined(parts: list[Tensor]) -> Tensor:
    if len({part.shape[1:] for part in parts}) > 1:
        raise NoImagesError("Samples cannot be compared with real images of several sizes.")
    return torch.cat(parts)


def default_changes(features: str) -> dict[str, Any]:
    """What `eval --features` implies: with the papers' features, the papers' counts."""
    is_of_papers = features_name(features) in OF_PAPERS
    return {"eval_samples": _PAPERS_SAMPLES, "eval_real_images": None} if is_of_papers else {}


def scoring_identity(settings: Settings) -> str:
    """A digest of what the files that `eval_features` and `eval_reference` name hold."""
    features, reference = settings.eval_features, settings.eval_reference
    files = [] if features in (None, *NAMED_FEATURES) else [str(features)]
    if files and not is_uri(files[0]) and (path := Path(files[0])).is_dir():
        files = [str(file) for file in sorted(path.iterdir()) if file.is_file()]
    content = xxhash.xxh3_128()
    for folder, name in map(open_parent, files):
        if folder.stamp(name):  # or else loading the features will say what is wrong
            with read_errors_as_input(folder.show(name)), folder.open(name) as file:
                while block := file.read(2**24):
                    content.update(block)
    return digest(content.hexdigest(), *(read_reference(reference) if reference else ()))
