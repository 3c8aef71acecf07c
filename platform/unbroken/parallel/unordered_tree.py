"""The sum of `tree.py` for subtrees that come in any order, or never."""

from torch import Tensor

from unbroken.determinism.tree import subtrees_of


class UnorderedTreeSum:
    """A missing microbatch adds nothing. Sums go into the tensors that were pushed."""

    def __init__(self) -> None:
        self.parts: dict[range, Tensor] = {}

    def push(self, parts: dict[range, Tensor], settled: int) -> None:
        """Nothing more will come for the microbatches before number `settled`."""
        self.parts |= parts
        for span in sorted(self.parts, key=lambda span: span.start):
            if span.start <= settled:
                settled = max(settled, span.stop)
        for subtree in subtrees_of(range(settled)):
            if inside := [span for span in self.parts if span.start in subtree]:
                self.parts[subtree] = self._pop_sum(subtree, inside)
        for span, part in self.parts.items():
            if part.untyped_storage().nbytes() > part.nbytes:  # it would keep the inbox alive
                self.parts[span] = part.clone()

    def total(self) -> Tensor:
        count = max(span.stop for span in self.parts)
        return self._pop_sum(range(1 << (count - 1).bit_length()), list(self.parts))

    def _pop_sum(self, subtree: range, inside: list[range]) -> Tensor:
        if len(inside) == 1:
            return self.parts.pop(inside[0])
        halves = subtree[: len(subtree) // 2], subtree[len(subtree) // 2 :]
        groups = [(half, [span for span in inside if span.start in half]) for half in halves]
        left, *right = (self._pop_sum(half, spans) for half, spans in groups if spans)
        return left.add_(right[0]) if right else left
