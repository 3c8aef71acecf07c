"""Ending a run that skips a large share of its updates, and finding the examples behind that."""

import collections
import contextlib
import math
from collections.abc import Iterator

from unbroken.datasets.batches import BatchRequest
from unbroken.datasets.order import Indices
from unbroken.errors import WorkerLostError
from unbroken.parallel.group import WorkerGroup
from unbroken.training.state import State
from unbroken.training.trial import Trial
from unbroken.training.undo import undone
from unbroken.wording import counted, listed

_LARGE_SHARE = 0.1
_FEW, _FEW_AT_THE_END = 25, 5  # so that a run's first steps, or a very short run, may skip some
_LASTING_RISE = 25  # spikes, after which the median has followed the norms
# fp16 halves its scale until the gradients fit, and tries to double it after so many good updates.
_SCALE_SEARCH, _GROWTH_INTERVAL = 24, 2000
_SEARCHED_STEPS, _MOST_PASSES = 8, 200


class Skips:
    """All workers call it alike."""

    def __init__(self, state: State, group: WorkerGroup, trial: Trial) -> None:
        self._state, self._group, self._trial = state, group, trial
        self._failed: collections.deque[int] = collections.deque(maxlen=_SEARCHED_STEPS)
        self._passes_left = _MOST_PASSES + state.setup.settings.microbatches
        self._has_passed = False  # whether the search has met examples that do not fail

    def after_step(self) -> None:
        if (last := self._state.progress.last) and last.has_failed:
            self._failed.append(self._state.step)

    def excess(self, limit: int) -> tuple[str, int] | None:
        """The reason and a bad step, if too many were skipped. `limit` is diverge_after_skips."""
        state, progress = self._state, self._state.progress
        settings = state.setup.config.settings
        if progress.step == settings.max_steps:
            limit = limit if limit > _FEW else _FEW_AT_THE_END
        elif progress.last and progress.last.skipped:
            limit = max(limit, _FEW)
        else:
            return None
        listed_steps = sum(step <= progress.step for step in set(settings.skip_steps or ()))
        failed, spikes = progress.skipped, max(progress.left_out - listed_steps, 0)
        due, searching = progress.step - listed_steps, 0
        if state.scaler.is_enabled():
            searching = _SCALE_SEARCH + progress.step * len(state.setup.phases) // _GROWTH_INTERVAL
        # A long run's total would hide a fault that begins late. No scale spoils a loss.
        lately = progress.since_validation.counts.get("loss", 0)
        lately_failed = lately - progress.since_validation.finite_losses

        def is_large(count: int, total: int) -> bool:
            return count >= limit and count > _LARGE_SHARE * total

        step = self._failed[-1] if self._failed else progress.step
        if is_large(failed - searching, due):
            return f"{failed} of {due} updates were skipped, as they were not finite", step
        if is_large(lately_failed, lately):
            return f"{lately_failed} of the last {lately} losses were not finite", step
        if is_large(spikes - _LASTING_RISE, due):
            advice = "Raise skip_spike_ratio, or clip them with max_grad_norm"
            return f"{spikes} of {due} updates were skipped as spikes. {advice}", progress.step
        return None

    def culprits(self) -> str:
        """A sentence on the examples of the latest failed steps, if there are any."""
        if not self._failed:
            return ""
        order, found = self._state.setup.data.order, set[int]()
        with contextlib.suppress(_OutOfPasses), undone(self._state, is_thorough=False):
            for step in reversed(self._failed):
                for number, positions in enumerate(order.cut(step - 1, 1, False)[0]):
                    if positions:
                        found.update(self._search(self._trial.request(step - 1, number)))
        if not self._has_passed:
            return ""  # every example fails, so the weights are at fault
        if found:
            count = counted(len(found), "training example")
            return f"They fail on at least {count}, by index: {listed(sorted(found), 20)}"
        step = self._failed[-1]
        examples = listed(sorted(order.batch(step - 1).tolist()), 20)
        return f"No example fails by itself. Step {step} had the training examples {examples}"

    def _search(self, request: BatchRequest) -> Iterator[int]:
        """By halves, with the weights as they are now."""
        indices = request.indices
        if len(indices) == 1:  # twice, since BatchNorm refuses a single example
            yield from indices.tolist() if self._fails(request, indices.repeat(2)) else ()
        elif self._fails(request, indices):
            for half in (indices[: len(indices) // 2], indices[len(indices) // 2 :]):
                yield from self._search(request._replace(indices=half))

    def _fails(self, request: BatchRequest, indices: Indices) -> bool:
        self._passes_left -= 1
        if self._passes_left < 0:
            raise _OutOfPasses
        judged = 1 if self._state.scaler.is_enabled() else 2  # a scaled gradient may overflow
        try:
            batch = self._trial.fetch(request._replace(indices=indices))
            results = self._trial.measure(batch, is_odd=True).values()
        except WorkerLostError:
            raise
        except Exception:  # noqa: BLE001 (the loss may need a batch of its usual size)
            results = {}.values()
        fails = not all(math.isfinite(value) for each in results for value in each[:judged])
        fails = self._group.from_rank_0(fails)
        self._has_passed |= not fails
        return fails


class _OutOfPasses(Exception):
    pass
