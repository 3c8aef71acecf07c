from hypothesis import given
from hypothesis import strategies as st

from unbroken.batches.pieces import share
from unbroken.reduction.tree import TreeSum, subtrees_of


def bracket(left, right):
    return f"({left}+{right})"


def written_out(pieces):
    """The tree by its definition: split at the largest power of two that leaves a rest."""
    if len(pieces) == 1:
        return str(pieces[0])
    half = 1 << (len(pieces) - 1).bit_length() - 1
    return bracket(written_out(pieces[:half]), written_out(pieces[half:]))


def test_the_documented_order():
    assert written_out(range(7)) == "(((0+1)+(2+3))+((4+5)+6))"


@given(st.integers(1, 70), st.integers(1, 20))
def test_the_order_of_additions_does_not_depend_on_the_workers(count, workers):
    whole = TreeSum(bracket)
    for rank in range(workers):
        own = TreeSum(bracket)
        for piece in share(count, rank, workers):
            own.push(range(piece, piece + 1), str(piece))
            assert len(own.subtrees) <= 2 * count.bit_length()
        assert [pieces for pieces, _ in own.subtrees] == subtrees_of(share(count, rank, workers))
        for subtree in own.subtrees:
            whole.push(*subtree)
    assert whole.total() == written_out(range(count))
