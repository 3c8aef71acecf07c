"""`unbroken ema`: rebuild EMAs that a run never tracked from its snapshots, and save the best.

The method is from Karras et al. 2024, "Analyzing and Improving the Training Dynamics of Diffusion
Models". An EMA at step s gives the weights after step k the share (1 - βk)·∏(k<j≤s) βj, where the
initial weights count as step 0 with β0 = 0. The paper integrates over continuous time. We sum
over the real steps, which also covers half-lives, ramp-ups and skipped steps.
"""

import contextlib
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from unbroken.checkpointing.metrics import Metric, finite_or_none, require_metric, score_of
from unbroken.checkpointing.reader import CheckpointReader
from unbroken.checkpointing.staging import Staging
from unbroken.checkpointing.state_dicts import plain_state_dict
from unbroken.checkpointing.weight_sets import snapshot_emas, weights_part
from unbroken.determinism.numerics import local_device
from unbroken.errors import DamageError, InputError, UnbrokenError
from unbroken.evaluation.evaluator import Evaluator
from unbroken.evaluation.trained import ModelLoader
from unbroken.monitoring.events import EventSink, Info, Warned
from unbroken.recipes.importer import own_imports
from unbroken.recipes.setup import Setup
from unbroken.run.choosing_code import recipe_to_read
from unbroken.run.layout import write_output
from unbroken.run.run import Kind, RunReader, checkpoints_in
from unbroken.settings.bounds import check_counts
from unbroken.settings.config import Config, resolve
from unbroken.settings.schedules import EMA_SETTINGS, EmaProfile, alike_halflives, ema_profiles
from unbroken.settings.schema import Settings
from unbroken.storage import open_folder
from unbroken.storage.location import LocationLike

Floats = NDArray[np.float64]

_SHAPE_KEYS = ("ema_rampup_ratio", "ema_rate_warmup")
_DEFAULT_WIDTHS = (0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25)
_SUMS_BYTES = 4 * 2**30  # the EMAs whose sums fit in this memory share a pass over the snapshots


class Weighting:
    """Step k's share in the EMA at step s is exp(gain[k] + decay[s]). Logs avoid underflow."""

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
        solution = np.linalg.lstsq(self._gram, overlap, rcond=1e-10)[0]
        solution /= solution.sum()
        norm = _inner_products(target, end, target, end).item()
        error = solution @ self._gram @ solution - 2 * solution @ overlap + norm
        coefficients = solution.reshape(len(self._tracked), len(self._steps))
        unknown = np.exp(target.decay[end[0]] - target.decay[untracked]) if untracked else 0
        return Fit(coefficients, float(max(np.sqrt(max(error, 0) / norm), unknown)))


@own_imports()
def rebuild_emas(
    location: LocationLike,
    given: Mapping[str, Any],
    out: LocationLike | None,
    max_residual: float,
    report: EventSink,
    new_code: bool = False,
) -> None:
    wanted = {key: given[key] for key in (*EMA_SETTINGS, *_SHAPE_KEYS) if key in given}
    run = RunReader(location)
    changes = {key: given[key] for key in given.keys() - wanted.keys()}
    loader = ModelLoader(run, recipe_to_read(run, None, new_code, report), changes, needs_data=True)
    steps = _undamaged_steps(run.snapshots, report)
    settings = _target_settings(loader.config, wanted)
    if warning := alike_halflives(settings, steps[-1]):
        report(Warned(warning))

    tracked = next(iter(snapshot_emas(loader.config.settings)))
    last = run.snapshots.load(steps[-1], {weights_part(tracked), "recipe"})
    with loader.build(last, tracked, local_device(), report) as setup:
        last.parts.clear()  # the model has its own copy. `last.frozen` serves every snapshot.
        evaluator = Evaluator(setup)
        by_loss = "val_loss" if setup.data.validation_size else "train_eval_loss"
        metric = Metric.parse(settings.keep_best_metric or by_loss).quantity
        ranking = settings.model_copy(update={"keep_best_metric": metric})

        fits = _fit(run, setup, settings, steps)
        good = {profile: fit for profile, fit in fits.items() if fit.residual <= max_residual}
        report(Info(f"Step {steps[-1]}, from snapshots at {len(steps)} steps:"))
        for profile in (profile for profile in fits if profile not in good):
            report(Info(f"{_row(profile, fits[profile])}  refused: above {max_residual:.2%}"))
        best: tuple[float, EmaProfile, dict[str, Any]] | None = None
        for profile, weights in _rebuild(run.snapshots, steps, good, setup):
            metrics = evaluator.score(weights, full=metric != "val_loss")
            require_metric("keep_best_metric", metric, metrics)
            report(Info(f"{_row(profile, good[profile])}  {metric} {metrics[metric]:.6g}"))
            score = score_of(ranking, finite_or_none(metrics))
            if score is not None and (best is None or score < best[0]):
                best = score, profile, weights
    if best is None:
        raise InputError(
            "No profile could be rebuilt well enough. Short averages need more snapshots "
            "(ema_snapshots), or a higher --max-residual."
        )
    _, profile, weights = best
    name = f"posthoc/step-{steps[-1]:08d}-{profile.setting}-{profile.value:g}.th"
    file = io.BytesIO()
    torch.save(Staging().copy({"weights": weights})["weights"], file)
    where = write_output(out or run.folder.child(name).location, file.getvalue())
    report(Info(f"Saved {profile.setting}={profile.value:g} to {where}"))


def _row(profile: EmaProfile, fit: Fit) -> str:
    return f"  {f'{profile.setting}={profile.value:g}':<26}residual {fit.residual:7.2%}"


def _undamaged_steps(snapshots: CheckpointReader, report: EventSink) -> list[int]:
    steps = []
    for step in snapshots.steps():
        try:
            snapshots.verify(step)
            steps.append(step)
        except DamageError as error:
            report(Warned(f"Damaged snapshot: {error}. It is left out."))
    if not steps:
        raise InputError(
            f"{snapshots.folder} has no snapshots. A run keeps them if it is trained with, "
            "say, ema_sigma_rel=[0.05,0.1]."
        )
    return steps


def _target_settings(config: Config, wanted: Mapping[str, Any]) -> Settings:
    profiles = dict.fromkeys(EMA_SETTINGS) | dict(wanted)
    if all(profiles[key] is None for key in EMA_SETTINGS):
        profiles["ema_sigma_rel"] = _DEFAULT_WIDTHS
    values = config.values() | {config.key("changes"): None} | profiles
    settings = resolve(type(config.options), {}, values).settings
    check_counts(settings, config.values())
    return settings


def _fit(
    run: RunReader, setup: Setup, targets: Settings, steps: list[int]
) -> dict[EmaProfile, Fit]:
    skipped = {step - 1 for step in run.read_log().skipped_steps()}
    order = setup.data.order
    positions = [(step, order.examples_before(step)) for step in range(steps[-1])]

    def weighting(profile_in: Callable[[Settings], tuple[EmaProfile, Settings]]) -> Weighting:
        by_stage = {id(stage): profile_in(stage) for stage in setup.config.every_settings()}
        betas = []
        for step, examples in positions:
            profile, settings = by_stage[id(setup.config.at(step).settings)]
            betas.append(1.0 if step in skipped else profile.beta(settings, step, examples))
        return Weighting(betas)

    def tracked(name: str) -> Weighting:
        return weighting(lambda stage: (snapshot_emas(stage)[name], stage))

    def wanted(profile: EmaProfile) -> Weighting:
        return weighting(
            lambda stage: (profile, targets.model_copy(update={"batch_size": stage.batch_size}))
        )

    basis = SnapshotBasis(list(map(tracked, snapshot_emas(setup.config.settings))), steps)
    untracked = _untracked_steps(run, setup.config)
    return {profile: basis.fit(wanted(profile), untracked) for profile in ema_profiles(targets)}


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


def _rebuild(
    snapshots: CheckpointReader, steps: list[int], fits: Mapping[EmaProfile, Fit], setup: Setup
) -> Iterator[tuple[EmaProfile, dict[str, Any]]]:
    """Reads one file at a time. Buffers and frozen weights come from the last snapshot."""
    named = plain_state_dict(setup.model, keep_vars=True)
    averaged = [name for name, value in named.items() if getattr(value, "requires_grad", False)]
    per_pass = max(_SUMS_BYTES // (8 * sum(named[name].numel() for name in averaged)), 1)
    profiles = list(fits)
    for start in range(0, len(profiles), per_pass):
        sums = {
            profile: {n: torch.zeros(named[n].shape, dtype=torch.float64) for n in averaged}
            for profile in profiles[start : start + per_pass]
        }
        for column, step in enumerate(steps):
            for row, part in enumerate(map(weights_part, snapshot_emas(setup.config.settings))):
                snapshot = snapshots.load(step, {part}).parts[part]
                for profile, total in sums.items():
                    share = float(fits[profile].coefficients[row, column])
                    for name in averaged:
                        total[name].add_(snapshot[name], alpha=share)
        for profile, total in sums.items():
            yield profile, snapshot | {name: total[name].to(snapshot[name].dtype) for name in total}
