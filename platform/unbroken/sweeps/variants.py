"""The results that one training gives: one for each swept EMA and each choice of free values."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from unbroken.checkpointing.metrics import Metric
from unbroken.checkpointing.weight_sets import RAW, is_ema_name, named_emas
from unbroken.settings.schedules import EMA_SETTINGS
from unbroken.settings.schema import Settings

WIDTH = "sigma_rel"  # the key of an axis of post-hoc EMAs, and their name in `--weights`
EMA_KEYS = (*EMA_SETTINGS, WIDTH)

Values = dict[str, Any]  # by swept key
Metrics = dict[str, float | None]  # None where one is not finite


def identify(values: Values) -> str:
    """The same text for the same values, in any order, and also after they have been stored."""
    return re.sub(r"\.0(?=[,\]}])", "", json.dumps(values, sort_keys=True))  # 1.0 is 1


class Variant(NamedTuple):
    weights: str  # as `--weights` takes them
    ema: Values  # what defines those, as in {"ema_rate": 0.99}, if EMAs are swept
    free: Values  # as in {"guidance": 2.0}

    @property
    def values(self) -> Values:
        return self.ema | self.free

    @property
    def name(self) -> str:
        """A trial's record keeps the scores under this, so its form must not change."""
        return f"{self.weights} {identify(self.free)}"

    @property
    def is_rebuilt(self) -> bool:
        return not is_ema_name(self.weights)

    @property
    def is_logged(self) -> bool:
        """Whether any trial's own validation scores it. Others are scored from a checkpoint."""
        return not (self.free or self.is_rebuilt)

    def metrics(self, logged: Mapping[str, float | None], scored: Mapping[str, Metrics]) -> Metrics:
        return metrics_of(logged, self.weights) if self.is_logged else scored.get(self.name, {})


def variants_of(
    settings: Settings,
    ema_key: str | None,
    free: Sequence[Values] = ({},),
    widths: Sequence[float] = (),
) -> list[Variant]:
    """`widths` are those of an axis of power EMAs. The ones that are not tracked are rebuilt."""
    tracked = {
        ema.value: name for name, ema in named_emas(settings).items() if ema.setting == ema_key
    }
    emas: dict[str, Values] = {"ema": {}}
    if ema_key:
        emas = {tracked.get(v, f"{WIDTH}={v!r}"): {ema_key: v} for v in widths or tracked}
    return [Variant(weights, ema, values) for weights, ema in emas.items() for values in free]


def metrics_of(metrics: Mapping[str, float | None], weights: str) -> Metrics:
    """What a run would have logged if the EMA called `weights` had been its only one."""
    own = {}
    for name, value in metrics.items():
        metric = Metric.parse(name)
        if metric.weights == RAW:
            own[name] = value
        elif metric.weights == weights:
            own[str(Metric(metric.quantity, "ema"))] = value
    return own
