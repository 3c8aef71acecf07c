"""Optuna's next setting, computed afresh from the stored trials so that a kill loses nothing.

Setting n learns from the settings up to n minus a lag, and waits until those have ended. It
ignores later ones, so that its values do not depend on timing. They keep the cluster busy.
Under ASHA it learns a setting's score at the first rung after one lag, at the second after two, at
the third after four, and so on.
"""

import bisect
import contextlib
import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import optuna
from optuna.trial import TrialState
from ray.tune.search.optuna import OptunaSearch

from unbroken.errors import InputError
from unbroken.sweeps.draws import values_at
from unbroken.sweeps.plan import SweepPlan
from unbroken.sweeps.ranking import SEED
from unbroken.sweeps.records import Trial
from unbroken.sweeps.search import Search, Trials
from unbroken.sweeps.variants import Values

_MAX_DRAWS = 50  # to find a training that has not been tried
_LEAST_TO_LEARN_FROM = 3  # until then, the draws are random
_LEAST_DEFAULT_LAG = 6


class _Evidence(NamedTuple):
    """A setting's mean score, and the rung that it is from, unless it is the final one."""

    values: Values
    score: float | None
    rung: int | None


def distributions(plan: SweepPlan) -> dict[str, Any]:
    """A list of values is searched by index, since Optuna's categories cannot be lists."""
    found = {}
    for axis, *_ in plan.groups:
        if axis.values is not None:
            positions = range(len(axis.values))
            found[axis.key] = optuna.distributions.CategoricalDistribution(positions)
            continue
        if axis.is_nested:
            raise InputError(
                f"Optuna cannot search {axis.key}, whose samplers are nested. "
                "Give one sampler or a list, or write `search: random`."
            )
        try:
            found |= OptunaSearch.convert_search_space({axis.key: axis.sampler})
        except ValueError:
            raise InputError(f"Optuna cannot search {axis.key}: {axis.describe()}.") from None
    return found


class TpeSearch(Search):
    def __init__(self, plan: SweepPlan) -> None:
        super().__init__(plan)
        self._space, self._is_exhausted = distributions(plan), False
        self._choices = {
            group[0].key: [self._canonical(values_at(group, i)) for i in range(len(values))]
            for group in plan.groups
            if (values := group[0].values)
        }

    def still_to_propose(self, trials: Trials) -> int:
        return 0 if self._is_exhausted else max(self.plan.trial_count - len(trials), 0)

    def propose(self, trials: Trials) -> list[Trial]:
        by_setting = defaultdict(list)
        for number in sorted(trials):
            by_setting[self.plan.setting_of(trials[number].values)].append(trials[number])
        settings = list(by_setting.values())
        wanted = [  # after a kill, or with more replicates
            replicates[0].values | {SEED: seed}
            for replicates in settings
            for seed in self.plan.seeds
            if all(trial.values[SEED] != seed for trial in replicates)
        ]
        if not wanted and len(settings) < self.plan.sample_count and not self._is_exhausted:
            if (known := self._visible(settings)) is None:
                return []
            values = self._suggest(known, set(by_setting), len(settings) + 1)
            self._is_exhausted = values is None
            if values is not None:
                wanted = [values | {SEED: seed} for seed in self.plan.seeds] or [values]
        numbers = (number for number in itertools.count(1) if number not in trials)
        return [Trial(number=next(numbers), values=values) for values in wanted]

    def _visible(self, settings: Sequence[list[Trial]]) -> list[_Evidence] | None:
        """What the next setting learns from, or None if it has to wait for some of that."""
        index, given = len(settings) + 1, self.plan.space.search_lag
        horizons = [*self.plan.rungs(), None]
        # The default grows, so that a long sweep can use ever more of a cluster.
        lags = [
            given * 2**n if given else max(_LEAST_DEFAULT_LAG * 2**n, index // 2)
            for n in range(len(horizons))
        ]
        if index - lags[0] < _LEAST_TO_LEARN_FROM:
            return []
        known = []
        for number, replicates in enumerate(settings[: index - lags[0]], 1):
            rung = horizons[bisect.bisect_right(lags, index - number) - 1]
            if any(t.status == "unfinished" and rung not in t.rungs for t in replicates):
                return None
            if seen := [
                self._evidence_of(t, rung) for t in replicates if t.is_settled or rung in t.rungs
            ]:
                scores = [each.score for each in seen if each.score is not None]
                mean = statistics.mean(scores) if len(scores) == len(seen) else None
                known.append(seen[0]._replace(score=mean))
        return known

    def _evidence_of(self, trial: Trial, rung: int | None) -> _Evidence:
        if rung is not None and rung in trial.rungs:
            return _Evidence(trial.values, trial.rungs[rung], rung)
        pruned_at = trial.step if trial.status == "pruned" else None
        return _Evidence(trial.values, self.plan.score(trial), pruned_at)

    def _suggest(self, known: Sequence[_Evidence], tried: set[str], index: int) -> Values | None:
        """Returns None once every training in a finite space has been tried."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        plan = self.plan
        seed = (plan.space.search_seed * 1_000_003 + index) % 2**32
        study = optuna.create_study(
            direction="minimize" if plan.space.mode == "min" else "maximize",
            sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=_LEAST_TO_LEARN_FROM),
        )
        study.add_trials(filter(None, map(self._as_optuna_trial, known)))
        for attempt in range(_MAX_DRAWS):
            if attempt == 2:  # TPE tends to repeat its best point
                study.sampler = optuna.samplers.RandomSampler(seed)
            drawn: Values = {}
            for key, value in study.ask(self._space).params.items():
                drawn |= self._choices[key][value] if key in self._choices else {key: value}
            with contextlib.suppress(InputError):  # values that are each valid, but not together
                if plan.setting_of(values := plan.canonical(drawn)) not in tried:
                    return values
        return None

    def _canonical(self, some: Values) -> Values:
        whole = self.plan.canonical(self.plan.trainings[0] | some)
        return {key: whole[key] for key in some}

    def _as_optuna_trial(self, seen: _Evidence) -> optuna.trial.FrozenTrial | None:
        """None if the space has been edited, and no longer pairs these values."""
        params = {key: seen.values[key] for key in self._space}
        for key, choices in self._choices.items():
            places = [
                i for i, choice in enumerate(choices) if choice.items() <= seen.values.items()
            ]
            if not places:
                return None
            params[key] = places[0]
        outcome: dict[str, Any] = {"value": seen.score}
        if seen.score is None:  # it diverged. With the worst score, the search avoids its region.
            outcome = {"value": math.inf if self.plan.space.mode == "min" else -math.inf}
        elif seen.rung:
            outcome = {"state": TrialState.PRUNED, "intermediate_values": {seen.rung: seen.score}}
        return optuna.trial.create_trial(params=params, distributions=self._space, **outcome)
