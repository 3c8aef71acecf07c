"""Population-based training (Jaderberg et al. 2017), in rounds and with keyed draws.

At each rung the worst trials are pruned. Each makes way for a new trial, which has the settings of
one of the best up to that step, and a change there. So it branches off that trial like any other
with the same beginning, and its settings alone reproduce it.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ray.tune.search.variant_generator import generate_variants

from unbroken.determinism.randomness import key_bytes
from unbroken.errors import InputError
from unbroken.settings.config import is_changeable
from unbroken.sweeps.axes import Axis
from unbroken.sweeps.draws import values_at
from unbroken.sweeps.plan import SweepPlan
from unbroken.sweeps.records import Trial
from unbroken.sweeps.search import Search, Trials
from unbroken.sweeps.space import Pbt
from unbroken.sweeps.variants import Values, identify

# Changing these would change the trials of a stored sweep that goes on.
_FACTORS = (0.8, 1.25)
_RESAMPLED_SHARE = 0.25
_TRIES = 20  # to find values that are valid, and new in their round


@dataclass
class _History:
    """The rounds so far."""

    population: list[int]
    rounds: int = 0
    start_steps: dict[int, int] = field(default_factory=dict)  # by trial
    children: dict[int, Trial] = field(default_factory=dict)
    replacements: dict[int, int] = field(default_factory=dict)  # by the trial that they replace


class PopulationSearch(Search):
    def __init__(self, plan: SweepPlan) -> None:
        super().__init__(plan)
        self._rungs = plan.rungs()
        size, fraction = len(plan.trainings), (plan.space.pbt or Pbt()).fraction
        self._survivors = size - max(int(size * fraction), 1)
        self._history = self._start()

    def propose(self, trials: Trials) -> list[Trial]:
        children = self._catch_up(trials).children
        return [child for number, child in children.items() if number not in trials]

    def still_to_propose(self, trials: Trials) -> int:
        history = self._catch_up(trials)
        ended = (n for n in history.population if n in trials and trials[n].status != "unfinished")
        return len(self.propose(trials)) + len([*ended]) * (history.rounds < len(self._rungs))

    def may_retry(self, trials: Trials, number: int) -> bool:
        replacement = self._catch_up(trials).replacements.get(number)
        self._history = self._start()  # a retried trial has no score yet, so play the rounds anew
        return replacement not in trials

    def start_step(self, number: int) -> int:
        return self._history.start_steps.get(number, 0)

    def verdicts(self, trials: Trials, lengths: Mapping[int, int]) -> dict[int, bool]:
        history = self._catch_up(trials)
        played = self._rungs[: history.rounds]
        replaced_at = {old: history.start_steps[new] for old, new in history.replacements.items()}
        found = {
            trial.number: replaced_at.get(trial.number) != trial.waits_at
            for trial in trials.values()
            if trial.waits_at in played
        }
        # A trial that has beaten enough others survives whatever the rest score.
        for rung in self._rungs[history.rounds :][:1]:
            ranked, unknown = self._standings(trials, rung)
            safe = ranked[: max(self._survivors - unknown, 0)]
            found |= {trial.number: True for trial in safe if trial.waits_at == rung}
        return found

    def _start(self) -> _History:
        return _History(list(range(1, len(self.plan.trainings) + 1)))

    def _catch_up(self, trials: Trials) -> _History:
        """Play each round whose scores are all known."""
        for rung in self._rungs[self._history.rounds :]:
            ranked, unknown = self._standings(trials, rung)
            if unknown or not ranked:
                break
            self._play(rung, ranked[: self._survivors])
        return self._history

    def _standings(self, trials: Trials, rung: int) -> tuple[list[Trial], int]:
        """The trials that have a score at the rung, best first, and how many may yet get one."""
        population, sign = self._history.population, 1 if self.plan.space.mode == "min" else -1
        members = [trials[number] for number in population if number in trials]
        known = sum(rung in each.rungs or each.status != "unfinished" for each in members)
        scored = (each for each in members if each.rungs.get(rung) is not None)
        ranked = sorted(scored, key=lambda each: (sign * (each.rungs[rung] or 0), each.number))
        return ranked, len(population) - known

    def _play(self, rung: int, survivors: list[Trial]) -> None:
        history, space, size = self._history, self.plan.space, len(self.plan.trainings)
        taken = {identify(each.values) for each in survivors}
        for loser in sorted({*history.population} - {each.number for each in survivors}):
            number = size + len(history.children) + 1
            words = np.frombuffer(key_bytes((space.search_seed, "pbt", number), 16), "<u4")
            generator = np.random.RandomState(words)  # its draws are the same in every NumPy
            parent = survivors[generator.randint(min(size - self._survivors, len(survivors)))]
            values = self._explore(parent.values, rung, generator, taken)
            taken.add(identify(values))
            history.children[number] = Trial(number=number, values=values)
            history.start_steps[number], history.replacements[loser] = rung, number
            history.population = [*(n for n in history.population if n != loser), number]
        history.rounds += 1

    def _explore(
        self, parent: Values, rung: int, generator: np.random.RandomState, taken: set[str]
    ) -> Values:
        plan, config = self.plan, self.plan.resolve(parent)
        now, changes = config.at(rung).values(), config.values()[plan.changes_key] or {}
        options_type = type(config.options)
        groups = [g for g in plan.groups if all(is_changeable(a.key, options_type) for a in g)]
        for _ in range(_TRIES):
            moved = {k: v for group in groups for k, v in _moved(group, now, generator).items()}
            entry = changes.get(str(rung), {}) | {k: v for k, v in moved.items() if v != now[k]}
            with contextlib.suppress(InputError):  # values that are each valid, but not together
                values = plan.canonical(parent | {plan.changes_key: changes | {str(rung): entry}})
                if entry and identify(values) not in taken:
                    return values
        return parent


def _moved(group: list[Axis], now: Values, generator: np.random.RandomState) -> Values:
    """A value near the present one, or now and then any value of the axis."""
    axis, is_resampled = group[0], generator.random_sample() < _RESAMPLED_SHARE
    if axis.values is not None:
        choices = [values_at(group, index) for index in range(len(axis.values))]
        places = [i for i, choice in enumerate(choices) if choice.items() <= now.items()]
        if is_resampled or not places:
            return choices[generator.randint(len(choices))]
        return choices[min(max(places[0] + generator.choice([-1, 1]), 0), len(choices) - 1)]
    if axis.is_nested and not axis.is_computed:  # its values have no neighbours
        return (
            next(generate_variants({axis.key: axis.sampler}, False, generator))[1]
            if is_resampled
            else {}
        )
    if axis.bounds is None:  # a `sample_from` function, which is called only at the start
        return {}
    value: Any = now[axis.key]
    if is_resampled or not value:
        return {axis.key: np.asarray(axis.sampler.sample(random_state=generator)).item()}
    return {axis.key: axis.clipped(value * _FACTORS[generator.randint(2)])}
