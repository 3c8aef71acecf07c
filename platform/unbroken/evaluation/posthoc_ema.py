"""`unbroken ema`: rebuild EMAs that a run never tracked, score them, and save the best."""

import io
import math
from collections.abc import Mapping
from typing import Any

import torch

from unbroken.checkpointing.metrics import Metric, finite_or_none, require_metric, score_of
from unbroken.checkpointing.staging import Staging
from unbroken.checkpointing.weight_sets import snapshot_emas
from unbroken.determinism.numerics import local_device
from unbroken.errors import InputError
from unbroken.evaluation.evaluator import Evaluator
from unbroken.evaluation.rebuilding import NO_SNAPSHOTS, Fit, fit_profiles, rebuild, undamaged_steps
from unbroken.evaluation.trained import ModelLoader
from unbroken.monitoring.events import EventSink, Info, Warned
from unbroken.recipes.importer import own_imports
from unbroken.run.layout import write_output
from unbroken.settings.bounds import check_counts
from unbroken.settings.config import Config, resolve
from unbroken.settings.schedules import EMA_SETTINGS, EmaProfile, alike_halflives, ema_profiles
from unbroken.settings.schema import Settings
from unbroken.storage.location import LocationLike

_SHAPE_KEYS = ("ema_rampup_ratio", "ema_rate_warmup")
_DEFAULT_WIDTHS = (0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25)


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
    changes = {key: given[key] for key in given.keys() - wanted.keys()}
    loader = ModelLoader.open(location, changes, new_code=new_code, report=report, needs_data=True)
    run = loader.run
    if not (steps := undamaged_steps(run.snapshots, report, before=math.inf)):
        raise InputError(f"{run.folder} {NO_SNAPSHOTS}")
    settings = _target_settings(loader.config, wanted)
    if warning := alike_halflives(settings, steps[-1]):
        report(Warned(warning))

    last = run.snapshots.load(steps[-1])
    if loader.recipe_type.uses_ema_teacher:  # which a snapshot may lack
        last.parts.update(loader.read_checkpoint("last", [], report).parts | last.parts)
    tracked = next(iter(snapshot_emas(loader.config.settings)))
    with loader.build(last, tracked, local_device(), report) as setup:
        evaluator = Evaluator(setup)
        by_loss = "val_loss" if setup.data.validation_size else "train_eval_loss"
        metric = Metric.parse(settings.keep_best_metric or by_loss).quantity
        ranking = settings.model_copy(update={"keep_best_metric": metric})

        profiles, examples = ema_profiles(settings), setup.data.order.examples_before
        fits = fit_profiles(run, setup.config, steps, profiles, settings, examples)
        good = {profile: fit for profile, fit in fits.items() if fit.residual <= max_residual}
        report(Info(f"Step {steps[-1]}, from snapshots at {len(steps)} steps:"))
        for profile in (profile for profile in fits if profile not in good):
            report(Info(f"{_row(profile, fits[profile])}  refused: above {max_residual:.2%}"))
        best: tuple[float, EmaProfile, dict[str, Any]] | None = None
        for profile, weights in rebuild(run, setup.config.settings, steps, last, good, setup.model):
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


def _target_settings(config: Config, wanted: Mapping[str, Any]) -> Settings:
    profiles = dict.fromkeys(EMA_SETTINGS) | dict(wanted)
    if all(profiles[key] is None for key in EMA_SETTINGS):
        profiles["ema_sigma_rel"] = _DEFAULT_WIDTHS
    values = config.values() | {config.key("changes"): None} | profiles
    settings = resolve(type(config.options), {}, values).settings
    check_counts(settings, config.values())
    return settings
