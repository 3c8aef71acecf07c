"""Setting the optimizers' learning rates and weight decay before each update."""

import math
from collections.abc import Iterable, Mapping
from operator import ne
from typing import Any, NoReturn

from torch.optim import Optimizer

from unbroken.errors import InputError
from unbroken.recipes.recipe import overrides
from unbroken.recipes.setup import Setup
from unbroken.settings.schedules import lr_factor
from unbroken.training.optimizers import digests_of_settings
from unbroken.training.progress import Progress
from unbroken.training.schedulers import HOW_TO_SCHEDULE, Schedulers, without_an_update

_WRITTEN, _FORK = "rates_written_by_optimizer", "is_fork"


class Schedule:
    """Each group has a rate of its own, which an update uses times a factor.

    That rate is the one it was built with, unless its scheduler or its optimizer's step has written
    another. Nothing else may write one. A group with no rate is left alone.
    If `lr` or `weight_decay` changes in mid-run, each group's own value changes in proportion.
    """

    def __init__(
        self, setup: Setup, optimizers: Mapping[str, Optimizer], progress: Progress
    ) -> None:
        self._setup, self._progress = setup, progress
        self._optimizers = list(optimizers.values())
        self.first_peak_lr = float(next(iter(self._rates_now()), math.nan))  # logged at step 0
        self._schedulers = Schedulers(setup, optimizers)
        self.as_built = digests_of_settings(self._optimizers, self._schedulers.by_part.values())
        self.is_replaced = len(self._schedulers.by_part) == len(optimizers)
        self._has_scheduler = [
            part in self._schedulers.by_part
            for part, optimizer in optimizers.items()
            for _ in _groups_with("lr", [optimizer])
        ]
        self._own_rates = [float(rate) for rate in self._rates_now()]
        self._expected = list(self._own_rates)  # in the groups, if nobody else writes there
        self.is_written_by_optimizer = False
        self._totals: dict[int, int] = {}  # by the id of a stage
        self._decays: list[float] = []  # as built, if weight_decay ever changes
        self.keys = ["lr"]  # of the groups, which this sets

        stages = setup.config.every_settings()
        has_warmup = any(each.warmup_steps or each.lr_rampup_kimg for each in stages)
        varies = any(each.lr_schedule != "constant" or each.lr != stages[0].lr for each in stages)
        if not self._own_rates and (has_warmup or varies or overrides(setup.recipe, "lr_factor")):
            raise InputError(
                "The optimizer has no learning rate, so a warmup, lr_schedule, lr_factor() or a "
                "change of lr would do nothing. Turn them off, or give the optimizer a rate."
            )
        if len({each.weight_decay for each in stages}) > 1:
            self.keys.append("weight_decay")
            self._decays = [float(group["weight_decay"]) for group in self._groups("weight_decay")]
            if stages[0].weight_decay and not any(self._decays):
                raise InputError("The optimizer has no weight decay, so a change would do nothing.")

    def apply(self, stepping: list[Optimizer]) -> float:
        """Set all rates for the coming update. Returns the first of those in `stepping`, or NaN."""
        first, now = self._setup.config.settings, self._setup.settings
        total = self._total_examples() if now.lr_rampup_kimg else 0
        ours = lr_factor(now, self._progress.step, self._progress.examples, total)
        extra = self._setup.recipe.lr_factor()
        groups, expected = self._groups(), self._expected
        if [group["lr"] for group in groups] != expected:
            self._refuse_write()
        for index, group in enumerate(groups):
            rate = _in_proportion(self._own_rates[index], first.lr, now.lr)
            factor = extra if self._has_scheduler[index] else ours * extra
            group["lr"] = expected[index] = rate * factor
        if self._decays:
            for group, decay in zip(self._groups("weight_decay"), self._decays, strict=True):
                if decay or not first.weight_decay:
                    group["weight_decay"] = _in_proportion(
                        decay, first.weight_decay, now.weight_decay
                    )
        if stepping != self._optimizers:
            groups = _groups_with("lr", stepping)
        return groups[0]["lr"] if groups else math.nan

    def after_update(self) -> None:
        """Keep any rate that an optimizer's step has written, without the factor of that step."""
        if (rates := self._rates_now()) == self._expected:
            return
        self.is_written_by_optimizer = True
        for index, (rate, used) in enumerate(zip(rates, self._expected, strict=True)):
            own = self._own_rates[index]
            if rate != used and (used or not own):
                self._own_rates[index] = float(rate) / (used / own if own else 1.0)
        self._write(map(float, rates))

    def after_step(self, done: int) -> None:
        """Step the schedulers, also after a skipped update, so that they end with the run."""
        if self._schedulers:
            # Many compute the next rate from the group's, which must be free of our factors.
            each = zip(self._own_rates, self._expected, self._has_scheduler, strict=True)
            self._write(own if has_scheduler else used for own, used, has_scheduler in each)
            self._schedulers.step(done)
            self._take_scheduled_rates()

    def _take_scheduled_rates(self) -> None:
        self._write(map(float, self._rates_now()))
        each = zip(self._expected, self._own_rates, self._has_scheduler, strict=True)
        self._own_rates = [rate if has_scheduler else own for rate, own, has_scheduler in each]

    def _refuse_write(self) -> NoReturn:
        rates = self._rates_now()
        if len(rates) != len(self._expected):
            raise InputError(
                "The recipe has added or removed a parameter group, which a resume would not do. "
                "Make all groups when you build the optimizer. They may hold frozen weights."
            )
        old, new = next(pair for pair in zip(self._expected, rates, strict=True) if ne(*pair))
        raise InputError(
            f"Before update {self._progress.step + 1}, the recipe changed a learning rate from "
            f"{old:g} to {new:g}, which the run would overwrite. {HOW_TO_SCHEDULE}"
        )

    def _rates_now(self) -> list[Any]:
        return [
            rate
            for optimizer in self._optimizers
            for group in optimizer.param_groups
            if (rate := group.get("lr")) is not None
        ]

    def _write(self, rates: Iterable[float]) -> None:
        self._expected = list(rates)
        for group, rate in zip(self._groups(), self._expected, strict=True):
            group["lr"] = rate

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
        """Ours is for users' scripts, under torch's names. It is too little for a LambdaLR."""
        written = {_WRITTEN: self._own_rates} if self.is_written_by_optimizer else {}
        if self._schedulers:
            return self._schedulers.state_dict() | written
        rates = [float(rate) for rate in self._rates_now()]
        ours = {"last_epoch": self._progress.step, "base_lrs": self._own_rates, "_last_lr": rates}
        return ours | written

    def for_fork(self, source: Mapping[str, Any] | None) -> dict[str, Any]:
        """What a fork loads. Its schedulers are its own, and are stepped up to its first step."""
        written = (source or {}).get(_WRITTEN, ())
        fits = len(written) == len(self._own_rates) and not self._schedulers
        return {_FORK: True} | ({_WRITTEN: written} if written and fits else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Call it after the optimizers' and the progress's."""
        if _WRITTEN in state:
            self._own_rates, self.is_written_by_optimizer = list(state[_WRITTEN]), True
        if _FORK not in state:
            self._schedulers.load_state_dict({k: v for k, v in state.items() if k != _WRITTEN})
        elif self._schedulers:
            with without_an_update():
                for step in range(self._progress.step):
                    self._setup.enter_stage(step)
                    self._setup.recipe.step = step + 1
                    self._schedulers.step(step + 1)
        self._take_scheduled_rates()


def _groups_with(key: str, optimizers: Iterable[Optimizer]) -> list[dict[str, Any]]:
    return [g for optimizer in optimizers for g in optimizer.param_groups if g.get(key) is not None]


def _in_proportion(own: float, first: float, now: float) -> float:
    """A group's value, which was `own` when the setting was `first`."""
    if now == first:
        return own
    return now if own == first else own * (now / first)
