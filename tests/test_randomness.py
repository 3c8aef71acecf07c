import random

import numpy as np
import pytest
import torch

from unbroken.determinism import randomness
from unbroken.determinism.randomness import generators_preserved, key_bytes, seed_generators
from unbroken.errors import UnbrokenError


def draws():
    return random.random(), np.random.randn(), torch.randn(()).item(), torch.rand(()).item()


def draws_for(*key):
    seed_generators(*key)
    return draws()


def test_a_key_decides_every_generator_whatever_came_before():
    first = draws_for(1, "loss", 2, 3)
    draws()  # leaves a cached normal behind in NumPy and torch
    assert draws_for(1, "loss", 2, 3) == first


def test_the_streams_are_pinned_because_stored_runs_resume_into_them():
    seed_generators(0, "loss", 1, 2)
    found = random.getrandbits(32), np.random.randint(2**31), torch.randint(2**31, ()).item()
    assert found == (4105116889, 1542837, 77918159)


def test_the_order_and_the_borders_of_a_key_matter():
    streams = [draws_for(*key) for key in [(1, 2), (2, 1), (12,), (1, 23), (12, 3)]]
    for generator in zip(*streams, strict=True):
        assert len(set(generator)) == len(streams)


def test_torch_uses_the_whole_state_and_not_a_32_bit_seed():
    seed_generators("key")
    twister = np.random.MT19937()
    words = np.frombuffer(key_bytes(("key",), 40 + 4 * 624), "<u4", offset=40)
    twister.state = {"bit_generator": "MT19937", "state": {"key": words, "pos": 624}}
    expected = twister.random_raw(1000) % 2**16
    assert torch.randint(2**16, (1000,)).tolist() == expected.tolist()


def test_preserved_generators_go_on_as_if_nothing_happened():
    expected = draws_for("outer")
    seed_generators("outer")
    with generators_preserved():
        draws_for("inner")
    assert draws() == expected


def test_numpy_is_left_as_its_own_set_state_would_leave_it():
    np.random.randn()
    seed_generators("key")
    words = np.frombuffer(key_bytes(("key",), 40 + 8 * 624), "<u4", offset=40 + 4 * 624)
    expected = np.random.RandomState()
    expected.set_state(("MT19937", words, 624))
    assert np.random.randn(999).tolist() == expected.randn(999).tolist()


def test_a_recipe_that_seeds_numpy_itself_gets_the_usual_stream():
    expected = draws_for("key")
    np.random.seed(7)
    assert np.random.randn(9).tolist() == np.random.RandomState(7).randn(9).tolist()
    assert draws_for("key") == expected


def test_a_callers_own_kind_of_numpy_generator_is_given_back():
    before = np.random.get_bit_generator()
    np.random.set_bit_generator(own := np.random.PCG64(1))
    with generators_preserved():
        draws_for("inner")
    found = np.random.get_bit_generator()
    np.random.set_bit_generator(before)
    assert found is own
    assert own.random_raw() == np.random.PCG64(1).random_raw()


@pytest.mark.parametrize("library", ["torch", "NumPy"])
def test_a_generator_with_another_layout_is_refused_by_name(library, monkeypatch):
    class Shifted(torch.Generator):
        def get_state(self):
            return super().get_state().roll(8)

    if library == "torch":
        monkeypatch.setattr(torch, "Generator", Shifted)
    else:
        read = randomness._numpy_state
        monkeypatch.setattr(randomness, "_numpy_state", lambda twister: read(twister)[::-1])
    with pytest.raises(UnbrokenError, match=f"{library} .* lays out its random generator"):
        randomness._check_state_layouts()
