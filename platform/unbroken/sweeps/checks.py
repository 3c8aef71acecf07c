"""What can be known to go wrong with a sweep before any trial starts."""

import importlib.util

from unbroken.errors import InputError, did_you_mean
from unbroken.randomness import CPU
from unbroken.recipes.recipe import instantiate
from unbroken.reduction.team import Team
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
    if can_load_data or space.metric not in _USUAL_METRICS:
        names = _metric_names(design)
        if space.metric not in names:
            raise InputError(
                f"The recipe has no metric {space.metric!r}.{did_you_mean(space.metric, names)} "
                f"It has {', '.join(names)}."
            )


def _metric_names(design: Design) -> list[str]:
    """Only running a recipe tells. This validates the untrained model on one batch."""
    config = design.config(design.trainings[0])
    with arithmetic(config.settings, CPU):
        recipe = instantiate(design.recipe.load(), config, CPU)
        data, team = Data(recipe), Team(0, 1, CPU)
        data.validation_size = min(data.validation_size, 2)
        state = State(recipe, team)
        evaluator = Evaluator(state, data, team, Worker(0, 1, CPU, lambda _: None, lambda: None))
        scored = list(evaluator.score(state.weights()["raw"], full=True))
    trained = [name.replace("_eval", "", 1) for name in scored if name.startswith("train_eval_")]
    return trained + scored + [f"{name}_ema" for name in scored if state.emas]


def rampup_warning(design: Design) -> str | None:
    """A ramp-up ratio r keeps a half-life below r times the run, so longer ones are all alike."""
    if design.ema_axis is None or design.ema_axis.key != "ema_halflife_kimg":
        return None
    halflives = [values["ema_halflife_kimg"] for values in design.variants().values()]
    for values in design.trainings:
        settings = design.config(values).settings
        if settings.ema_rampup_ratio is None:
            continue
        limit = settings.ema_rampup_ratio * (settings.max_steps - 1) * settings.batch_size / 1000
        if len(alike := [f"{value:g}" for value in halflives if value >= limit]) > 1:
            return (
                f"ema_rampup_ratio={settings.ema_rampup_ratio:g} holds every half-life below "
                f"{limit:.3g} kimg in a run this short, so {', '.join(alike)} give the same "
                "weights. Set ema_rampup_ratio=null, or use shorter half-lives."
            )
    return None
