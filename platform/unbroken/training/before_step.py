"""A recipe's `before_step`, and the work that it may share among the workers."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

from unbroken.determinism.microbatches import share
from unbroken.determinism.randomness import generators_preserved, seed_generators
from unbroken.monitoring.activity import Activity
from unbroken.parallel.group import WorkerGroup
from unbroken.recipes.setup import Setup


def run_before_step(
    setup: Setup, group: WorkerGroup, run_shared: Callable[[Callable[[], Any]], Any] = operator.call
) -> None:
    """`run_shared` calls each piece of shared work, and may repeat it after a worker is lost."""
    recipe = setup.recipe
    key, calls = (setup.settings.seed, "before_step", recipe.step), itertools.count()

    def share_work(task: Callable[[int], Any], count: int) -> list[Any]:
        recipe._share = None  # a task runs on one worker, so it has nobody to share with
        results = run_shared(functools.partial(run_tasks, task, count, next(calls)))
        recipe._share = share_work
        return results

    def run_tasks(task: Callable[[int], Any], count: int, call: int) -> Any:
        results = []
        with generators_preserved():  # or later draws would depend on which tasks ran here
            for index in share(count, group.rank, group.size):
                group.clock.enter(Activity.BEFORE_STEP)
                seed_generators(*key, call, index)
                results.append(task(index))
        return [result for results in group.gather(results) for result in results]

    group.clock.enter(Activity.BEFORE_STEP)
    seed_generators(*key)
    recipe._share = share_work
    try:
        recipe.before_step(setup.model)
    finally:
        recipe._share = None
