"""The names of metrics, and which metric ranks a run's checkpoints."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

from pydantic import BaseModel

from unbroken.checkpointing.weight_sets import RAW, is_ema_name
from unbroken.errors import InputError
from unbroken.settings.schema import Settings
from unbroken.wording import did_you_mean

DEFAULT_RANKING = ("val_loss_ema", "val_loss", "train_eval_loss_ema", "train_eval_loss")
_SAMPLE_SCORE = re.compile(r"val_(frechet|precision|recall)_(pixels|dinov2|custom)")


class Metric(NamedTuple):
    """A quantity and the weights that it was measured with. `val_loss_ema2` is (val_loss, ema2)."""

    quantity: str
    weights: str = RAW

    @classmethod
    def parse(cls, name: str) -> Self:
        quantity, _, weights = name.rpartition("_")
        # Only evaluations use an EMA. A training loss may have any name, such as train_code_ema.
        is_of_ema = quantity.startswith(("val_", "train_eval_")) and is_ema_name(weights)
        return cls(quantity, weights) if is_of_ema else cls(name)

    def __str__(self) -> str:
        return self.quantity if self.weights == RAW else f"{self.quantity}_{self.weights}"


def finite_or_none(values: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, and strict readers refuse a file that has."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in values.items()
    }


def ranking_metric(settings: Settings, metrics: Mapping[str, Any]) -> str | None:
    wanted = (settings.keep_best_metric,) if settings.keep_best_metric else DEFAULT_RANKING
    return next((name for name in wanted if name in metrics), None)


def score_of(settings: Settings, metrics: Mapping[str, Any]) -> float | None:
    """The ranking metric, negated if higher is better. None if `metrics` lack it."""
    name = ranking_metric(settings, metrics)
    if name is None or metrics[name] is None:
        return None
    return -metrics[name] if settings.keep_best_mode == "max" else metrics[name]


class Plateau(BaseModel):
    """For early stopping: the best score so far, and how many validations have come since."""

    ranking: tuple[str | None, str]  # keep_best_metric and keep_best_mode
    best: float | None = None
    validations: int = 0


def plateau_after(
    before: Plateau | None, settings: Settings, metrics: Mapping[str, Any]
) -> Plateau:
    """After one more validation. It counts afresh if a resume has changed the ranking."""
    ranking, score = _ranking(settings), score_of(settings, finite_or_none(metrics))
    before = before if before and before.ranking == ranking else Plateau(ranking=ranking)
    if score is not None and (before.best is None or score < before.best):
        return Plateau(ranking=ranking, best=score, validations=0)
    return Plateau(ranking=ranking, best=before.best, validations=before.validations + 1)


def is_out_of_patience(plateau: Plateau | None, settings: Settings) -> bool:
    if not (plateau and settings.early_stop_patience and plateau.ranking == _ranking(settings)):
        return False
    return plateau.validations >= settings.early_stop_patience


def _ranking(settings: Settings) -> tuple[str | None, str]:
    return settings.keep_best_metric, settings.keep_best_mode


def require_ranking_metric(settings: Settings, metrics: Mapping[str, Any]) -> None:
    """Call this after a validation, since only that shows which metrics a recipe has."""
    if (name := settings.keep_best_metric) and name not in metrics:
        raise InputError(
            f"keep_best_metric={name}: there is no such metric.{did_you_mean(name, metrics)} "
            f"Give the setting again, as one of {', '.join(metrics)}."
        )


def doubt_of_ranking_metric(settings: Settings, names: Collection[str]) -> str | None:
    """`names` come from a quick first validation, so later ones may have more metrics."""
    name = settings.keep_best_metric
    if not name or name in names or _SAMPLE_SCORE.fullmatch(Metric.parse(name).quantity):
        return None
    return (
        f"keep_best_metric={name}: a trial validation has no such metric. If the first real one "
        f"lacks it too, the run ends there.{did_you_mean(name, names)}"
    )


def check_ranking(settings: Settings, features: str | None) -> None:
    """The checks that need no validation. `features` names the eval features in use."""
    if settings.keep_best_mode == "max" and not settings.keep_best_metric:
        raise InputError("keep_best_mode=max would keep the worst loss. Give keep_best_metric too.")
    name = settings.keep_best_metric or ""
    if not (match := _SAMPLE_SCORE.fullmatch(Metric.parse(name).quantity)):
        return
    if match[2] != features:
        needed = "FILE" if match[2] == "custom" else match[2]
        raise InputError(f"keep_best_metric={name} needs eval_features={needed}.")
    if settings.keep_best_mode != (mode := "min" if match[1] == "frechet" else "max"):
        raise InputError(f"keep_best_metric={name} needs keep_best_mode={mode}.")
