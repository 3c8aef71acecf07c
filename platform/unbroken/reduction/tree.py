"""The one order in which pieces are added: a binary tree over their numbers.

Floating-point addition is not associative, so the order decides the bits. Seven pieces are always
((0+1)+(2+3)) + ((4+5)+6), whoever computes them.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T")


class TreeSum(Generic[T]):
    """Takes consecutive subtrees, and joins siblings as soon as both are there.

    So it holds a number of partial sums that is logarithmic in the number of pieces.
    """

    def __init__(self, add: Callable[[T, T], T]) -> None:
        self._add = add
        self.subtrees: list[tuple[range, T]] = []

    def push(self, pieces: range, value: T) -> None:
        while self.subtrees and _are_siblings(self.subtrees[-1][0], pieces):
            left_pieces, left = self.subtrees.pop()
            pieces, value = range(left_pieces.start, pieces.stop), self._add(left, value)
        self.subtrees.append((pieces, value))

    def total(self) -> T:
        """The root, once every piece from 0 on has been pushed."""
        values = (value for _, value in reversed(self.subtrees))
        return functools.reduce(lambda right, left: self._add(left, right), values)


def _are_siblings(left: range, right: range) -> bool:
    return len(left) == len(right) and left.start % (2 * len(left)) == 0


@functools.cache
def subtrees_of(pieces: range) -> list[range]:
    """The largest whole subtrees that make up a run of pieces."""
    tree = TreeSum[int](operator.add)
    for piece in pieces:
        tree.push(range(piece, piece + 1), 0)
    return [subtree for subtree, _ in tree.subtrees]


def tree_sum(values: Iterable[float]) -> float:
    tree = TreeSum[float](operator.add)
    for piece, value in enumerate(values):
        tree.push(range(piece, piece + 1), value)
    return tree.total()
