"""Computing one microbatch of a step twice, from its fetch onward, and comparing the results."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from unbroken.determinism.digests import checksums, joint_digest
from unbroken.parallel.buffers import persistent_buffers
from unbroken.parallel.group import WorkerGroup
from unbroken.recipes.setup import Setup
from unbroken.worker.audit.comparison import Checksums, Difference, compare
from unbroken.worker.audit.inputs import Inputs

_DATA = (
    "The data set gives other examples for the same indices. If an augmenter has a random "
    "generator of its own, call unbroken.reseed() on it before each use."
)
_CHANGED_INPUT = (
    "The forward pass changes this, as ActNorm changes its weights on its first batch. "
    "Move that to before_step()."
)
_COMPUTATION = (
    "loss() or a layer has a random generator of its own (see unbroken.reseed), keeps state "
    "between calls, or depends on the rank. Or a kernel is not deterministic, or the workers' "
    "hardware differs."
)

# Gets the phase, any difference, its likely cause, and this worker's checksums.
Judge = Callable[[str, Difference | None, str, Checksums], None]


class MicrobatchAudit:
    """Follows one step. For each phase: `begin`, the notes on each microbatch, then `finish`."""

    def __init__(self, setup: Setup, group: WorkerGroup, turn: int, judge: Judge) -> None:
        """`turn` grows by one from audit to audit, so that every worker's turn comes."""
        self._model, self._group, self._turn, self._judge = setup.model, group, turn, judge
        self._inputs = Inputs(setup)
        self.saw_state_change = False

    def begin(self, shares: Sequence[Sequence[int]], may_change_weights: bool) -> None:
        """`shares` are the microbatches that each worker will compute.

        Only if they `may_change_weights` is a copy of those kept, since it takes much memory.
        """
        busy = [rank for rank, share in enumerate(shares) if share]
        lap, place = divmod(self._turn, len(busy))
        self._number = shares[busy[place]][lap % len(shares[busy[place]])]
        self._repeats = self._group.rank == busy[(place + 1) % len(busy)]
        self._batches: list[str] = []
        self._results: list[Checksums] = []
        self._before = self._inputs.checksums()
        self._after_each: list[Checksums] = []
        # A forward pass may change its inputs, and the repeat must neither see nor redo that.
        self._restorable = self._inputs.names(with_weights=may_change_weights)
        self._originals = self._inputs.copy(self._restorable) if self._repeats else {}

    def note_batch(self, number: int, batch: Any) -> None:
        if number == self._number:
            self._batches.append(joint_digest(batch))
        self._of_split: Counter[Tensor] | None = Counter() if number == self._number else None

    def note_gradient(self, weight: Tensor, gradient: Tensor) -> None:
        """A split weight's whole gradient exists only for a moment."""
        if self._of_split is not None:
            self._of_split[weight] += checksums({"": gradient})[""]

    def note_result(self, number: int, loss: Tensor) -> None:
        """The parameters hold the microbatch's gradients."""
        self._after_each.append(self._changes())
        if (of_split := self._of_split) is not None:
            weights = {f"the gradient of {name}": w for name, w in self._model.named_parameters()}
            buffers = persistent_buffers(self._model)
            tensors = {name: w.grad for name, w in weights.items() if w.grad is not None}
            tensors |= {f"the buffer {name}": getattr(*place) for name, place in buffers.items()}
            split = {name: of_split[w] for name, w in weights.items() if w in of_split}
            self._results.append(checksums({"the loss": loss, **tensors}) | split)

    def finish(self, phase: str, communicated: bool, repeat: Callable[[int], None]) -> None:
        """`repeat` fetches and computes a microbatch, and makes the notes on it."""
        changed = self._changes().keys()
        everyone = self._group.gather((communicated, bool(changed), changed <= self._restorable))
        have_communicated, have_changed, can_restore = zip(*everyone, strict=True)
        self.saw_state_change |= any(have_changed)
        if any(have_communicated):
            return  # nobody would answer the repeat's collective
        if self._repeats and all(can_restore):
            kept = self._inputs.copy(changed)
            self._inputs.load({name: self._originals[name] for name in changed})
            repeat(self._number)
            undone = self._changes().keys() & self._restorable
            self._inputs.load({name: self._originals[name] for name in undone} | kept)
        self._originals = {}

        mine = dict(item for own in (*self._after_each, *self._results) for item in own.items())
        if difference := compare(self._group, self._after_each):
            self._judge(phase, difference, _CHANGED_INPUT, mine)
        elif difference := compare(self._group, self._results):
            # The batch counts only now, since it may hold something harmless such as a time.
            batches = {batch for own in self._group.gather(self._batches) for batch in own}
            self._judge(phase, difference, _DATA if len(batches) > 1 else _COMPUTATION, mine)
        else:
            self._judge(phase, None, "", mine)

    def _changes(self) -> Checksums:
        """Of the inputs that are no longer as the phase found them."""
        now = self._inputs.checksums()
        return {name: now[name] for name, before in self._before.items() if now[name] != before}
