"""Optuna's next training, as a function of the trials so far. So it has no state to lose."""

import contextlib
import math
from collections.abc import Collection
from typing import Any

import optuna
from optuna.trial import TrialState
from ray.tune.search.optuna import OptunaSearch

from unbroken.errors import InputError
from unbroken.sweeps.design import Design, Values
from unbroken.sweeps.ledger import Trial
from unbroken.sweeps.scoring import best_score

_TRIES = 50  # at finding a training that is new


def distributions(design: Design) -> dict[str, Any]:
    """Lists go by position, since Optuna's categories cannot be lists themselves."""
    found = {}
    for axis in design.axes:
        if axis.values is not None:
            positions = range(len(axis.values))
            found[axis.key] = optuna.distributions.CategoricalDistribution(positions)
            continue
        try:
            found |= OptunaSearch.convert_search_space({axis.key: axis.sampler})
        except ValueError:
            raise InputError(f"Optuna cannot search {axis.key}: {axis.describe()}.") from None
    return found


def suggest(design: Design, trials: Collection[Trial], number: int) -> Values | None:
    """None once every training in a finite space has been tried."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = distributions(design)
    seed = (design.space.search_seed * 1_000_003 + number) % 2**32
    startup = max(min(len(design.trainings) // 3, 10), 2)
    study = optuna.create_study(
        direction="minimize" if design.space.mode == "min" else "maximize",
        sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=startup),
    )
    lists = {
        axis.key: [
            design.canonical(design.trainings[0] | {axis.key: v})[axis.key] for v in axis.values
        ]
        for axis in design.axes
        if axis.values is not None
    }
    study.add_trials(_history(design, trial, space, lists) for trial in trials if trial.is_settled)
    for attempt in range(_TRIES):
        if attempt == 2:  # TPE keeps coming back to its favourite
            study.sampler = optuna.samplers.RandomSampler(seed)
        drawn = study.ask(space).params
        with contextlib.suppress(InputError):  # values that are each valid, but not together
            values = design.canonical(
                {k: lists[k][v] if k in lists else v for k, v in drawn.items()}
            )
            if all(values != trial.values for trial in trials):
                return values
    return None


def _history(
    design: Design, trial: Trial, space: dict[str, Any], lists: dict[str, list[Any]]
) -> optuna.trial.FrozenTrial:
    params = {k: lists[k].index(v) if k in lists else v for k, v in trial.values.items()}
    score = best_score(trial.metrics, design.variants(), design.space)
    if trial.status == "pruned" and score is not None:
        outcome: dict[str, Any] = {"state": TrialState.PRUNED}
        outcome["intermediate_values"] = {trial.step: score}
    else:  # a diverged trial is as bad as can be, so the search steers away from it
        worst = math.inf if design.space.mode == "min" else -math.inf
        outcome = {"value": worst if score is None else score}
    return optuna.trial.create_trial(params=params, distributions=space, **outcome)
