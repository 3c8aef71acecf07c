"""After which steps a run logs, validates and saves. Every worker computes the same answers."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from unbroken.datasets.order import DataOrder
from unbroken.recipes.setup import Setup
from unbroken.settings.course import extension_step
from unbroken.settings.schema import Settings

_STEPS_AT_ONCE = 32


def _is_multiple(step: int, period: int | None) -> bool:
    return period is not None and step > 0 and step % period == 0


class Due(NamedTuple):
    """What follows a step."""

    logs: bool
    validates: bool
    ends_epoch: bool
    logs_epoch: bool
    previews: bool
    saves: bool


@dataclass(frozen=True)
class Cadence:
    settings: Settings
    order: DataOrder
    kept_steps: frozenset[int]  # saved and never pruned, since other training branches off there
    _coming: dict[int, Due] = field(default_factory=dict)

    @classmethod
    def of(cls, setup: Setup, kept_steps: Iterable[int] = ()) -> Self:
        steps = frozenset(filter(None, [*kept_steps, extension_step(setup.config)]))
        return cls(setup.config.settings, setup.data.order, steps)

    def due(self, step: int) -> Due:
        """Worked out for many steps at once, which is quicker than once between every two."""
        if step not in self._coming:
            self._coming.clear()
            for each in range(step, step + _STEPS_AT_ONCE):
                self._coming[each] = Due(*(getattr(self, name)(each) for name in Due._fields))
        return self._coming[step]

    def validates(self, step: int) -> bool:
        return step == self.settings.max_steps or self.validates_at_any_length(step)

    def validates_at_any_length(self, step: int) -> bool:
        is_extra = step in (self.settings.val_extra_steps or ())
        return is_extra or _is_multiple(step, self.settings.val_every_updates)

    def next_validation(self, step: int) -> int:
        last, period = self.settings.max_steps, self.settings.val_every_updates
        extra = (each for each in self.settings.val_extra_steps or () if each > step)
        return min(last, (step // period + 1) * period if period else last, *extra)

    def ends_epoch(self, step: int) -> bool:
        return step > 0 and self.order.ends_epoch(step - 1)

    def logs_epoch(self, step: int) -> bool:
        if (epochs := self.settings.log_loss_every_epochs) is None or not self.ends_epoch(step):
            return False
        return _is_multiple(self.order.position(step - 1)[0] + 1, epochs)

    def logs(self, step: int) -> bool:
        return self._periodic_or_last(step, self.settings.log_every_updates)

    def previews(self, step: int) -> bool:
        return self._periodic_or_last(step, self.settings.sample_every_updates)

    def snapshots(self, step: int) -> bool:
        count = self.settings.ema_snapshots
        if count is None or self.settings.ema_sigma_rel is None:
            return False
        return self._periodic_or_last(step, -(-self.settings.max_steps // count))

    def saves(self, step: int) -> bool:
        return (
            self.validates(step)
            or self.snapshots(step)
            or step in self.kept_steps
            or _is_multiple(step, self.settings.checkpoint_every_updates)
            or _is_multiple(step, self.settings.keep_every_updates)
        )

    def _periodic_or_last(self, step: int, period: int | None) -> bool:
        return period is not None and (
            _is_multiple(step, period) or step == self.settings.max_steps
        )
