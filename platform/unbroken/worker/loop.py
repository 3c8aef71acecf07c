"""The training loop: take a step, then log, validate, preview and save as due."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from unbroken.checkpointing.metrics import (
    check_ranking,
    is_out_of_patience,
    plateau_after,
    require_metric,
)
from unbroken.checkpointing.weight_sets import RAW
from unbroken.determinism.digests import joint_digest
from unbroken.determinism.numerics import nondeterminism_explained
from unbroken.errors import InputError, UnbrokenError, WorkerLostError, explain
from unbroken.evaluation.evaluator import EvaluationInterrupted, Evaluator
from unbroken.evaluation.model_copy import FrozenWeightChanged
from unbroken.monitoring.activity import Activity
from unbroken.monitoring.events import (
    AT_STEP,
    EventSink,
    Info,
    Outcome,
    Stepped,
    Stop,
    Validated,
    Warned,
)
from unbroken.parallel.group import WorkerGroup
from unbroken.recipes.recipe import overrides
from unbroken.training.observer import Observer
from unbroken.training.progress import SPIKE, Window
from unbroken.training.state import State
from unbroken.training.step import Stepper
from unbroken.wording import counted, listed
from unbroken.worker.audit.auditor import Auditor, Mismatch, NotExactError
from unbroken.worker.audit.cut import CutCheck
from unbroken.worker.audit.witness import Witnesses
from unbroken.worker.cadence import Cadence
from unbroken.worker.meter import Meter
from unbroken.worker.metric_check import require_coming_metrics
from unbroken.worker.rescue import Rescue
from unbroken.worker.saver import Saver
from unbroken.worker.skips import Skips
from unbroken.worker.votes import Ballot, Votes

T = TypeVar("T")

_SIGNS_OF_UNSOUND_WEIGHTS = (FrozenWeightChanged, Mismatch, NotExactError, WorkerLostError)
_NAMED_DAMAGED = 20
_SOON = 10  # steps. What is due by then needs no rehearsal.


@dataclass
class Loop:
    state: State
    group: WorkerGroup
    cadence: Cadence
    stepper: Stepper
    evaluator: Evaluator
    auditor: Auditor
    cut_check: CutCheck
    witnesses: Witnesses
    skips: Skips
    saver: Saver
    rescue: Rescue
    ballot: Ballot
    meter: Meter
    report: EventSink  # only rank 0's shows anything
    first_step: int  # the run's own first, which is not 1 after --keep-progress
    sweep_metric: str | None = None  # by which a sweep will rank the run
    is_try_out: bool = False  # no later step can refuse the command in time
    observer: Observer | None = None  # of the steps that are not audited
    metrics: dict[str, float] = field(default_factory=dict)  # of the current step, if validated
    was_stopped: bool = False  # by a signal or the like, so that time may be short
    _has_advised: bool = False

    def run(self, last_step: int) -> Outcome:
        progress, settings = self.state.progress, self.state.setup.settings
        self.group.clock.step, scorer = progress.step, self.evaluator.scorer
        check_ranking(settings, scorer.features.name if scorer else None)
        if (
            self.is_try_out or self._has_new_metric
        ) and self.first_step <= progress.step < last_step:
            self._rehearse()
        stop = None if self.saver.is_logged else self._after_step()
        while not (stop or self.divergence() or self._stops_early) and progress.step < last_step:
            votes = self._step()
            stop = votes.stop or self._after_step(votes.save)

        if stop:
            # Time may be short, so the resume does the logging and validation of this step.
            self.was_stopped = True
            self._save(is_logged=False)
            return Outcome.stopped(stop, progress.step)
        if divergence := self.divergence():
            return self._diverge(*divergence)
        self._save()
        if progress.step < settings.max_steps and self._stops_early:
            validations = counted(settings.early_stop_patience or 0, "validation")
            reason = f"stopped early, after {validations} without a better score"
            return Outcome("finished", progress.step, reason, metrics=self.metrics)
        if progress.step < settings.max_steps:
            return Outcome("stopped", progress.step, AT_STEP.reason, metrics=self.metrics)
        return Outcome("finished", progress.step, metrics=self.metrics)

    def _step(self) -> Votes:
        progress, was_due = self.state.progress, self.cadence.due(self.state.step)
        # Statistics are reset here, and not when they are logged, so that logging changes no state.
        if was_due.logs:
            progress.since_log = Window()
        if was_due.validates:
            progress.since_validation = Window()
        if was_due.ends_epoch:
            progress.this_epoch = Window()

        observer = self.auditor.before_step() or self.observer
        result = self.rescue.step(observer, self.witnesses.before_step())
        self.skips.after_step()
        self.cut_check.after_step()
        votes = self.ballot.count()
        if not votes.stop:
            self.witnesses.after_step()
        self.metrics = {}
        if self.meter.after_step():
            self._note_timing()
        self.report(Stepped(progress.step, result.loss, self.meter.timing, progress.tokens))
        if damaged := self.stepper.feed.damaged:
            self._name_damaged(damaged)
        self.auditor.after_step()
        self.saver.check()
        return votes

    def _note_timing(self) -> None:
        assert self.meter.timing
        timing = self.meter.timing
        if writer := self.saver.writer:
            writer.attempt.note(timing, writer.elapsed())
        if not self._has_advised and (
            advice := timing.advice(self.state.setup.settings.loader_workers)
        ):
            self.report(Info(advice))
            self._has_advised = True

    def _name_damaged(self, examples: list[str]) -> None:
        """The first few, and then ever fewer, since web data has thousands."""
        progress = self.state.progress
        for count, example in enumerate(examples, progress.damaged - len(examples) + 1):
            if count <= _NAMED_DAMAGED or count.bit_count() == 1:
                so_far = f"{counted(count, 'damaged example')} so far"
                self.report(Warned(f"Step {progress.step} left out {example} ({so_far})."))
        has_seen_enough = (
            progress.examples >= 1000 or progress.step == self.state.setup.settings.max_steps
        )
        if has_seen_enough and 2 * progress.damaged > progress.examples:
            raise InputError(
                f"{progress.damaged:,} of {progress.examples:,} examples were damaged, the last "
                f"{examples[-1]}. That is too many to skip. If the recipe does not need that "
                "field, name it in load_shards(raw=...)."
            )

    def _after_step(self, save_requested: bool = False) -> Stop | None:
        """Log, validate, preview and save, as due after this step. None of it changes the state."""
        step, settings, plateau = self.state.step, self.state.setup.settings, self.state.plateau
        due = self.cadence.due(step)
        try:
            self._log_training(due.logs)
            if step == self.first_step:
                self._rehearse()
            if due.validates:
                self._validate()
                if self.cadence.validates_at_any_length(step):  # a longer run must count alike
                    plateau = plateau_after(plateau, settings, self.metrics)
            elif due.logs_epoch:
                losses = self._evaluate(full=False)
                self._log("epoch", self.state.progress.this_epoch.means() | losses)
            is_last = settings.sample_every_updates and is_out_of_patience(plateau, settings)
            if (is_last or due.previews) and self._can_sample:
                self.saver.record_preview(self._from_rank_0(Activity.PREVIEW, self._preview))
        except EvaluationInterrupted as interruption:
            return interruption.stop
        except Exception as error:
            if not isinstance(error, _SIGNS_OF_UNSOUND_WEIGHTS):
                self.rescue.after_error()
            raise
        self.state.release_recipe_state()
        self.state.plateau = plateau
        self.saver.note_logged(self.metrics)
        if (save_requested or due.saves) and not self.divergence():
            self._save()
        return None

    def _rehearse(self) -> None:
        """Try a little of a validation and a preview, so that a fault shows now, not hours later.

        The recipe's own errors only warn, since its code may need a model that has learned more.
        """
        step, settings = self.state.step, self.state.setup.settings
        soon = range(0) if self.is_try_out else range(step, step + _SOON)
        validates = bool(self.sweep_metric) or not any(map(self.cadence.validates, soon))
        will_sample = self._can_sample and (settings.sample_every_updates or settings.eval_features)
        samples = bool(will_sample) and not any(map(self.cadence.previews, soon))
        if not (validates or samples):
            return
        self.group.clock.enter(Activity.START)
        try:
            with nondeterminism_explained():
                weights = self.state.weight_sets()[RAW]
                quantities = self.evaluator.rehearse(weights, validates, samples)
        except UnbrokenError:
            raise
        except Exception as error:  # noqa: BLE001 (the recipe's code may raise anything)
            self.report(
                Warned(
                    "A trial validation and preview failed. Unless more training cures this, "
                    f"the first real one will end the run. Mend it now:\n{explain(error)}"
                )
            )
            quantities = None
        if validates:
            wanted = {
                "keep_best_metric": (settings.keep_best_metric, self.cadence.next_validation(step)),
                "The sweep's metric": (self.sweep_metric, settings.max_steps),
            }
            require_coming_metrics(wanted, quantities, self.state, self.group, self.evaluator)

    def _log_training(self, is_due: bool) -> None:
        progress = self.state.progress
        if progress.last and progress.last.skipped:
            failing = progress.failing_phases.items()
            phases = [name for name, (_, _, last) in failing if last == progress.step]
            values = {"loss": progress.last.loss, "grad_norm": progress.last.grad_norm}
            values |= {f"{name}_skipped": 1 for name in phases}
            values["skipped_total"] = progress.skipped + progress.left_out
            cause = progress.last.cause
            self._log("skip", values | ({"cause": cause} if cause else {}))
            is_milestone = not cause and progress.skipped in (1, 10, 100, 1000)
            is_normal = self.state.scaler.is_enabled()  # fp16 skips steps to find its loss scale
            if is_milestone and not is_normal:
                what = f"the update of {listed(phases)} " if phases else ""
                outcome = f"{what}is skipped ({progress.skipped} so far)"
                self.report(Warned(f"Step {progress.step} was not finite, and {outcome}."))
            if cause == SPIKE and (progress.left_out <= 10 or progress.left_out.bit_count() == 1):
                spike = f"its gradient norm of {progress.last.grad_norm:.4g} is a spike"
                self.report(Info(f"Step {progress.step} is skipped: {spike}."))
        if progress.last and is_due:
            summary = progress.since_log.summary() | {"kimg": progress.examples / 1000}
            if progress.tokens is not None:
                summary["tokens"] = progress.tokens
            if self.state.scaler.is_enabled():
                summary["loss_scale"] = self.state.scaler.get_scale()
            if progress.damaged:
                summary["damaged_total"] = progress.damaged
            self._log("train", summary)

    def _validate(self) -> None:
        progress = self.state.progress
        trained = progress.since_validation.means()
        if not trained:  # at step 0
            trained = {"train_loss": self.evaluator.first_batch_loss()}
        self.metrics = trained | self._evaluate(full=True)
        if self._leads:
            name = self.state.setup.settings.keep_best_metric
            require_metric("keep_best_metric", name, self.metrics)
        self._log("validation", self.metrics)
        self.report(Validated(progress.step, self.metrics))

    def _evaluate(self, full: bool) -> dict[str, float]:
        weight_sets = self.state.weight_sets()
        return self._from_rank_0(
            Activity.VALIDATION, lambda: self.evaluator.evaluate(weight_sets, full)
        )

    def _preview(self) -> Any:
        return self.evaluator.preview(self.state.weight_sets())

    def _from_rank_0(self, activity: Activity, evaluate: Callable[[], T]) -> T:
        """Only rank 0 calls metrics() and preview(), but its standby needs their results too."""
        group, recipe = self.group, self.state.setup.recipe
        group.clock.enter(activity)
        self.auditor.compare_replicas(before=activity)
        self.state.hold_recipe_state()
        if group.size == 1:
            return evaluate()
        before = joint_digest(recipe.state_dict())
        result, has_changed = group.from_rank_0(
            (evaluate(), joint_digest(recipe.state_dict()) != before)
        )
        if has_changed:  # as in a recipe that keeps its best score
            self.state.recipe_is_replicated = False
        return result

    def _log(self, event: str, values: dict[str, Any]) -> None:
        progress = self.state.progress
        epoch, batch = self.cadence.order.position(max(progress.step - 1, 0))
        place = {"epoch": epoch + 1, "batch_index": batch + 1 if progress.step else 0}
        lr = progress.last.lr if progress.last else self.state.schedule.first_peak_lr
        row = {"event": event, "step": progress.step, **place, **values, "lr": lr}
        self.saver.record(row)

    def _save(self, is_logged: bool = True) -> None:
        if not self.saver.is_saved(is_logged):
            self.group.clock.enter(Activity.SAVE)
            self.auditor.compare_replicas()
            self.saver.save(is_logged)
            self.witnesses.note_save()
        if self.meter.timing:
            self.meter.read()
            self._note_timing()

    @property
    def _has_new_metric(self) -> bool:
        resumed, name = self.saver.resumed, self.state.setup.settings.keep_best_metric
        return bool(
            resumed and name and resumed.run_details.settings.get("keep_best_metric") != name
        )

    @property
    def _stops_early(self) -> bool:
        return is_out_of_patience(self.state.plateau, self.state.setup.settings)

    @property
    def _leads(self) -> bool:
        return self.group.rank == 0

    @property
    def _can_sample(self) -> bool:
        return any(overrides(self.state.setup.recipe, method) for method in ("sample", "preview"))

    def divergence(self) -> tuple[str, int] | None:
        """The reason, and the first bad step."""
        progress, settings = self.state.progress, self.state.setup.settings
        if (limit := settings.diverge_after_skips) is None:
            return None
        # A short run may end before diverge_after_skips is reached, and must not count as finished.
        has_ended = progress.step == settings.max_steps
        if not (has_ended or progress.skipped_in_a_row or progress.failing_phases):
            return self.skips.excess(limit)
        never_updated = has_ended and progress.skipped == progress.step
        # A phase that runs only in some steps fails in a row of its own.
        rows = {f" of {name}": row[:2] for name, row in progress.failing_phases.items()}
        rows[""] = progress.skipped_in_a_row, progress.step - progress.skipped_in_a_row + 1
        for whose, (count, first) in rows.items():
            if never_updated or count >= limit:
                span = f"from step {first} to {progress.step}"
                return f"the loss or the gradients{whose} were not finite {span}", first
        if has_ended and not math.isfinite(self.metrics.get("train_eval_loss", 0.0)):
            first = progress.step - max(progress.skipped_in_a_row - 1, 0)
            return "the final weights give a loss that is not finite", first
        return self.skips.excess(limit)

    def _diverge(self, reason: str, first: int) -> Outcome:
        progress = self.state.progress
        self.auditor.compare_replicas()  # a flipped bit can also make steps that are not finite
        if not progress.skipped_in_a_row:  # the fault may lie in the evaluation, not the weights
            self._save(is_logged=False)
        if culprits := self.skips.culprits():
            reason = f"{reason}. {culprits}"
        self._log("diverged", {"first_bad_step": first})
        return Outcome("diverged", progress.step, reason, first_bad_step=first)
