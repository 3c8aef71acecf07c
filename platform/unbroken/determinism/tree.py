"""The one order in which microbatches are added: a binary tree over their numbers.

Floating-point addition is not associative, so the order decides the bits. Seven microbatches are
always ((0+1)+(2+3)) + ((4+5)+6), whoever computes them.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Generic, TypeVar

T = TypeVar("T")


class TreeSum(Generic[T]):
    """Takes subtrees in order, and joins siblings as soon as both are there.

    For n microbatches it holds only about log2(n) partial sums at a time.
    """

    def __init__(self, add: Callable[[T, T], T], count: int | None = None) -> None:
        """Given the `count` of microbatches, it also joins the short subtrees at the right edge."""
        self._add, self._count = add, count
        self.subtrees: list[tuple[range, T]] = []

    def push(self, microbatches: range, value: T) -> None:
        while self.subtrees and self._are_siblings(self.subtrees[-1][0], microbatches):
            left_microbatches, left = self.subtrees.pop()
            microbatches = range(left_microbatches.start, microbatches.stop)
            value = self._add(left, value)
        self.subtrees.append((microbatches, value))

    def total(self) -> T:
        """The root, once every microbatch from 0 on has been pushed."""
        values = (value for _, value in reversed(self.subtrees))
        return functools.reduce(lambda right, left: self._add(left, right), values)

    def _are_siblings(self, left: range, right: range) -> bool:
        is_whole = len(left) == len(right) or (len(left) > len(right) and right.stop == self._count)
        return is_whole and left.stop == right.start and left.start % (2 * len(left)) == 0


def join_siblings(
    subtrees: Mapping[range, T], add: Callable[[T, T], T], count: int | None = None
) -> dict[range, T]:
    """Takes subtrees in any order and with gaps, and returns them in order."""
    tree = TreeSum(add, count)
    for microbatches in sorted(subtrees, key=lambda microbatches: microbatches.start):
        tree.push(microbatches, subtrees[microbatches])
    return dict(tree.subtrees)


@functools.cache
def subtrees_of(microbatches: range) -> list[range]:
    """The largest whole subtrees that make up a range of microbatches."""
    tree = TreeSum[int](operator.add)
    for microbatch in microbatches:
        tree.push(range(microbatch, microbatch + 1), 0)
    return [subtree for subtree, _ in tree.subtrees]


def tree_sum(values: Iterable[float]) -> float:
    tree = TreeSum[float](operator.add)
    for microbatch, value in enumerate(values):
        tree.push(range(microbatch, microbatch + 1), value)
    return tree.total()
