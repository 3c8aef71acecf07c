"""`unbroken ema`: EMAs that a run never tracked, rebuilt from its snapshots and scored."""

import io
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from unbroken.checkpointing.plain_names import plain_state_dict
from unbroken.checkpointing.shelf import Shelf
from unbroken.checkpointing.staging import Staging
from unbroken.errors import DamageError, InputError
from unbroken.events import Report, Said, Warned
from unbroken.inspection.profiles import Fit, Snapshots, Weighting
from unbroken.inspection.stored_run import StoredRun, write_output
from unbroken.recipes.recipe import instantiate, restore
from unbroken.rundir.directory import LOG, SNAPSHOTS
from unbroken.rundir.rows import finite_or_none
from unbroken.schedules import EMA_SETTINGS, EmaProfile, alike_halflives, ema_profiles
from unbroken.settings.config import resolve
from unbroken.settings.schema import Settings
from unbroken.storage import Location
from unbroken.training.arithmetic import arithmetic, local_device
from unbroken.training.evaluation import Evaluator
from unbroken.training.ranking import require_ranking_metric, score_of
from unbroken.training.state import Data, State, snapshot_parts

_SHAPE_KEYS = ("ema_rampup_ratio", "ema_rate_warmup")
_DEFAULT_WIDTHS = (0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25)
_SUMS_BYTES = 4 * 2**30  # as many targets as fit in this share one pass over the snapshots


def rebuild_emas(
    location: Location,
    given: Mapping[str, Any],
    out: Location | None,
    max_residual: float,
    report: Report,
) -> None:
    wanted = {key: given[key] for key in (*EMA_SETTINGS, *_SHAPE_KEYS) if key in given}
    run = StoredRun.open(location, {key: given[key] for key in given.keys() - wanted.keys()})
    shelf = Shelf(run.folder, SNAPSHOTS)
    steps = _sound_snapshots(shelf, report)
    settings = _target_settings(run, wanted)
    if warning := alike_halflives(settings, steps[-1]):
        report(Warned(warning))

    device = local_device()
    with arithmetic(run.config.settings, device):
        recipe = instantiate(run.recipe_type, run.config, device)
        evaluator = Evaluator.alone(recipe)
        data, state = evaluator.data, evaluator.state
        run.check_data(data, report)
        restore(recipe, steps[-1], shelf.load(steps[-1], {"recipe"}).parts["recipe"])
        by_loss = "val_loss" if data.validation_size else "train_eval_loss"
        metric = re.sub(r"_ema\d*$", "", settings.keep_best_metric or by_loss)
        ranking = settings.model_copy(update={"keep_best_metric": metric})

        fits = _fit(run, settings, data, steps)
        good = {profile: fit for profile, fit in fits.items() if fit.residual <= max_residual}
        report(Said(f"Step {steps[-1]}, from snapshots at {len(steps)} steps:"))
        for profile in (profile for profile in fits if profile not in good):
            report(Said(f"{_line(profile, fits[profile])}  refused: above {max_residual:.2%}"))
        best: tuple[float, EmaProfile, dict[str, Any]] | None = None
        for profile, weights in _rebuilt(shelf, steps, good, state):
            metrics = evaluator.score(weights, full=metric != "val_loss")
            require_ranking_metric(ranking, metrics)
            report(Said(f"{_line(profile, good[profile])}  {metric} {metrics[metric]:.6g}"))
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
    report(Said(f"Saved {profile.setting}={profile.value:g} to {where}"))


def _line(profile: EmaProfile, fit: Fit) -> str:
    return f"  {f'{profile.setting}={profile.value:g}':<26}residual {fit.residual:7.2%}"


def _sound_snapshots(shelf: Shelf, report: Report) -> list[int]:
    steps = []
    for step in shelf.steps():
        try:
            shelf.verify(step)
            steps.append(step)
        except DamageError as error:
            report(Warned(f"Damaged snapshot: {error}. It is left out."))
    if not steps:
        raise InputError(
            f"{shelf.folder} has no snapshots. A run keeps them if it is trained with, "
            "say, ema_sigma_rel=[0.05,0.1]."
        )
    return steps


def _target_settings(run: StoredRun, wanted: Mapping[str, Any]) -> Settings:
    profiles = dict.fromkeys(EMA_SETTINGS) | dict(wanted)
    if all(profiles[key] is None for key in EMA_SETTINGS):
        profiles["ema_sigma_rel"] = _DEFAULT_WIDTHS
    return resolve(run.recipe_type.Options, {}, run.config.values() | profiles).settings


def _fit(run: StoredRun, targets: Settings, data: Data, steps: list[int]) -> dict[EmaProfile, Fit]:
    lines = run.folder.log(LOG).read().splitlines(keepends=True)
    skips = (line for line in lines if line.startswith(b'{"event": "skip"') and line[-1:] == b"\n")
    skipped = {json.loads(line)["step"] - 1 for line in skips}
    order = data.order
    places = [(s, order.examples_before(s)) for s in range(steps[-1])]

    def weighting(profile: EmaProfile, settings: Settings) -> Weighting:
        return Weighting(
            [1.0 if at[0] in skipped else profile.beta(settings, *at) for at in places]
        )

    trained = run.config.settings
    snapshots = Snapshots([weighting(p, trained) for p in snapshot_parts(trained).values()], steps)
    return {
        profile: snapshots.fit(weighting(profile, targets)) for profile in ema_profiles(targets)
    }


def _rebuilt(
    shelf: Shelf, steps: list[int], fits: Mapping[EmaProfile, Fit], state: State
) -> Iterator[tuple[EmaProfile, dict[str, Any]]]:
    """Streams the snapshots, one file at a time. What is not averaged comes from the last."""
    named = plain_state_dict(state.model, keep_vars=True)
    averaged = [name for name, value in named.items() if getattr(value, "requires_grad", False)]
    per_pass = max(_SUMS_BYTES // (8 * sum(named[name].numel() for name in averaged)), 1)
    profiles = list(fits)
    for group in (profiles[i : i + per_pass] for i in range(0, len(profiles), per_pass)):
        sums = {
            profile: {
                name: torch.zeros(named[name].shape, dtype=torch.float64) for name in averaged
            }
            for profile in group
        }
        for column, step in enumerate(steps):
            for row, part in enumerate(snapshot_parts(state.recipe.settings)):
                snapshot = shelf.load(step, {part}).parts[part]
                for profile, total in sums.items():
                    share = float(fits[profile].coefficients[row, column])
                    for name in averaged:
                        total[name].add_(snapshot[name], alpha=share)
        for profile, total in sums.items():
            yield profile, snapshot | {name: total[name].to(snapshot[name].dtype) for name in total}
