"""Post-hoc EMAs: averages that a run never tracked, rebuilt as weighted sums of its snapshots.

The method is from Karras et al. 2024, "Analyzing and Improving the Training Dynamics of Diffusion
Models". An EMA at step s gives the weights after step k the share (1 - βk)·∏(k<j≤s) βj, where the
initial weights count as step 0 with β0 = 0. The paper integrates over continuous time. We sum
over the real steps, which also covers half-lives, ramp-ups and skipped steps.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from unbroken.checkpointing.reader import Checkpoint, CheckpointReader
from unbroken.checkpointing.state_dicts import plain_state_dict, with_values
from unbroken.checkpointing.weight_sets import snapshot_emas, weights_part
from unbroken.errors import DamageError, UnbrokenError
from unbroken.monitoring.events import EventSink, Warned
from unbroken.run.run import Kind, RunReader, checkpoints_in
from unbroken.settings.config import Config
from unbroken.settings.schedules import EmaProfile
from unbroken.settings.schema import Settings
from unbroken.storage import open_folder

Floats = NDArray[np.float64]

MAX_RESIDUAL = 0.05
NO_SNAPSHOTS = (
    "has no snapshots. A run keeps them if it is trained with, say, ema_sigma_rel=[0.05,0.1]."
)
_SUMS_BYTES = 4 * 2**30  # the EMAs whose sums fit in this memory share a pass over the snapshots


class Weighting:
    """Step k's share in the EMA at step s is exp(gain[k] + decay[s]). Logs avoid underflow."""

    def __init__(self, betas: Sequence[float]) -> None:
        with_start = np.array([0.0, *betas])
        self.decay = np.concatenate([[0.0], np.log(np.maximum(with_start[1:], 1e-30)).cumsum()])
        with np.errstate(divide="ignore"):  # a skipped step has β = 1, and no weight
            self.gain = np.log1p(-with_start) - self.decay

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Weighting) and np.array_equal(self.decay, other.decay)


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


class SnapshotBasis:
    """The weightings of the tracked EMAs, at each step that has a snapshot."""

    def __init__(self, tracked: Sequence[Weighting], steps: Sequence[int]) -> None:
        self._tracked = tracked
        self._steps = steps
        self._gram = np.block(
            [[_inner_products(a, steps, b, steps) for b in tracked] for a in tracked]
        )

    def fit(self, target: Weighting, untracked: int = 0) -> Fit:
        """The combination that comes nearest to `target` at the last snapshot's step.

        Whatever share the target gives to the first `untracked` steps counts as an error.
        """
        end = self._steps[-1:]
        overlap = np.concatenate(
            [_inner_products(own, self._steps, target, end)[:, 0] for own in self._tracked]
        )
        if target in self._tracked:  # so that it has the bits of the tracked EMA
            solution = np.zeros_like(overlap)
            solution[(self._tracked.index(target) + 1) * len(self._steps) - 1] = 1
        else:
            solution = np.linalg.lstsq(self._gram, overlap, rcond=1e-10)[0]
            solution /= solution.sum()
        norm = _inner_products(target, end, target, end).item()
        error = solution @ self._gram @ solution - 2 * solution @ overlap + norm
        coefficients = solution.reshape(len(self._tracked), len(self._steps))
        unknown = np.exp(target.decay[end[0]] - target.decay[untracked]) if untracked else 0
        return Fit(coefficients, float(max(np.sqrt(max(error, 0) / norm), unknown)))


def undamaged_steps(snapshots: CheckpointReader, report: EventSink, before: float) -> list[int]:
    steps = []
    for step in (step for step in snapshots.steps() if step < before):
        try:
            snapshots.verify(step)
            steps.append(step)
        except DamageError as error:
            report(Warned(f"Damaged snapshot: {error}. It is left out."))
    return steps


def fit_profiles(
    run: RunReader | None,
    config: Config,
    steps: Sequence[int],
    profiles: Collection[EmaProfile],
    shapes: Settings | None = None,
    examples_before: Callable[[int], int] = lambda _: 0,
) -> dict[EmaProfile, Fit]:
    """At the last of the snapshots' `steps`. Without a `run`, for one that will skip no step.

    A power EMA needs no more. The others need `shapes`, for their ramp-up, and `examples_before`.
    """
    skipped = {step - 1 for step in run.read_log().skipped_steps()} if run else set()
    positions = [(step, examples_before(step)) for step in range(steps[-1])]

    def weighting(profile_in: Callable[[Settings], tuple[EmaProfile, Settings]]) -> Weighting:
        by_stage = {id(stage): profile_in(stage) for stage in config.every_settings()}
        betas = []
        for step, examples in positions:
            profile, settings = by_stage[id(config.at(step).settings)]
            betas.append(1.0 if step in skipped else profile.beta(settings, step, examples))
        return Weighting(betas)

    def tracked(name: str) -> Weighting:
        return weighting(lambda stage: (snapshot_emas(stage)[name], stage))

    def wanted(profile: EmaProfile) -> Weighting:
        own = shapes or config.settings
        return weighting(
            lambda stage: (profile, own.model_copy(update={"batch_size": stage.batch_size}))
        )

    basis = SnapshotBasis(list(map(tracked, snapshot_emas(config.settings))), steps)
    untracked = _untracked_steps(run, config) if run else 0
    return {profile: basis.fit(wanted(profile), untracked) for profile in profiles}


def _untracked_steps(run: RunReader, config: Config) -> int:
    """Those before a fork, unless its source is still there and shows the same tracked EMAs."""
    if not (lineage := run.record.lineage) or not (first := lineage["first_step"]):
        return 0
    with contextlib.suppress(OSError, UnbrokenError):
        manifest = checkpoints_in(open_folder(lineage["checkpoint"]), Kind.CHECKPOINT).manifest(
            first
        )
        widths = manifest.details and manifest.details.settings["ema_sigma_rel"]
        if widths == config.values()["ema_sigma_rel"] and not lineage["options"]["init_ema"]:
            return 0
    return first


def rebuild(
    run: RunReader,
    settings: Settings,
    steps: Sequence[int],
    last: Checkpoint,
    fits: Mapping[EmaProfile, Fit],
    model: nn.Module,
) -> Iterator[tuple[EmaProfile, dict[str, Any]]]:
    """`last` has the tracked EMAs at the last of `steps`. The others are read one at a time.

    `model` tells which weights are averaged. Buffers and frozen weights come from `last`.
    """
    named = plain_state_dict(model, keep_vars=True)
    averaged = [name for name, value in named.items() if getattr(value, "requires_grad", False)]
    per_pass = max(_SUMS_BYTES // (8 * sum(named[name].numel() for name in averaged)), 1)
    profiles, parts = list(fits), list(map(weights_part, snapshot_emas(settings)))
    for start in range(0, len(profiles), per_pass):
        sums = {
            profile: {n: torch.zeros(named[n].shape, dtype=torch.float64) for n in averaged}
            for profile in profiles[start : start + per_pass]
        }
        for column, step in enumerate(steps):
            for row, part in enumerate(parts):
                shares = {p: float(fits[p].coefficients[row, column]) for p in sums}
                if not any(shares.values()):
                    continue
                source = last if step == steps[-1] else run.snapshots.load(step, {part})
                for profile, total in sums.items():
                    for name in averaged if shares[profile] else ():
                        total[name].add_(source.parts[part][name], alpha=shares[profile])
        rest = last.parts[parts[-1]]
        for profile, total in sums.items():
            yield profile, with_values(rest, {n: total[n].to(rest[n].dtype) for n in total})
