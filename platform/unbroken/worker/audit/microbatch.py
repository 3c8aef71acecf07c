"""Computing one microbatch of a step twice, from its fetch onward, and comparing the results."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from unbroken.determinism.digests import checksums, joint_digest
from unbroken.parallel.buffers import persistent_buffers
from unbroken.parallel.group import WorkerGroup
from unbroken.training.observer import Observer
from unbroken.training.state import State
from unbroken.worker.audit.comparison import Checksums, Difference, compare
from unbroken.worker.audit.inputs import Inputs

_DATA = (
    "The data set gives other examples for the same indices. If it uses a random generator that "
    "it does not hold from its start, call unbroken.reseed() on it before each use."
)
CHANGED_INPUT = (
    "The forward pass changes this, as ActNorm changes its weights on its first batch. "
    "Move that to before_step()."
)
_COMPUTATION = (
    "loss() or a layer has a random generator of its own: call unbroken.reseed() on it before "
    "each use. Or it keeps state between calls or depends on the rank, or a kernel is not "
    "deterministic."
)

# Gets the phase, any difference, its likely cause, and this worker's checksums.
Judge = Callable[[str, Difference | None, str, Checksums], None]


class MicrobatchAudit(Observer):
    """Observes one step, and repeats one microbatch in each of its phases."""

    repeats = True

    def __init__(self, state: State, group: WorkerGroup, turn: int, judge: Judge) -> None:
        """`turn` grows by one from audit to audit, so that every worker's turn comes."""
        self._state, self._model, self._inputs = state, state.model, Inputs(state.setup)
        self._group, self._turn, self._judge = group, turn, judge

    def before_passes(self, shares: Sequence[Sequence[int]], is_first_step: bool) -> None:
        busy = [rank for rank, share in enumerate(shares) if share]
        lap, place = divmod(self._turn, len(busy))
        self._number = shares[busy[place]][lap % len(shares[busy[place]])]
        self._repeats = self._group.rank == busy[(place + 1) % len(busy)]
        self._batches: list[str] = []
        self._results: list[Checksums] = []
        self._before = self._inputs.checksums()
        self._after_each: list[Checksums] = []
        # A forward pass may change its inputs, and the repeat must neither see nor redo that.
        # A copy of the weights takes much memory, so it is made only where they may change.
        may_change_weights = is_first_step or self._state.is_mutated_by_forward
        self._restorable = self._inputs.names(with_weights=may_change_weights)
        self._originals = self._inputs.copy(self._restorable) if self._repeats else {}

    def before_forward(self, phase: str, microbatch: int, batch: Any) -> None:
        if microbatch == self._number:
            self._batches.append(joint_digest(batch))
        self._of_split: Counter[Tensor] | None = Counter() if microbatch == self._number else None

    def note_gradient(self, weight: Tensor, gradient: Tensor) -> None:
        """A split weight's whole gradient exists only for a moment."""
        if self._of_split is not None:
            self._of_split[weight] += checksums({"": gradient})[""]

    def after_backward(
        self, phase: str, microbatch: int, losses: Mapping[str, Any], weight: float
    ) -> None:
        self._after_each.append(self._changes())
        if (of_split := self._of_split) is not None:
            weights = {f"the gradient of {name}": w for name, w in self._model.named_parameters()}
            buffers = persistent_buffers(self._model)
            tensors = {name: w.grad for name, w in weights.items() if w.grad is not None}
            tensors |= {f"the buffer {name}": getattr(*place) for name, place in buffers.items()}
            split = {name: of_split[w] for name, w in weights.items() if w in of_split}
            self._results.append(checksums({"the loss": losses["loss"], **tensors}) | split)

    def after_passes(self, phase: str, communicated: bool, repeat: Callable[[int], None]) -> None:
        changed = self._changes().keys()
        everyone = self._group.gather((communicated, bool(changed), changed <= self._restorable))
        have_communicated, have_changed, can_restore = zip(*everyone, strict=True)
        self._state.is_mutated_by_forward |= any(have_changed)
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
            self._judge(phase, difference, CHANGED_INPUT, mine)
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
