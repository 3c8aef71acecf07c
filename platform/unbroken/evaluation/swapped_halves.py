"""Finding out whether a loss depends on how its batch is cut.

Take half batches a and b. With one seed, a mean over examples has
L(a+a) + L(b+b) = L(a+b) + L(b+a), each L times its count of targets. Noise goes by position, so it
cancels. Where it does not, as when padding changes its shape, it is as often positive as negative.
So a difference counts only if it has one sign under every seed, or if other counts remove it.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from unbroken.datasets.batches import Batches, BatchRequest
from unbroken.datasets.order import Indices
from unbroken.datasets.order.arrangement import text_in
from unbroken.determinism.randomness import generators_preserved
from unbroken.errors import DamagedExampleError
from unbroken.evaluation.small_batches import Mean, SmallBatches, small_batches
from unbroken.parallel.sharding.layout import Layout
from unbroken.recipes.phase import Loss
from unbroken.recipes.recipe import overrides
from unbroken.recipes.setup import Setup
from unbroken.recipes.whole_batch import ENCODER, is_whole_batch, mean_of_rows

Halves = Sequence[Sequence[Any]]

HALVES = 4
_LARGEST_HALF = 4  # examples. Larger ones cost more, and differ less from each other.
_SEEDS = 24  # noise alone has one sign under so many in one check out of 8 million
_FITTED_SEEDS = 4  # under one seed, noise may look like other counts
_GROWTH = 0.1  # a sum grows by 100% with its batch, and InfoNCE at first by 33% or more
_UNEXPLAINED = 0.01  # the share of the differences that the best counts may leave

DECLARATION = "uses_microbatch_statistics = True"


class Swaps:
    """Of one loss, in training mode or in eval mode."""

    def __init__(self, batches: SmallBatches, loss: Loss, halves: Halves, training: bool) -> None:
        def measure(numbers: tuple[int, ...], seed: int, exact: bool) -> Mean:
            examples = [example for number in numbers for example in halves[number]]
            return batches.mean(loss, examples, seed, training, exact)

        self._count, self._measure, self._mean = len(halves), measure, functools.cache(measure)

    def differs(self) -> bool:
        """The quick test, which a sound loss may fail through noise or TF32."""
        return any(self._sign(pair, 0, exact=False) for pair in self._pairs)

    def always_differs(self) -> bool:
        """With one sign, under every seed."""
        signs = (functools.partial(self._sign, p, exact=self._needs_fp32) for p in self._pairs)
        return self.differs() and any(map(self._keeps_sign, signs))

    def grows(self) -> bool:
        """Whether a half batch has a much larger loss when it is given twice. No swap shows it."""

        def sign(seed: int) -> int:
            once, twice = (self._mean((seed % self._count,) * n, seed, False) for n in (1, 2))
            return abs(twice.value) > (1 + _GROWTH) * abs(once.value) + twice.rounding

        return self._keeps_sign(sign)

    def has_other_counts(self) -> bool:
        """Whether it is a weighted mean after all, but not with the counts that we know."""
        if not self.differs() or len(halves := self._usable) < 3:  # two always have such counts
            return False
        exact, blocks, known = self._needs_fp32, [], []
        for seed in range(_FITTED_SEEDS):
            if not any(self._sign(pair, seed, exact) for pair in self._pairs):
                return False
            means = np.array([[self._mean((a, b), seed, exact) for b in halves] for a in halves])
            if not np.isfinite(means).all():
                return False
            values, counts = means[..., 0], means[..., 1]
            # A column for each half: what one target in it adds to the differences of all swaps.
            units = np.eye(len(halves))
            blocks.append(np.stack([_differences((u[:, None] + u) * values) for u in units], 1))
            known.append(_differences(counts * values) / np.linalg.norm(counts.diagonal() / 2))
            _, sizes, vectors = np.linalg.svd(np.concatenate(blocks))
            removing = vectors[sizes < _UNEXPLAINED * np.linalg.norm(known)]
            # Equal halves leave a choice of counts. Take those nearest to equal ones.
            if not (removing.T @ removing.sum(1) > 0).all():
                return False
        return self._repeats(seed=0)

    @functools.cached_property
    def _usable(self) -> list[int]:
        """A half without a target has no mean."""
        means = [self._mean((number, number), 0, False) for number in range(self._count)]
        return [n for n, mean in enumerate(means) if mean.targets and math.isfinite(mean.value)]

    @property
    def _pairs(self) -> list[tuple[int, int]]:
        """Far apart, in case the data is sorted."""
        middle = len(self._usable) // 2
        return list(zip(self._usable, self._usable[middle:], strict=False))[:2] if middle else []

    @functools.cached_property
    def _needs_fp32(self) -> bool:
        """Without noise, TF32's rounding would have one sign under every seed too."""
        return self._repeats(seed=1)

    def _sign(self, pair: tuple[int, int], seed: int, exact: bool) -> int:
        """Of the difference that swapping makes. 0 within rounding, and for a loss that is NaN."""
        a, b = pair
        means = [self._mean(numbers, seed, exact) for numbers in ((a, a), (b, b), (a, b), (b, a))]
        sums = [mean.targets * mean.value for mean in means]
        difference = sums[0] + sums[1] - sums[2] - sums[3]
        rounding = sum(mean.targets * mean.rounding for mean in means)
        return (difference > rounding) - (difference < -rounding)

    def _keeps_sign(self, sign: Callable[[int], int]) -> bool:
        """A loss that keeps state between its calls proves nothing here. Audits report it."""
        first = sign(0)
        return bool(first) and all(sign(s) == first for s in range(_SEEDS)) and self._repeats(0)

    def _repeats(self, seed: int) -> bool:
        """Whether a new call under this seed gives what the first call gave under seed 0."""
        pair = self._pairs[0] if self._pairs else (0, 0)
        first, again = self._mean(pair, 0, False), self._measure(pair, seed, False)
        return abs(first.value - again.value) <= first.rounding


def _differences(sums: np.ndarray) -> np.ndarray:
    """What is left of a table once a term for each row and one for each column are taken off."""
    return (sums - sums.mean(0) - sums.mean(1, keepdims=True) + sums.mean()).ravel()


def half_size(batch_size: int) -> int:
    return min(max(batch_size // 2, 1), _LARGEST_HALF)


def fetch_halves(setup: Setup, batches: Batches, candidates: Indices, size: int) -> Halves | None:
    """From the first candidates that share a bucket. Too few are repeated."""
    keys = batches.arrangement.keys(candidates)
    indices = np.resize(candidates[keys == keys[0]], HALVES * size)
    with generators_preserved(), contextlib.suppress(DamagedExampleError):
        examples, _ = batches.examples(BatchRequest(("swap", "examples"), indices))
        # A data set may return whole batches, which cannot be taken apart.
        if isinstance(examples, list) and (size := len(examples) // HALVES):
            if _counts_uneven_labels(setup, batches):
                examples[:size] = map(_with_fewer_targets, examples[:size])
            return [examples[number * size : (number + 1) * size] for number in range(HALVES)]
    return None


def _counts_uneven_labels(setup: Setup, batches: Batches) -> bool:
    has_documents = any(own.has_documents for own in text_in(batches.dataset))
    return has_documents and not overrides(setup.recipe, "count_targets")


def _with_fewer_targets(example: Any) -> Any:
    """Packed sequences differ by so few targets that rounding would hide a wrong count."""
    labels = example.get("labels") if isinstance(example, dict) else None
    if not isinstance(labels, Tensor) or labels.shape != np.shape(example.get("position_ids")):
        return example
    so_far = (labels != -100).cumsum(0)
    return example | {"labels": labels.masked_fill(so_far > so_far[-1] // 4 + 1, -100)}


def losses_of(setup: Setup) -> Iterator[tuple[str, Loss]]:
    """Each with its name in a message."""
    recipe = setup.recipe
    losses: dict[str, Loss] = {f"{type(recipe).__name__}.loss": recipe.loss}
    if overrides(recipe, "build_phases"):  # otherwise no optimizer need be built
        losses = {f"The loss of the phase {name}": each.loss for name, each in setup.phases.items()}
    for name, loss in losses.items():
        if is_whole_batch(loss):  # of which only the first half sees the cut
            yield f"{type(recipe).__name__}.{ENCODER}", functools.partial(mean_of_rows, recipe)
        else:
            yield name, loss


def about_counts(setup: Setup, loss: str, consequence: str) -> str:
    if setup.counts_targets and not overrides(setup.recipe, "count_targets"):
        return (
            f"{loss} averages over other terms than the labels that are not -100. {consequence} "
            "Add a method that counts them. For a mean over all tokens or over sequences:\n"
            '    def count_targets(self, batch): return batch["input_ids"].numel()\n'
            f"To keep a mean of the batches' means instead, add to the recipe: {DECLARATION}"
        )
    if setup.counts_targets:
        fault = f"{loss} averages over other terms than count_targets counts"
        mend = "Correct count_targets"
    else:
        fault = f"{loss} averages over terms whose number differs between examples, such as tokens"
        mend = "Add a method that counts them"
    return (
        f"{fault}. {consequence} {mend}, as in:\n"
        '    def count_targets(self, batch): return (batch["labels"][:, 1:] != -100).sum()\n'
        f"To keep a mean of the batches' means instead, add to the recipe: {DECLARATION}"
    )


def fault_of_validation(
    setup: Setup, weights: Mapping[str, Any], layout: Layout, batch_size: int
) -> str | None:
    """Why val_loss would be wrong in passes of `batch_size`, if it would.

    Only a weighted mean has a right value for the whole set. In-batch negatives are left alone.
    """
    batches, total, size = setup.data.validation, setup.data.validation_size, half_size(batch_size)
    if not batches or total <= batch_size or setup.recipe.uses_microbatch_statistics:
        return None
    starts = np.arange(HALVES) * math.ceil(total / HALVES)  # consecutive examples share a block
    candidates = (starts + np.arange(size * HALVES)[:, None]) % total
    candidates = np.concatenate([candidates[:size].T.ravel(), candidates[size:].ravel()])
    if not (halves := fetch_halves(setup, batches, candidates, size)):
        return None
    with small_batches(setup, weights, layout, batches) as small:
        for name, loss in losses_of(setup):
            if not name.endswith(ENCODER) and Swaps(small, loss, halves, False).has_other_counts():
                return about_counts(setup, name, "val_loss would weight its batches wrongly.")
    return None
