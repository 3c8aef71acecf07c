"""What the scores need of a set of images, in memory that does not grow with their number."""

import math
import zipfile
import zlib
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits
from torch import Tensor

from unbroken.datasets.order import Indices, permute
from unbroken.datasets.order.arrangement import digest
from unbroken.datasets.sources.fields import npy_header
from unbroken.errors import InputError
from unbroken.evaluation.conditions import Condition
from unbroken.evaluation.distances import Gaussian
from unbroken.storage import open_parent
from unbroken.storage.folder import read_errors_as_input

KEPT_VECTORS = 10_000  # for KID, precision and recall, which compare every pair
_KEPT_CAPTIONS = 100_000
_ROWS_SUMMED_AT_ONCE = 1024
_MOST_REFERENCE_BYTES = 2**31  # the covariance of 16,384 features

Vectors = NDArray[np.float32]
Moments = tuple[NDArray[np.float64], NDArray[np.float64]]  # the mean and the covariance


class Statistics:
    """Takes at most `total` vectors, batch by batch.

    The same batches in the same order give the same bits, whichever processes computed them.
    """

    def __init__(self, total: int, width: int, seed: int) -> None:
        self.count, self.are_finite = 0, True
        self._total, self._seed = total, seed
        self._most_kept = max(KEPT_VECTORS, width)  # fewer take less room than a covariance
        self._kept: list[Vectors] = []
        self._sums = _Sums() if total > self._most_kept else None

    def add(self, vectors: Vectors) -> None:
        self.are_finite = self.are_finite and bool(np.isfinite(vectors).all())
        if len(vectors) and self.are_finite:
            ranks = _ranks(self.count, len(vectors), self._total, self._seed, "kept")
            self._kept.append(vectors[ranks < self._most_kept])
            if self._sums:
                self._sums.add(vectors)
        self.count += len(vectors)

    def kept(self, device: torch.device) -> Tensor:
        """All vectors if they are few, or else a random choice."""
        return torch.from_numpy(np.concatenate(self._kept)).to(device)

    def gaussian(self, device: torch.device) -> Gaussian:
        """Of all vectors."""
        if self._sums:
            return gaussian_of(self._sums.moments(), device)
        return Gaussian.of_vectors(self.kept(device))

    def state_dict(self) -> dict[str, Any]:
        """Arrays, once all vectors are added."""
        own = {"count": np.array(self.count), "kept": np.concatenate(self._kept)}
        return own | (self._sums.state_dict() if self._sums else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.count, self._kept = int(state["count"]), [state["kept"]]
        if self._sums:
            self._sums.load_state_dict(state)


class _Sums:
    """In float64, and around the first rows' mean, so that the covariance loses no digits."""

    def __init__(self) -> None:
        self._waiting: list[Vectors] = []
        self._count = 0
        self._centre = self._sum = self._products = np.zeros(())

    def add(self, vectors: Vectors) -> None:
        self._waiting.append(vectors)
        if sum(map(len, self._waiting)) >= _ROWS_SUMMED_AT_ONCE:
            self._sum_up()

    def moments(self) -> Moments:
        if self._waiting:
            self._sum_up()
        offset = self._sum / self._count
        scatter = self._products - np.outer(offset, self._sum)
        return self._centre + offset, scatter / (self._count - 1)

    def state_dict(self) -> dict[str, Any]:
        if self._waiting:
            self._sum_up()
        return {"centre": self._centre, "sum": self._sum, "products": self._products}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._count, self._centre = int(state["count"]), state["centre"]
        self._sum, self._products = state["sum"], state["products"]

    def _sum_up(self) -> None:
        rows, self._waiting = np.concatenate(self._waiting, dtype=np.float64), []
        if not self._count:
            self._centre = rows.mean(0)
        rows -= self._centre
        self._count, self._sum = self._count + len(rows), self._sum + rows.sum(0)
        with threadpool_limits(1, "blas"):  # the count changes the bits, and a driver has its own
            self._products = self._products + rows.T @ rows


class RealBatch(NamedTuple):
    vectors: Vectors  # no rows if published statistics stand for the real images
    conditions: list[Condition]  # none for an unconditional model
    digest: str  # of the images


class RealImages:
    """Their statistics, and how often each class or caption occurs among them."""

    def __init__(self, total: int, width: int, seed: int, samples: int) -> None:
        self.statistics = Statistics(total, width, seed)
        self._total, self._seed, self._samples = total, seed, samples
        self.digest, self._seen = "", 0
        self._counts: Counter[Condition] = Counter()
        self._table: tuple[list[Condition], Indices] | None = None

    def add(self, batch: RealBatch) -> None:
        self.statistics.add(batch.vectors)
        self.digest = digest(self.digest, batch.digest)
        ranks = _ranks(self._seen, len(batch.conditions), self._total, self._seed, "kept")
        pairs = zip(batch.conditions, ranks, strict=True)
        self._counts.update(c for c, rank in pairs if c.prompt is None or rank < _KEPT_CAPTIONS)
        self._seen, self._table = self._seen + len(ranks), None

    def conditions(self, positions: range) -> list[Condition]:
        """For these samples. Over all samples, each gets its share of the real images, rounded."""
        if not self._counts:
            return []
        self._table = self._table or (list(self._counts), np.cumsum(list(self._counts.values())))
        distinct, ends = self._table
        # Not the shuffle that chooses the kept vectors, or those would be of the first classes.
        ranks = _ranks(positions.start, len(positions), self._samples, self._seed, "scores")
        places = (2 * ranks + 1) * ends[-1] // (2 * self._samples)
        return [distinct[index] for index in ends.searchsorted(places, "right")]


def _ranks(start: int, count: int, total: int, seed: int, purpose: str) -> Indices:
    """Where a shuffle of `total` rows puts these. The rows themselves may be sorted by class."""
    return permute(np.arange(start, start + count), total, f"{seed}/{purpose}", epoch=0)


def gaussian_of(moments: Moments, device: torch.device) -> Gaussian:
    return Gaussian.of_moments(*(torch.from_numpy(each).to(device) for each in moments))


def read_reference(location: str) -> Moments:
    """`mu` and `sigma` of an .npz, as edm, ADM and pytorch-fid store them."""
    folder, name = open_parent(location)
    shown = folder.show(name)
    try:
        with read_errors_as_input(shown), folder.open(name) as file, zipfile.ZipFile(file) as npz:
            mean, covariance = _read_array(npz, "mu"), _read_array(npz, "sigma")
        if mean.ndim != 1 or not len(mean) or covariance.shape != 2 * mean.shape:
            raise ValueError(f"their shapes are {mean.shape} and {covariance.shape}")
        scale = np.abs(covariance).max()
        if not (np.isfinite(mean).all() and np.isfinite(scale)):
            raise ValueError("they are not finite")
        if np.abs(covariance - covariance.T).max() > 1e-4 * scale:
            raise ValueError("its sigma is not symmetric")
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{shown} is not an .npz with a mean `mu` and a covariance `sigma`: {error}. A pickle "
            "is never loaded: save its arrays with numpy.savez(FILE, mu=mu, sigma=sigma)."
        ) from None
    return mean, covariance


def _read_array(npz: zipfile.ZipFile, name: str) -> NDArray[np.float64]:
    if f"{name}.npy" not in npz.namelist():
        raise ValueError(f"it has no {name}")
    with npz.open(f"{name}.npy") as file:
        shape, is_fortran, dtype = npy_header(file)
        size = math.prod(shape) * dtype.itemsize
        if dtype.kind != "f" or not 0 <= size <= _MOST_REFERENCE_BYTES:
            raise ValueError(f"its {name} is {dtype} of shape {shape}")
        values = np.frombuffer(file.read(size), dtype)
    return values.reshape(shape, order="F" if is_fortran else "C").astype(np.float64)
