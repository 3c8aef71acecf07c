"""What can be known to go wrong with a sweep before any trial starts."""

import dataclasses
import importlib.util

from unbroken.errors import InputError, did_you_mean
from unbroken.randomness import CPU
from unbroken.recipes.recipe import instantiate
from unbroken.reduction.team import Team
from unbroken.schedules import alike_halflives, ema_profiles
from unbroken.settings.config import Config
from unbroken.sweeps.design import Design
from unbroken.training.arithmetic import arithmetic
from unbroken.training.evaluation import Evaluator
from unbroken.training.job import Worker
from unbroken.training.state import Data, State

_USUAL_METRICS = (
    "train_loss",
    "val_loss",
    "val_loss_ema",
    "train_eval_loss",
    "train_eval_loss_ema",
)
_PROBES = 3


def check_design(design: Design, can_load_data: bool) -> None:
    """A cluster's head may lack the data, so there it is loaded only for an unusual metric."""
    space = design.space
    if space.workers > 1 and 0 < (space.hardware.gpus or 0) < 1:
        raise InputError("The workers of one trial cannot share a GPU: NCCL does not allow it.")
    if space.search == "optuna":
        if importlib.util.find_spec("optuna") is None:
            raise InputError("`search: optuna` needs Optuna: pip install optuna")
        from unbroken.sweeps.optuna_search import distributions

        distributions(design)
    if design.ranks_emas and not ema_profiles(design.config(design.trainings[0]).settings):
        raise InputError(f"The trials keep no EMA, so they have no {space.metric}. Set `metric:`.")
    if can_load_data or space.metric not in _USUAL_METRICS:
        names = _probe(design)
        if names and space.metric not in names:
            raise InputError(
                f"The recipe has no metric {space.metric!r}.{did_you_mean(space.metric, names)} "
                f"It has {', '.join(names)}."
            )


def _probe(design: Design) -> list[str] | None:
    """The recipe's metrics, if any of a few trainings runs here. A crash is one trial's affair."""
    refusals = []
    probes = design.trainings[:: -(-len(design.trainings) // _PROBES)]
    for values in probes:
        try:
            return _metric_names(design, design.config(values))
        except InputError as refusal:
            refusals.append(refusal)
        except Exception:  # noqa: BLE001 (the trial will show it, or it needs a GPU)
            continue
    if len(refusals) == len(probes):
        raise refusals[0]
    return None


def _metric_names(design: Design, config: Config) -> list[str]:
    """Only running a recipe tells its own. This validates the untrained model on a few examples."""
    tiny = {"batch_size": 2, "microbatches": 1, "val_batch_size": None}
    tiny |= {"eval_samples": 4, "eval_real_images": None}
    config = dataclasses.replace(config, settings=config.settings.model_copy(update=tiny))
    with arithmetic(config.settings, CPU):
        recipe = instantiate(design.recipe.load(), config, CPU)
        data, team = Data(recipe), Team(0, 1, CPU)
        if data.validation_size and design.space.metric in _USUAL_METRICS:
            return list(_USUAL_METRICS)
        data.validation_size = min(data.validation_size, 2)
        state = State(recipe, team)
        evaluator = Evaluator(state, data, team, Worker(0, 1, CPU, lambda _: None, lambda: None))
        scored = list(evaluator.score(state.weights()["raw"], full=True))
    trained = [name.replace("_eval", "", 1) for name in scored if name.startswith("train_eval_")]
    return trained + scored + [f"{name}_ema" for name in scored if state.emas]


def ema_warning(design: Design) -> str | None:
    """Why the values of the EMA axis may not be told apart."""
    if design.ema_axis is None:
        return None
    if not design.ranks_emas:
        metric = design.space.metric
        return f"{metric} is the same for every {design.ema_axis.key}. Did you mean {metric}_ema?"
    every = (design.config(values).settings for values in design.trainings)
    return next(filter(None, (alike_halflives(each, each.max_steps) for each in every)), None)
