from hypothesis import given
from hypothesis import strategies as st

from unbroken.determinism.microbatches import share
from unbroken.determinism.tree import TreeSum, join_siblings, subtrees_of


def bracket(left, right):
    return f"({left}+{right})"


def written_out(microbatches):
    """The tree by its definition: split at the largest power of two that leaves a rest."""
    if len(microbatches) == 1:
        return str(microbatches[0])
    half = 1 << (len(microbatches) - 1).bit_length() - 1
    return bracket(written_out(microbatches[:half]), written_out(microbatches[half:]))


def test_the_documented_order():
    assert written_out(range(7)) == "(((0+1)+(2+3))+((4+5)+6))"


@given(st.integers(1, 70), st.integers(1, 20))
def test_the_order_of_additions_does_not_depend_on_the_workers(count, workers):
    whole = TreeSum(bracket)
    for rank in range(workers):
        own = TreeSum(bracket)
        for microbatch in share(count, rank, workers):
            own.push(range(microbatch, microbatch + 1), str(microbatch))
            assert len(own.subtrees) <= 2 * count.bit_length()
        assert [microbatches for microbatches, _ in own.subtrees] == subtrees_of(
            share(count, rank, workers)
        )
        for subtree in own.subtrees:
            whole.push(*subtree)
    assert whole.total() == written_out(range(count))


@given(st.lists(st.integers(0, 3), min_size=1, max_size=70))
def test_nor_on_which_siblings_a_node_joins_first(nodes):
    count, joined = len(nodes), {}
    for node in set(nodes):
        held = {range(n, n + 1): str(n) for n in reversed(range(count)) if nodes[n] == node}
        joined |= join_siblings(held, bracket, count)
    assert join_siblings(joined, bracket, count) == {range(count): written_out(range(count))}
