"""Fitting one EMA from snapshots of others (Karras et al. 2024, "Analyzing and Improving the
Training Dynamics of Diffusion Models").

An EMA at step s is a weighting of the weights after each step k: (1 - βk)·∏(k<j≤s) βj, where the
initial weights count as step 0 with β0 = 0. The paper integrates over continuous time. Summing
over the real steps also covers half-lives, ramp-ups and skipped steps.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


class Weighting:
    """In logarithms, step k has `gain[k] + decay[s]` in the EMA at step s. Products underflow."""

    def __init__(self, betas: Sequence[float]) -> None:
        with_start = np.array([0.0, *betas])
        self.decay = np.concatenate([[0.0], np.log(np.maximum(with_start[1:], 1e-30)).cumsum()])
        with np.errstate(divide="ignore"):  # a skipped step has β = 1, and no weight
            self.gain = np.log1p(-with_start) - self.decay


def _inner_products(
    first: Weighting, first_steps: Sequence[int], second: Weighting, second_steps: Sequence[int]
) -> Floats:
    shared = np.logaddexp.accumulate(first.gain + second.gain)
    rows, columns = np.array(first_steps)[:, None], np.array(second_steps)[None, :]
    return np.exp(first.decay[rows] + second.decay[columns] + shared[np.minimum(rows, columns)])


@dataclass(frozen=True)
class Fit:
    coefficients: Floats  # by tracked EMA, then by snapshot; they sum to 1
    residual: float  # the L2 error of the fitted weighting, as a share of the target's norm


class Snapshots:
    """The weightings of the tracked EMAs, at each step that has a snapshot."""

    def __init__(self, tracked: Sequence[Weighting], steps: Sequence[int]) -> None:
        self._tracked = tracked
        self._steps = steps
        self._gram = np.block(
            [[_inner_products(a, steps, b, steps) for b in tracked] for a in tracked]
        )

    def fit(self, target: Weighting) -> Fit:
        """The combination that comes nearest to `target` at the last snapshot's step."""
        end = self._steps[-1:]
        overlap = np.concatenate(
            [_inner_products(own, self._steps, target, end)[:, 0] for own in self._tracked]
        )
        solution = np.linalg.lstsq(self._gram, overlap, rcond=1e-10)[0]
        solution /= solution.sum()
        norm = _inner_products(target, end, target, end).item()
        error = solution @ self._gram @ solution - 2 * solution @ overlap + norm
        coefficients = solution.reshape(len(self._tracked), len(self._steps))
        return Fit(coefficients, float(np.sqrt(max(error, 0) / norm)))
