"""Checks that find a sweep's problems before any trial starts."""

import dataclasses
import importlib.util
import math

from unbroken.checkpointing.metrics import logged_names
from unbroken.checkpointing.state_dicts import plain_state_dict
from unbroken.determinism.numerics import numerics
from unbroken.determinism.randomness import CPU
from unbroken.errors import InputError
from unbroken.evaluation.evaluator import Evaluator
from unbroken.evaluation.rebuilding import MAX_RESIDUAL, fit_profiles
from unbroken.evaluation.sample_scores import SampleScorer
from unbroken.recipes.prompts import check_preview_prompts
from unbroken.recipes.setup import Setup
from unbroken.settings.config import Config
from unbroken.settings.schedules import EmaProfile, alike_halflives, ema_profiles
from unbroken.sweeps.plan import SweepPlan
from unbroken.wording import did_you_mean, listed

_USUAL_METRICS = (
    "train_loss",
    "val_loss",
    "val_loss_ema",
    "train_eval_loss",
    "train_eval_loss_ema",
)
_MAX_PROBES = 3


def check_plan(plan: SweepPlan, can_load_data: bool) -> None:
    """A cluster's head may lack the data, so there it is loaded only for an unusual metric."""
    space = plan.space
    if space.workers > 1 and 0 < (space.hardware.gpus or 0) < 1:
        raise InputError("The workers of one trial cannot share a GPU: NCCL does not allow it.")
    if space.search == "optuna":
        if importlib.util.find_spec("optuna") is None:
            raise InputError("`search: optuna` needs Optuna: pip install optuna")
        from unbroken.sweeps.optuna_search import distributions

        distributions(plan)
    settings = plan.config(plan.trainings[0]).settings
    check_preview_prompts(plan.recipe.load(), settings)
    if plan.ranks_emas and not ema_profiles(settings):
        raise InputError(f"The trials keep no EMA, so they have no {space.metric}. Set `metric:`.")
    if can_load_data or space.metric not in _USUAL_METRICS:
        names = _find_metric_names(plan)
        if names and space.metric not in names:
            raise InputError(
                f"The recipe has no metric {space.metric!r}.{did_you_mean(space.metric, names)} "
                f"It has {', '.join(names)}."
            )


def _find_metric_names(plan: SweepPlan) -> list[str] | None:
    """Try a few trainings until one runs here. Return None if none does and some crashed."""
    refusals = []
    probes = plan.trainings[:: math.ceil(len(plan.trainings) / _MAX_PROBES)]
    for values in probes:
        try:
            return _metric_names(plan, plan.config(values))
        except InputError as refusal:
            refusals.append(refusal)
        except Exception:  # noqa: BLE001 (it may need a GPU; if not, its trial will fail)
            continue
    if len(refusals) == len(probes):
        raise refusals[0]
    return None


def _metric_names(plan: SweepPlan, config: Config) -> list[str]:
    """Recipes do not declare their metrics, so validate the untrained model on a few examples."""
    tiny = {"batch_size": 2, "microbatches": 1, "val_batch_size": None}
    config = dataclasses.replace(config, settings=config.settings.model_copy(update=tiny))
    with numerics(config.settings, CPU):
        setup = Setup(plan.recipe.load(), config, CPU)
        data = setup.data
        if data.validation_size and plan.space.metric in _USUAL_METRICS:
            return list(_USUAL_METRICS)
        data.validation_size = min(data.validation_size, 2)
        evaluator = Evaluator(setup, score_samples=False)
        scored = list(evaluator.score(plain_state_dict(setup.model), full=True))
        if config.settings.eval_features is not None:
            scored += [f"val_{name}" for name in SampleScorer(setup).names]
    return logged_names(scored, ["ema"] if ema_profiles(config.settings) else [])


def check_widths(plan: SweepPlan) -> None:
    """Refuse post-hoc EMAs that the trials' snapshots will not give."""
    if not (profiles := [EmaProfile("ema_sigma_rel", width) for width in plan.rebuilt_widths]):
        return
    configs = sorted(map(plan.resolve, plan.trainings), key=lambda c: c.settings.max_steps)
    for config in {c.settings.max_steps: c for c in (configs[0], configs[-1])}.values():
        last, count = config.settings.max_steps, config.settings.ema_snapshots
        if not (count and config.settings.ema_sigma_rel):
            raise InputError(
                "Post-hoc EMAs need ema_snapshots, and an ema_sigma_rel such as [0.05,0.1]."
            )
        period = math.ceil(last / count)
        fits = fit_profiles(None, config, [*range(period, last, period), last], profiles)
        if poor := [f"{p.value:g}" for p, fit in fits.items() if fit.residual > MAX_RESIDUAL]:
            raise InputError(
                f"An EMA of width {listed(poor)} cannot be rebuilt from these trials' snapshots. "
                "Leave it out, or begin a sweep with more ema_snapshots or a nearer ema_sigma_rel."
            )


def ema_warning(plan: SweepPlan) -> str | None:
    """A warning if different values of the EMA axis would give the same weights."""
    for values in plan.trainings if plan.ema_axis and plan.ranks_emas else ():
        settings = plan.config(values).settings
        if warning := alike_halflives(settings, settings.max_steps):
            return warning
    return None
