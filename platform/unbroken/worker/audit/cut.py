"""Refusing a loss that depends on how the batch is cut, unless its recipe says that it may."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from unbroken.checkpointing.state_dicts import plain_state_dict
from unbroken.determinism.digests import is_plain
from unbroken.determinism.randomness import generators_preserved, seed_generators
from unbroken.errors import InputError
from unbroken.evaluation.evaluator import validation_batch_size
from unbroken.evaluation.small_batches import SmallBatches, small_batches
from unbroken.evaluation.swapped_halves import (
    DECLARATION,
    HALVES,
    Halves,
    Swaps,
    about_counts,
    fault_of_validation,
    fetch_halves,
    half_size,
    losses_of,
)
from unbroken.migrations.corrections import predates_cut_check
from unbroken.monitoring.activity import Activity
from unbroken.monitoring.events import EventSink, Warned
from unbroken.parallel.group import WorkerGroup
from unbroken.recipes.phase import Loss
from unbroken.recipes.whole_batch import ENCODER
from unbroken.run.run import RunReader
from unbroken.training.state import State
from unbroken.worker.job import Job

_MOST_STIR = 0.1
_AUDITS_APART = 4  # after the first few. In every audit, the check would cost 0.5% of a run.


@dataclass
class CutCheck:
    """Every worker makes the same passes, since a loss may call collectives in eval mode."""

    state: State
    group: WorkerGroup
    job: Job
    first_step: int  # the steps that the run had when it began
    report: EventSink

    def __post_init__(self) -> None:
        self._resumed_at, self._has_warned = self.state.step, False

    def after_step(self) -> None:
        """Before the step is reported or saved. Until a step, a loss may lack `before_step`."""
        state, setup, step = self.state, self.state.setup, self.state.step - 1
        every, count = setup.settings.audit_every_updates, setup.settings.microbatches
        is_new = step == self.first_step or count != setup.config.at(step - 1).settings.microbatches
        is_first = is_new or bool(every and step == self._resumed_at)
        audit, rest = divmod(step, every) if every else (0, 1)
        is_due = count > 1 and not rest and (audit < _AUDITS_APART or audit % _AUDITS_APART == 0)
        if not (is_first or is_due):
            return
        if setup.recipe.uses_microbatch_statistics:
            return
        # Audits report these two, and more passes could hang or change the run.
        is_unsafe = self.group.recipe_communicates or state.is_mutated_by_forward
        if self._has_warned or any(self.group.gather(is_unsafe)):
            return
        self.group.clock.enter(Activity.START)
        if not (fault := self.group.gather(self._find_fault(step, is_first))[0]):
            return
        if count != setup.config.settings.microbatches or not self._predates_the_check():
            if step > self.first_step:
                fault += "\nTo go on with an edited recipe, give --new-code."
            raise InputError(fault)
        self._has_warned = True
        self.report(Warned(f"{fault}\nAn earlier release began this, so it goes on as it was."))

    def _predates_the_check(self) -> bool:
        """A stored sweep's new trials must train as its old ones did."""
        runs = map(RunReader, filter(None, (self.job.location, self.job.first_trial)))
        attempts = (attempt for run in runs for attempt in run.attempts())
        return predates_cut_check([each.environment.get("unbroken", "") for each in attempts])

    def _find_fault(self, step: int, is_first: bool) -> str | None:
        setup, layout = self.state.setup, self.state.layout
        if setup.settings.microbatches == 1:
            size = validation_batch_size(setup.config.settings)
            if setup.data.validation_size <= size:
                return None
            return fault_of_validation(setup, self._stirred_weights(), layout, size)
        size = setup.settings.batch_size // setup.settings.microbatches
        if not (halves := self._halves(step, half_size(size if is_first else size // 4))):
            return None
        with small_batches(setup, self._stirred_weights(), layout, setup.data.train) as batches:
            modes = (
                [True] if self.job.is_cut_by_workers and batches.has_batch_norm else [True, False]
            )
            for name, loss in losses_of(setup):
                # A repeat of the check begins with one swap, to keep audits cheap.
                quick = (Swaps(batches, loss, halves[:2], mode).differs() for mode in modes)
                if (is_first or all(quick)) and (
                    fault := self._fault_of(name, loss, batches, halves)
                ):
                    return fault
        return None

    def _fault_of(self, name: str, loss: Loss, batches: SmallBatches, halves: Halves) -> str | None:
        setup, count = self.state.setup, self.state.setup.settings.microbatches
        total = setup.settings.batch_size
        cut = f"microbatches={count} shows it {-(-total // count)} of {total} examples at a time"
        meant = f"If you mean that cut, add to the recipe: {DECLARATION}"
        choice = (
            "define encode_microbatch(model, batch) and whole_batch_loss(model, encoded) in place "
            f"of loss, or set microbatches=1. {meant}"
        )
        training, evaluation = (Swaps(batches, loss, halves, mode) for mode in (True, False))
        if name.endswith(ENCODER):
            if evaluation.always_differs():
                return (
                    f"The rows of {name} depend on which examples share a batch, and {cut}. Move "
                    f"what uses other examples to whole_batch_loss, and mask any padding. {meant}"
                )
        elif training.grows():
            return (
                f"{name} grows with the number of examples, as a sum or in-batch negatives do, and "
                f"{cut}. If it is a sum, return the mean. If not, {choice}"
            )
        if not training.differs():
            return None
        if evaluation.has_other_counts():
            return about_counts(setup, name, f"The {count} microbatches would be weighted wrongly.")
        if evaluation.always_differs():
            return (
                f"{name} depends on which examples share a batch, and {cut}. If it averages over "
                "tokens or a mask, count_targets(batch) must count exactly those terms. For "
                f"in-batch negatives and other statistics of the batch, {choice}"
            )
        if self.job.is_cut_by_workers and (batches.has_batch_norm or training.always_differs()):
            return (
                f"{name} depends on which examples share a batch in training mode, as with "
                f"BatchNorm, and {cut}. That count came from the number of workers, so other "
                f"hardware would train another model. To choose it, set microbatches={count}."
            )
        return None

    def _halves(self, step: int, size: int) -> Halves | None:
        """Of this step's examples, and of the next ones' if those are too few."""
        batches, order = self.state.setup.data.train, self.state.setup.data.order
        found = np.empty(0, np.int64)
        while len(found) < HALVES * size:
            # One microbatch's examples lie in few blocks.
            more = (
                order.microbatch(step, 0) if batches.arrangement.has_blocks else order.batch(step)
            )
            found, step = np.concatenate([found, more]), step + 1
        np.random.default_rng(step).shuffle(found)  # the data may be sorted
        return fetch_halves(self.state.setup, batches, found, size)

    def _stirred_weights(self) -> dict[str, Any]:
        """Noise on weights near 0, since such a last layer hides what the layers before it do."""
        model = self.state.model
        weights = copy.copy(plain_state_dict(model))
        with generators_preserved():
            seed_generators("swap", "weights")
            for name, weight in plain_state_dict(model, keep_vars=True).items():
                is_trained = isinstance(weight, torch.nn.Parameter) and weight.requires_grad
                if not (is_trained and is_plain(values := weights[name]) and values.numel()):
                    continue
                spread = min(0.5 / math.sqrt(math.prod(values.shape[1:])), _MOST_STIR)  # by fan-in
                if values.norm() < spread / 2 * math.sqrt(values.numel()):
                    weights[name] = values + spread * torch.randn_like(values)
        return weights
