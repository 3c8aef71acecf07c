import pytest


def cases(every, *, quick):
    """`make test` takes the `quick` ones, and leaves the rest to `make test-thorough`."""
    assert set(quick) <= set(every)
    return [
        each if each in quick else pytest.param(each, marks=pytest.mark.thorough) for each in every
    ]
