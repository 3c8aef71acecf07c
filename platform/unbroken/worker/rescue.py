"""Keeping the work that is done, when a worker is lost or hangs, or the recipe raises."""

from collections.abc import Callable
from typing import TypeVar

from unbroken.errors import SupersededError, UnbrokenError, WorkerLostError
from unbroken.monitoring.activity import Activity
from unbroken.monitoring.events import EventSink, Stop, Warned
from unbroken.parallel.group import WorkerGroup
from unbroken.training.observer import Observer
from unbroken.training.progress import StepResult
from unbroken.training.state import State
from unbroken.training.step import Stepper
from unbroken.worker.saver import Saver

T = TypeVar("T")

_ALONE_SECONDS = 60.0  # a step that would take one worker longer is not worth the others' wait


class Rescue:
    def __init__(
        self, state: State, group: WorkerGroup, stepper: Stepper, saver: Saver, report: EventSink
    ) -> None:
        self._state, self._group, self._stepper = state, group, stepper
        self._saver, self._report = saver, report
        self._collectives_at_start = group.recipes_collectives()
        self._lost: WorkerLostError | None = None

    def step(self, observer: Observer | None, after_begin: Callable[[], None]) -> StepResult:
        """Half a step cannot be saved or undone. So if a worker is lost, a survivor finishes it."""
        self._stepper.begin(self._or_alone)
        self._or_alone(after_begin)
        result = self._or_alone(lambda: self._stepper.finish(None if self._lost else observer))
        if self._lost:
            raise self._lost
        return result

    def after_error(self) -> None:
        """A fault in the recipe's sample() or metrics() should not cost the weights."""
        if self._state.step and not self._may_hold_rubbish():
            self._saver.save_after_error()

    def after_loss(self, cause: str, stop: Stop | None, has_diverged: bool) -> None:
        """After a lost worker or a hang: commit the last finished step, if that falls to us."""
        state, clock = self._state, self._group.clock
        clock.is_interrupted = False
        clock.enter(Activity.SAVE)
        is_whole = not (state.is_midway or state.is_mutated_by_forward or self._may_hold_rubbish())
        may_save = is_whole and state.step > 0 and not has_diverged
        status, reason = ("stopped", stop.reason) if stop else ("failed", cause)
        try:
            self._saver.close_alone(status, reason, may_save, self._report)
        except SupersededError:
            pass  # the standby has taken over
        except (OSError, UnbrokenError) as failure:  # the restart may fare better
            self._report(Warned(f"The last step could not be saved: {failure}"))

    def _or_alone(self, work: Callable[[], T]) -> T:
        try:
            return work()
        except WorkerLostError as error:
            if not (self._state.is_midway and self._may_finish_alone()):
                raise
            self._lost = error
        self._group.go_on_alone()
        self._stepper.feed.reopen(self._state.step)
        return work()

    def _may_finish_alone(self) -> bool:
        reading, microbatches = self._group.clock.read(), self._state.setup.settings.microbatches
        seconds = reading.microbatch_seconds / max(reading.microbatches, 1) * microbatches
        is_possible = not (self._recipe_needs_others() or self._state.is_mutated_by_forward)
        return is_possible and seconds < _ALONE_SECONDS and self._saver.can_save_alone()

    def _recipe_needs_others(self) -> bool:
        """It may call collectives anywhere, as a distributed optimizer does in its step."""
        return self._group.recipes_collectives() > self._collectives_at_start

    def _may_hold_rubbish(self) -> bool:
        """Nothing checks the results of a recipe's own collectives after NCCL is aborted."""
        return self._group.clock.is_cut_off and self._recipe_needs_others()
