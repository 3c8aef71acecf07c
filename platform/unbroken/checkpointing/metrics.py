"""The names of metrics, and which metric ranks a run's checkpoints."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel

from unbroken.checkpointing.weight_sets import RAW, is_ema_name
from unbroken.errors import InputError
from unbroken.settings.config import PREFIX
from unbroken.settings.schema import Settings
from unbroken.wording import did_you_mean

DEFAULT_RANKING = ("val_loss_ema", "val_loss", "train_eval_loss_ema", "train_eval_loss")
OF_PAPERS = ("inception", "dinov2_large")  # the features that published scores are in
_SAMPLE_SCORE = re.compile(
    r"val_(frechet|kid|precision|recall)_(pixels|inception|dinov2|dinov2_large|custom)"
)
_PAPERS_FRECHET = re.compile(r"val_(fid\d+k?|fd\d+k?_dinov2)(_vs\d+k?)?")
_LOSSES = ("train_loss", "val_loss", "train_eval_loss")

Mode = Literal["min", "max"]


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


def logged_names(quantities: Collection[str], emas: Collection[str]) -> list[str]:
    """The names in a validation row, given the quantities that one set of weights is scored by."""
    names = [str(Metric(each, weights)) for each in quantities for weights in (RAW, *emas)]
    trained = (each for each in quantities if each.startswith("train_eval_"))
    return [each.replace("_eval", "", 1) for each in trained] + names


def frechet_name(features: str, samples: int, real_images: int | None) -> str:
    """In the papers' features, it has the counts. `real_images` is None for the whole set."""

    def short(count: int) -> str:
        return str(count) if count % 1000 else f"{count // 1000}k"

    papers = {"inception": f"fid{short(samples)}", "dinov2_large": f"fd{short(samples)}_dinov2"}
    if features not in papers:
        return f"frechet_{features}"
    return papers[features] + ("" if real_images is None else f"_vs{short(real_images)}")


def is_frechet(name: str) -> bool:
    quantity = Metric.parse(name).quantity
    match = _SAMPLE_SCORE.fullmatch(quantity)
    return match[1] == "frechet" if match else bool(_PAPERS_FRECHET.fullmatch(quantity))


def is_sample_score(name: str) -> bool:
    return is_frechet(name) or bool(_SAMPLE_SCORE.fullmatch(Metric.parse(name).quantity))


def known_mode(name: str) -> Mode | None:
    """The direction of one of our own metrics. None for a recipe's."""
    quantity = Metric.parse(name).quantity
    if is_sample_score(name):
        return "max" if quantity.startswith(("val_precision", "val_recall")) else "min"
    return "min" if quantity in _LOSSES else None


def plain_mode(name: str) -> Mode | None:
    """The direction that goes without saying, as it also does for a recipe's `val_recon_loss`."""
    return known_mode(name) or ("min" if Metric.parse(name).quantity.endswith("_loss") else None)


def require_mode(name: str, given: Mode | None, setting: str = "keep_best_mode={}") -> Mode:
    """Refuse a direction that is missing or wrong. `setting` shows how a user writes one."""
    if (mode := given or plain_mode(name)) is None:
        raise InputError(
            f"Is a higher {name} better, or a lower one? "
            f"Add {setting.format('max')} or {setting.format('min')}."
        )
    if (known := known_mode(name)) and known != mode:
        raise InputError(
            f"{setting.format(mode)} would choose the worst {name}. "
            f"Give {setting.format(known)}, or another metric."
        )
    return mode


def require_direction(settings: Settings, stored: Mapping[str, Any]) -> None:
    """A run with `stored` settings may go on with the ranking that it has."""
    metric, mode = settings.keep_best_metric, settings.keep_best_mode
    if not mode or (metric, mode) != (stored.get("keep_best_metric"), stored.get("keep_best_mode")):
        require_mode(metric or "val_loss", mode)


def ranking_metric(settings: Settings, metrics: Mapping[str, Any]) -> str | None:
    wanted = (settings.keep_best_metric,) if settings.keep_best_metric else DEFAULT_RANKING
    return next((name for name in wanted if name in metrics), None)


def score_of(settings: Settings, metrics: Mapping[str, Any]) -> float | None:
    """The ranking metric, negated if higher is better. None if `metrics` lack it."""
    name = ranking_metric(settings, metrics)
    if name is None or metrics[name] is None:
        return None
    return -metrics[name] if ranking_of(settings)[1] == "max" else metrics[name]


class Plateau(BaseModel):
    """For early stopping: the best score so far, and how many validations have come since."""

    ranking: tuple[str | None, str]  # keep_best_metric and keep_best_mode
    best: float | None = None
    validations: int = 0


def plateau_after(
    before: Plateau | None, settings: Settings, metrics: Mapping[str, Any]
) -> Plateau:
    """After one more validation. It counts afresh if a resume has changed the ranking."""
    ranking, score = ranking_of(settings), score_of(settings, finite_or_none(metrics))
    before = before if before and before.ranking == ranking else Plateau(ranking=ranking)
    if score is not None and (before.best is None or score < before.best):
        return Plateau(ranking=ranking, best=score, validations=0)
    return Plateau(ranking=ranking, best=before.best, validations=before.validations + 1)


def is_out_of_patience(plateau: Plateau | None, settings: Settings) -> bool:
    if not (plateau and settings.early_stop_patience and plateau.ranking == ranking_of(settings)):
        return False
    return plateau.validations >= settings.early_stop_patience


def is_end(step: int, plateau: Plateau | None, stored: Mapping[str, Any]) -> bool:
    """Whether a run with these stored settings finishes at `step`."""
    patience = plateau and stored.get(
        f"{PREFIX}early_stop_patience", stored.get("early_stop_patience")
    )
    return step == stored.get("max_steps") or bool(
        plateau and patience and plateau.validations >= patience
    )


def ranking_of(settings: Settings) -> tuple[str | None, Mode]:
    name = settings.keep_best_metric
    return name, settings.keep_best_mode or require_mode(name or "val_loss", None)


def require_metric(key: str, name: str | None, names: Collection[str]) -> None:
    """Only a validation shows which `names` a recipe has. `key` is where the user gave `name`."""
    if name and name not in names:
        raise InputError(
            f"{key}={name}: there is no such metric.{did_you_mean(name, names)} "
            f"Give one of {', '.join(sorted(names))}. "
            "A metric that has no value yet can be returned as NaN."
        )


def check_ranking(settings: Settings, features: str | None) -> None:
    """The checks that need no validation. `features` names the eval features in use."""
    if settings.eval_reference and not features:
        raise InputError("eval_reference needs the features that it has: eval_features=inception.")
    name = ranking_of(settings)[0] or ""
    match = _SAMPLE_SCORE.fullmatch(Metric.parse(name).quantity)
    # The papers' names have counts, and a recipe may use them itself. A rehearsal checks those.
    has_plain_name = match and match[1] != "kid" and not {match[2], features} & {*OF_PAPERS}
    if match and has_plain_name and match[2] != features:
        needed = "FILE" if match[2] == "custom" else match[2]
        raise InputError(f"keep_best_metric={name} needs eval_features={needed}.")
