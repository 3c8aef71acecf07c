"""Finding a mistyped ranking metric after one step, and not at a validation hours later."""

import contextlib
from collections.abc import Collection, Mapping

from unbroken.checkpointing.metrics import logged_names, require_metric
from unbroken.checkpointing.weight_sets import RAW
from unbroken.determinism.numerics import nondeterminism_explained
from unbroken.evaluation.evaluator import Evaluator, attributes_restored
from unbroken.parallel.group import WorkerGroup
from unbroken.training.state import State


def require_coming_metrics(
    wanted: Mapping[str, tuple[str | None, int]],
    rehearsed: Collection[str] | None,
    state: State,
    group: WorkerGroup,
    evaluator: Evaluator,
) -> None:
    """Every worker calls this. `wanted` gives, by its key, each name and the step that needs it.

    `rehearsed` are the quantities of a trial validation, or None if that failed.
    """
    trained, recipe = state.progress.since_validation.means(), state.setup.recipe

    def is_missing(name: str, quantities: Collection[str] | None) -> bool:
        """As rank 0 sees it, since no other calls metrics()."""
        names = [*trained, *logged_names(quantities or (), state.emas)]
        return group.from_rank_0(quantities is not None and name not in names)

    for key, (name, step) in wanted.items():
        if not name or not is_missing(name, rehearsed):
            continue
        # A recipe may measure something only at some steps, or only in some batches.
        found, weights = None, state.weight_sets()[RAW]
        with attributes_restored(recipe), nondeterminism_explained():
            recipe.step = step
            with contextlib.suppress(Exception):  # its code may need a model that has learned more
                found = evaluator.rehearse(weights, validates=True, samples=False)
            if not is_missing(name, found):
                continue
            found = [*(found or ()), *evaluator.score(weights, full=False)]
        if not group.rank:
            require_metric(key, name, {*trained, *logged_names(found, state.emas)})
