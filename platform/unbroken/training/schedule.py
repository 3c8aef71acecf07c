"""Setting the optimizers' learning rates and weight decay: pure functions of the run's progress."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from torch.optim import Optimizer

from unbroken.errors import InputError
from unbroken.recipes.recipe import overrides
from unbroken.recipes.setup import Setup
from unbroken.settings.schedules import lr_factor
from unbroken.training.progress import Progress


class Schedule:
    """A group with no rate, whose optimizer finds its own, is left alone.

    If `lr` or `weight_decay` changes in mid-run, each group's own value changes in proportion.
    """

    def __init__(self, setup: Setup, optimizers: Iterable[Optimizer], progress: Progress) -> None:
        self._setup = setup
        self._optimizers = list(optimizers)
        self._progress = progress
        self._peak_lrs = [float(group["lr"]) for group in self._groups()]
        self.first_peak_lr = next(iter(self._peak_lrs), math.nan)  # logged at step 0
        self._totals: dict[int, int] = {}  # by the id of a stage
        self._decays: list[float] = []  # as built, if weight_decay ever changes
        self.keys = ["lr"]  # of the groups, which this sets

        stages = setup.config.every_settings()
        has_warmup = any(each.warmup_steps or each.lr_rampup_kimg for each in stages)
        varies = any(each.lr_schedule != "constant" or each.lr != stages[0].lr for each in stages)
        if not self._peak_lrs and (has_warmup or varies or overrides(setup.recipe, "lr_factor")):
            raise InputError(
                "The optimizer has no learning rate, so a warmup, lr_schedule, lr_factor() or a "
                "change of lr would do nothing. Turn them off, or give the optimizer a rate."
            )
        if len({each.weight_decay for each in stages}) > 1:
            self.keys.append("weight_decay")
            self._decays = [float(group["weight_decay"]) for group in self._groups("weight_decay")]
            if stages[0].weight_decay and not any(self._decays):
                raise InputError("The optimizer has no weight decay, so a change would do nothing.")

    def apply(self, stepping: Iterable[Optimizer]) -> float:
        """Set all rates for the coming update. Returns the first of those in `stepping`, or NaN."""
        first, now = self._setup.config.settings, self._setup.settings
        total = self._total_examples() if now.lr_rampup_kimg else 0
        factor = lr_factor(now, self._progress.step, self._progress.examples, total)
        factor *= self._setup.recipe.lr_factor()
        for group, peak in zip(self._groups(), self._peak_lrs, strict=True):
            group["lr"] = _in_proportion(peak, first.lr, now.lr) * factor
        if self._decays:
            for group, decay in zip(self._groups("weight_decay"), self._decays, strict=True):
                if decay or not first.weight_decay:
                    group["weight_decay"] = _in_proportion(
                        decay, first.weight_decay, now.weight_decay
                    )
        groups = _groups_with("lr", stepping)
        return groups[0]["lr"] if groups else math.nan

    def _groups(self, key: str = "lr") -> list[dict[str, Any]]:
        """Looked up each time, since loading an optimizer replaces its groups."""
        return _groups_with(key, self._optimizers)

    def _total_examples(self) -> int:
        """Adds the steps left, since after --keep-progress earlier batches had their own size.

        It ignores later changes of the batch size, or adding one would alter the past.
        """
        if (stage := id(self._setup.settings)) not in self._totals:
            step, last = self._progress.step, self._setup.settings.max_steps
            before = self._setup.data.order.as_of(step).examples_before
            self._totals[stage] = self._progress.examples + before(last) - before(step)
        return self._totals[stage]

    def state_dict(self) -> dict[str, Any]:
        """For users' scripts, under torch's names. It is too little for a LambdaLR to load."""
        rates = [float(group["lr"]) for group in self._groups()]
        return {"last_epoch": self._progress.step, "base_lrs": self._peak_lrs, "_last_lr": rates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """There is nothing to restore."""


def _groups_with(key: str, optimizers: Iterable[Optimizer]) -> list[dict[str, Any]]:
    return [g for optimizer in optimizers for g in optimizer.param_groups if g.get(key) is not None]


def _in_proportion(own: float, first: float, now: float) -> float:
    """A group's value, which was `own` when the setting was `first`."""
    if now == first:
        return own
    return now if own == first else own * (now / first)
