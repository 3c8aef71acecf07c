"""One trial's metrics, as seen by each of the EMAs that share it."""

import re
from collections.abc import Iterable, Mapping

from unbroken.sweeps.space import Space

Metrics = Mapping[str, float | None]


def metrics_of(metrics: Metrics, weights: str) -> dict[str, float | None]:
    """What a run would have logged if the EMA called `weights` had been its only one."""
    own = {}
    for name, value in metrics.items():
        match = re.fullmatch(r"(.*)_(ema\d*)", name)
        if match is None:
            own[name] = value
        elif match[2] == weights:
            own[f"{match[1]}_ema"] = value
    return own


def best_score(metrics: Metrics, weights: Iterable[str], space: Space) -> float | None:
    """The metric of the trial's best EMA. It is what schedulers and searchers see."""
    scores = (metrics_of(metrics, name).get(space.metric) for name in weights)
    finite = [score for score in scores if score is not None]
    return (min if space.mode == "min" else max)(finite, default=None)
