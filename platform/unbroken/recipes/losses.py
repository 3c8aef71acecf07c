"""What a recipe's loss returns, and how those batch means are combined."""

import functools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from unbroken.determinism.tree import tree_sum
from unbroken.errors import InputError
from unbroken.recipes.recipe import Recipe, overrides

BatchMeans = tuple[float, dict[str, float]]  # a count of targets, and the means over them


def named_losses(returned: Any) -> Mapping[str, Any]:
    if isinstance(returned, Tensor) and returned.numel() == 1:
        return {"loss": returned}
    losses = returned if isinstance(returned, Mapping) else {"loss": returned}
    if not isinstance(losses.get("loss"), Tensor):
        raise InputError('loss() must return a tensor, or a dict that has one under "loss".')
    for name, value in losses.items():
        if isinstance(value, Tensor) and value.numel() != 1:
            raise InputError(
                f"loss() returned {name!r} with shape {tuple(value.shape)}. "
                "Return its mean over the batch."
            )
    _check_loss_names(tuple(losses))
    return losses


@functools.lru_cache(maxsize=64)
def _check_loss_names(names: tuple[str, ...]) -> None:
    """The log has train_NAME, train_eval_NAME and val_NAME for each, and train_loss_finite."""
    check_ema_names(names)
    for name in {"loss_finite", *(f"eval_{other}" for other in names)}.intersection(names):
        raise _clash(f"train_{name}")


def check_ema_names(names: Collection[str]) -> None:
    """A value that is measured with an EMA's weights gets _ema, _ema2, ... after its name."""
    for name in names:
        if (match := re.fullmatch(r"(.*)_ema\d*", str(name))) and match[1] in names:
            raise InputError(
                f"The recipe gives a value the name {name}, which the log keeps for {match[1]} "
                "with an EMA's weights. Rename it in the dict of the loss or of metrics()."
            )


def joined(*parts: Mapping[str, float]) -> dict[str, float]:
    """Their union, in which no value takes the place of another."""
    union: dict[str, float] = {}
    for part in parts:
        for name in union.keys() & part.keys():
            raise _clash(name)
        union |= part
    return union


def _clash(name: str) -> InputError:
    return InputError(
        f"Two values would be logged as {name}. Rename the recipe's own, in the dict of the loss "
        "or of metrics()."
    )


def as_floats(losses: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(v.item() if isinstance(v, Tensor) else v) for name, v in losses.items()}


def labels_in(batch: Any) -> Tensor | None:
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    return labels if isinstance(labels, Tensor) else None


def count_targets(recipe: Recipe, batch: Any, examples: int) -> float:
    """The checked answer of the recipe's method of that name, or else the labels of text."""
    if not overrides(recipe, "count_targets"):
        return examples if (labels := labels_in(batch)) is None else float((labels != -100).sum())
    answer: Any = recipe.count_targets(batch)
    try:
        count = float(answer)
    except (TypeError, ValueError, RuntimeError):
        count = math.nan
    if not 0 <= count < math.inf:
        raise InputError(f"count_targets() must return one number from 0 up, not {answer!r}.")
    return count


def weighted_means(batches: Sequence[BatchMeans]) -> dict[str, float]:
    """Each value's mean over the batches that have it, weighted by count, in TreeSum's order."""
    if len(batches) == 1:
        return batches[0][1]
    means = {}
    for name in dict.fromkeys(name for _, values in batches for name in values):
        present = [(count, values[name]) for count, values in batches if name in values]
        total = math.fsum(count for count, _ in present)
        means[name] = tree_sum(count / total * value for count, value in present)
    return means


def join_phases(
    means: Mapping[str, Mapping[str, float]], every: Mapping[str, int] | None = None
) -> dict[str, float]:
    """Each phase's values under its name, and as "loss" the sum of their losses.

    A phase that runs in one step out of `every` counts that much less in the sum, as in training.
    """
    if "" in means:
        return dict(means[""])
    total = tree_sum(own["loss"] / (every[name] if every else 1) for name, own in means.items())
    named = ({f"{name}_{key}": value for key, value in own.items()} for name, own in means.items())
    return joined({"loss": total}, *named)
