"""Train the built-in recipes on the digits with their defaults, and judge 500 samples of each.

    python -m benchmarks.quality [RECIPE ...] [--seed 0] [--workers N] [--keep DIR]

The exit status is 1 if any misses a limit. It needs scikit-learn, whose SVM names the digits.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.metrics import pairwise_distances
from sklearn.svm import SVC

RECIPES = ("reflected", "imle", "seq")
COUNT = 500

Pixels = NDArray[np.float64]  # N×64, in [0, 1]


class Quality(NamedTuple):
    frechet: float
    rarest_digit: float
    nearest_real: float

    def passes(self) -> bool:
        return self.frechet <= 0.5 and self.rarest_digit >= 0.04 and 0.6 <= self.nearest_real <= 1.4


def frechet_distance(first: Pixels, second: Pixels) -> float:
    """|μ1 - μ2|² + tr(Σ1 + Σ2 - 2·√(Σ1·Σ2))."""
    one, two = np.cov(first.T), np.cov(second.T)
    overlap = np.sqrt(np.linalg.eigvals(one @ two).real.clip(0)).sum()
    return float(np.sum((first.mean(0) - second.mean(0)) ** 2) + np.trace(one + two) - 2 * overlap)


def judge(samples: Pixels) -> Quality:
    counts, labels = load_digits(return_X_y=True)
    real = counts / 16
    named = SVC().fit(real, labels).predict(samples)
    return Quality(
        frechet_distance(samples, real),
        np.bincount(named, minlength=10).min() / len(samples),
        float(np.median(pairwise_distances(samples, real).min(1))),
    )


def command(*arguments: object) -> None:
    words = [sys.executable, "-m", "unbroken", *map(str, arguments)]
    if status := subprocess.run(words, stdout=sys.stderr, check=False).returncode:
        sys.exit(status)


def measure(recipe: str, folder: Path, flags: list[str]) -> tuple[Quality, float]:
    """With the seconds that training took, for `seq` over both stages."""
    run, start = folder / recipe, time.monotonic()
    if recipe == "seq":
        command("train", "vae", "--run-dir", folder / "vae", *flags)
        flags = [f"vae={folder / 'vae'}", *flags]
    command("train", recipe, "--run-dir", run, *flags)
    seconds = time.monotonic() - start
    command("sample", run, "--count", COUNT, "--out", folder / f"{recipe}.npz")
    return judge(np.load(folder / f"{recipe}.npz")["images"].reshape(COUNT, -1) / 255), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=RECIPES, metavar="RECIPE")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, help="train on Ray, not in one process")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the runs and samples here")
    arguments = parser.parse_args()
    place = ["--workers", arguments.workers] if arguments.workers else ["--local"]
    with tempfile.TemporaryDirectory(prefix="quality-") as scratch:
        folder, flags = arguments.keep or Path(scratch), [f"seed={arguments.seed}", *place]
        results = {recipe: measure(recipe, folder, flags) for recipe in arguments.recipes}

    print("recipe     Fréchet ≤ 0.5  rarest digit ≥ 4%  nearest real in 0.6..1.4  seconds")
    for recipe, (quality, seconds) in results.items():
        frechet, rarest, nearest = quality
        verdict = "" if quality.passes() else "  MISS"
        print(f"{recipe:9}{frechet:15.3f}{rarest:19.1%}{nearest:26.2f}{seconds:9.0f}{verdict}")
    sys.exit(not all(quality.passes() for quality, _ in results.values()))


if __name__ == "__main__":
    main()
