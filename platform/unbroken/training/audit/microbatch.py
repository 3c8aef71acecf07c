"""Computing one microbatch of a step twice, from its fetch onward, and comparing the results."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from unbroken.digests import checksums, is_plain, joint_digest
from unbroken.distributed.group import WorkerGroup
from unbroken.training.audit.comparison import Checksums, Difference, compare

_DATA = (
    "The data set gives other examples for the same indices. If an augmenter has a random "
    "generator of its own, call unbroken.reseed() on it before each use."
)
_CHANGED_WEIGHT = (
    "The forward pass changes this weight, as ActNorm does on its first batch. "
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

    def __init__(self, model: nn.Module, group: WorkerGroup, turn: int, judge: Judge) -> None:
        """`turn` grows by one from audit to audit, so that every worker's turn comes."""
        self._model, self._group, self._turn, self._judge = model, group, turn, judge
        self._weights = dict(model.named_parameters())
        self.saw_weights_change = False

    def begin(self, shares: Sequence[Sequence[int]]) -> None:
        """`shares` are the microbatches that each worker will compute."""
        busy = [rank for rank, share in enumerate(shares) if share]
        lap, place = divmod(self._turn, len(busy))
        self._number = shares[busy[place]][lap % len(shares[busy[place]])]
        self._repeats = self._group.rank == busy[(place + 1) % len(busy)]
        self._batches: list[str] = []
        self._results: list[dict[str, int]] = []
        self._weights_after: list[dict[str, int]] = []
        self._weights_before = checksums(self._weights)
        # A forward pass may change weights, and the repeat must neither see nor redo that.
        self._originals = _on_host(self._weights) if self._repeats else {}

    def note_batch(self, number: int, batch: Any) -> None:
        if number == self._number:
            self._batches.append(joint_digest(batch))

    def note_result(self, number: int, loss: Tensor) -> None:
        """The parameters hold the microbatch's gradients."""
        self._weights_after.append(checksums(self._weights))
        if number == self._number:
            gradients = ((name, weight.grad) for name, weight in self._weights.items())
            buffers = _persistent_buffers(self._model)
            tensors = {f"the gradient of {name}": g for name, g in gradients if g is not None}
            tensors |= {f"the buffer {name}": buffer for name, buffer in buffers.items()}
            self._results.append(checksums({"the loss": loss, **tensors}))

    def finish(self, phase: str, communicated: bool, repeat: Callable[[int], None]) -> None:
        """`repeat` fetches and computes a microbatch, and makes the notes on it."""
        changed = self._changed_weights()
        everyone = self._group.gather((communicated, bool(changed)))
        self.saw_weights_change |= any(has_changed for _, has_changed in everyone)
        if any(has_communicated for has_communicated, _ in everyone):
            return  # nobody would answer the repeat's collective
        if self._repeats:
            kept = _on_host({name: self._weights[name] for name in changed})
            self._load(changed, self._originals)
            repeat(self._number)
            self._load({*changed, *self._changed_weights()}, self._originals | kept)
            self._originals = {}

        mine = ChainMap(*self._weights_after, *self._results)
        if difference := compare(self._group, self._weights_after):
            self._judge(phase, difference, _CHANGED_WEIGHT, mine)
        elif difference := compare(self._group, self._results):
            # The batch counts only now, since it may hold something harmless such as a time.
            batches = {batch for own in self._group.gather(self._batches) for batch in own}
            self._judge(phase, difference, _DATA if len(batches) > 1 else _COMPUTATION, mine)
        else:
            self._judge(phase, None, "", mine)

    def _changed_weights(self) -> list[str]:
        now = checksums(self._weights)
        return [name for name, before in self._weights_before.items() if now[name] != before]

    def _load(self, names: Iterable[str], values: Mapping[str, Tensor]) -> None:
        for name in names:
            self._weights[name].data.copy_(values[name])


def _on_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: t.detach().to("cpu", copy=True) for name, t in tensors.items() if is_plain(t)}


def _persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The others may be caches, which differ with what a worker has seen."""
    return {
        f"{path}.{name}".lstrip("."): buffer
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }
