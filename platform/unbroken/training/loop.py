"""The loop. Every recipe and every launcher goes through it."""

import math
from dataclasses import dataclass, field
from typing import Any

from unbroken.batches.order import DataOrder
from unbroken.events import AT_STEP, Outcome, Report, Stepped, Stop, Validated, Warned
from unbroken.recipes.recipe import overrides
from unbroken.training.cadence import Cadence
from unbroken.training.evaluation import Evaluator
from unbroken.training.passes import Interrupted
from unbroken.training.progress import Window
from unbroken.training.ranking import check_ranking, require_ranking_metric
from unbroken.training.recorder import Recorder
from unbroken.training.state import State
from unbroken.training.step import Stepper


@dataclass
class Loop:
    state: State
    order: DataOrder
    cadence: Cadence
    stepper: Stepper
    evaluator: Evaluator
    recorder: Recorder | None  # on rank 0 only
    report: Report
    metrics: dict[str, float] = field(default_factory=dict)  # of the current step, if validated

    def run(self, last_step: int, observed: bool) -> Outcome:
        """Train to `last_step`. `observed` says whether the current step's rows are logged."""
        progress, settings = self.state.progress, self.state.recipe.settings
        scorer = self.evaluator.scorer
        check_ranking(settings, scorer.features.name if scorer else None)
        stop = None if observed else self._observe()
        while not stop and not self._divergence() and progress.step < last_step:
            stop = self._step() or self._observe()

        if stop:
            # Time may be short. Whatever is due at this step is left to the resume.
            self._save(observed=False)
            return Outcome("stopped", progress.step, stop.reason, stop.signal)
        if reason := self._divergence():
            return self._diverge(reason)
        self._save()
        if progress.step < settings.max_steps:
            return Outcome("stopped", progress.step, AT_STEP.reason, metrics=self.metrics)
        return Outcome("finished", progress.step, metrics=self.metrics)

    def _step(self) -> Stop | None:
        progress = self.state.progress
        # Windows open here and not where their rows are written, so observing changes no state.
        if self.cadence.logs(progress.step):
            progress.since_log = Window()
        if self.cadence.validates(progress.step):
            progress.since_validation = Window()
        if self.cadence.ends_epoch(progress.step):
            progress.this_epoch = Window()

        result, stop = self.stepper.step()
        progress.advance(result, self.order.batch_length(progress.step))
        self.state.recipe.step = progress.step
        self.metrics = {}
        if self.recorder:
            self.report(Stepped(progress.step, result.values["loss"]))
            self.recorder.check()
        return stop

    def _observe(self) -> Stop | None:
        """Log, validate, preview and save, as due after this step."""
        step = self.state.progress.step
        try:
            self._log_training()
            if self.cadence.validates(step):
                self._validate()
            elif self.cadence.logs_epoch(step):
                losses = self.evaluator.evaluate(full=False)
                self._log("epoch", self.state.progress.this_epoch.means() | losses)
            if self.recorder and self.cadence.previews(step) and self._can_sample:
                self.recorder.journal.record_preview(step, self.evaluator.preview())
        except Interrupted as interruption:
            return interruption.stop
        except Exception:
            if step:  # the weights are sound, and a fault in sample() should not cost them
                self._save(observed=False)
            raise
        due = self.recorder and (self.cadence.saves(step) or self.recorder.save_is_overdue())
        if due and not self._divergence():
            self._save()
        return None

    def _log_training(self) -> None:
        progress = self.state.progress
        if progress.last and progress.last.skipped:
            facts = {"loss": progress.last.values["loss"], "grad_norm": progress.last.grad_norm}
            self._log("skip", facts | {"skipped_total": progress.skipped})
            is_round = progress.skipped in (1, 10, 100, 1000)
            if (
                self.recorder and is_round and not self.state.scaler.is_enabled()
            ):  # fp16 skips often
                count = f"{progress.skipped} so far"
                self.report(
                    Warned(f"Step {progress.step} was not finite, and is skipped ({count}).")
                )
        if progress.last and self.cadence.logs(progress.step):
            summary = progress.since_log.summary() | {"kimg": progress.examples / 1000}
            if self.state.scaler.is_enabled():
                summary["loss_scale"] = self.state.scaler.get_scale()
            self._log("train", summary)

    def _validate(self) -> None:
        progress = self.state.progress
        trained = progress.since_validation.means()
        untrained = {} if trained else {"train_loss": self.evaluator.first_batch_loss()}
        self.metrics = trained | untrained | self.evaluator.evaluate(full=True)
        if self.recorder:
            require_ranking_metric(self.state.recipe.settings, self.metrics)
            self._log("validation", self.metrics)
            self.report(Validated(progress.step, self.metrics))

    def _log(self, event: str, values: dict[str, Any]) -> None:
        if not self.recorder:
            return
        progress = self.state.progress
        epoch, batch = divmod(max(progress.step - 1, 0), self.order.steps_per_epoch)
        place = {"epoch": epoch + 1, "batch_index": batch + 1 if progress.step else 0}
        lr = progress.last.lr if progress.last else self.state.peak_lrs[0]
        row = {"event": event, "step": progress.step, **place, **values, "lr": lr}
        self.recorder.journal.record(row | {"elapsed_s": self.recorder.elapsed()})

    def _save(self, observed: bool = True) -> None:
        if self.recorder:
            self.recorder.save(self.metrics if observed else {}, observed)

    @property
    def _can_sample(self) -> bool:
        return any(overrides(self.state.recipe, method) for method in ("sample", "preview"))

    def _divergence(self) -> str | None:
        progress, settings = self.state.progress, self.state.recipe.settings
        if settings.diverge_after_skips is None:
            return None
        # A run may end before its streak is long enough. It must not pass for a success.
        has_ended = progress.step == settings.max_steps
        never_updated = has_ended and progress.skipped == progress.step
        if never_updated or progress.skipped_in_a_row >= settings.diverge_after_skips:
            first = progress.step - progress.skipped_in_a_row + 1
            return f"the loss or the gradients were not finite from step {first} to {progress.step}"
        if has_ended and not math.isfinite(self.metrics.get("train_eval_loss", 0.0)):
            return "the final weights give a loss that is not finite"
        return None

    def _diverge(self, reason: str) -> Outcome:
        progress = self.state.progress
        if not progress.skipped_in_a_row:  # the fault may lie in the evaluation, not the weights
            self._save(observed=False)
        first = progress.step - max(progress.skipped_in_a_row - 1, 0)
        self._log("diverged", {"first_bad_step": first})
        return Outcome("diverged", progress.step, reason, first_bad_step=first)
