"""Which trials begin alike, and for how many steps. Those steps are trained only once."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from unbroken.recipes.reads import settings_read
from unbroken.recipes.recipe import Recipe
from unbroken.settings.config import Config
from unbroken.settings.course import DECAY_SETTINGS, Turn, course, shared_steps
from unbroken.sweeps.plan import SweepPlan
from unbroken.sweeps.variants import Values


@dataclass(frozen=True)
class Branch:
    """A trial's own part of the tree."""

    number: int
    first: int  # the steps that it takes over
    last: int
    parent: "Branch | None"
    depth: int


def settings_read_by(recipe_type: type[Recipe], noted: dict[str, bool] | None = None) -> list[str]:
    """As a checkpoint has `noted`, or else as the recipe's code suggests."""
    return sorted(settings_read(noted, recipe_type).keys() & DECAY_SETTINGS)


def trial_course(config: Config, read: Collection[str]) -> list[Turn]:
    """The last step is never shared, since it is always validated and logged."""
    first, *turns = course(config, read=read)
    last = config.settings.max_steps - 1
    return [first, *(turn for turn in turns if turn.step < last), Turn(last, "end")]


class Tree:
    def __init__(self, plan: SweepPlan) -> None:
        self._plan, self._read = plan, settings_read_by(plan.recipe.load())
        if plan.rebuilt_widths:  # the length spaces the snapshots that they are rebuilt from
            self._read.append("max_steps")
        self._courses: dict[int, list[Turn]] = {}
        self._values: dict[int, Values] = {}
        self._families: dict[Turn, list[int]] = defaultdict(list)

    def add(self, number: int, values: Values) -> None:
        # Without the rungs in val_extra_steps, which are the same as far as two trials both go.
        self._courses[number] = turns = trial_course(self._plan.resolve(values), self._read)
        self._values[number] = values
        self._families[turns[0]].append(number)

    def length(self, number: int) -> int:
        return self._courses[number][-1].step + 1

    def growth_step(self, number: int) -> int:
        """The steps that the trial would have in common with a longer one."""
        values, length = self._values[number], self.length(number)
        longer = trial_course(self._plan.resolve(values, {"max_steps": 2 * length}), self._read)
        return int(shared_steps(self._courses[number], longer))

    def shared(self, one: int, other: int) -> int:
        steps = shared_steps(self._courses[one], self._courses[other])
        return int(min(steps, self.length(one) - 1))

    def relatives(self, number: int) -> dict[int, int]:
        """The trials that begin as this one does, with the steps that each has in common."""
        family = self._families[self._courses[number][0]]
        shared = {other: self.shared(number, other) for other in family if other != number}
        return {other: steps for other, steps in shared.items() if steps > self._plan.first_step}

    def branches(self) -> list[Branch]:
        """Each trunk, then its branches. Sorting puts courses with long common starts together."""
        found: list[Branch] = []
        for family in self._families.values():
            latest: Branch | None = None
            for number in sorted(family, key=self._courses.__getitem__, reverse=True):
                first = max(
                    self.shared(number, latest.number) if latest else 0, self._plan.first_step
                )
                while latest and latest.first >= first:
                    latest = latest.parent
                depth = latest.depth + 1 if latest else 0
                found.append(latest := Branch(number, first, self.length(number), latest, depth))
        return found
