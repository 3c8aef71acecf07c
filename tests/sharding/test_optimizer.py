"""`sharding=optimizer` has the bits of `none`, so a run may switch between them."""

import pytest
import torch
import torch.distributed as dist

from tests.sharding.recipes import CHOICES, DEEP, state_of
from tests.support.processes import run_on_gloo, train_on_gloo
from tests.support.runs import AWKWARD, results, steps, train
from unbroken.determinism.digests import tensors_in
from unbroken.errors import InputError
from unbroken.training.step import Stepper

thorough = pytest.mark.thorough


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        (AWKWARD, {}),
        (CHOICES, {"optimizer": "Muon"}),
        pytest.param(CHOICES, {"optimizer": "Adafactor"}, marks=thorough),
        pytest.param(CHOICES, {"optimizer": "Adagrad"}, marks=thorough),
        pytest.param(CHOICES, {"optimizer": "ScheduleFree"}, marks=thorough),
        pytest.param(DEEP, {"habit": "bf16 weights", "precision": "bf16"}, marks=thorough),
    ],
    ids=["default", "Muon", "Adafactor", "Adagrad", "schedule-free", "master weights"],
)
def test_a_run_may_switch_the_setting_and_the_worker_count(recipe, settings):
    train("plain", recipe, **settings)
    said = train_on_gloo(3, "run", recipe, 4, sharding="optimizer", **settings)
    said += train_on_gloo(2, "run", recipe, 7, sharding="optimizer", **settings)
    train("run", recipe, 9, sharding="none", **settings)
    said += train_on_gloo(4, "run", recipe, sharding="optimizer", **settings)

    assert results("run") == results("plain")
    assert "mismatch" not in "".join(said)


def _count_what_is_kept():
    state, group = state_of(DEEP, sharding="optimizer", optimizer="Adagrad")
    group.connect("node")
    Stepper(state, group, 1).step()
    trainable = sum(weight.numel() for weight in state.model.parameters() if weight.requires_grad)
    sums = [entry["sum"] for entry in state["opt"].state.values()]
    for tensors in (sums, tensors_in(state.emas["ema"]._averages)):
        kept = torch.tensor(sum(tensor.numel() for tensor in tensors if tensor.ndim))
        assert kept < 1.1 * trainable / group.size
        dist.all_reduce(kept)
        assert kept == trainable - 1  # all keep the one scalar


@pytest.mark.slow
def test_each_worker_keeps_only_its_share():
    run_on_gloo(3, _count_what_is_kept)


@pytest.mark.parametrize(
    ("sharding", "optimizer", "complaint"),
    [
        ("optimizer", "Prodigy", "each tensor by itself, and in a trial Prodigy did not"),
        ("optimizer", "Noisy", "each tensor by itself, and in a trial Noisy did not"),
        ("model", "Muon", "each element by itself, and in a trial Muon"),
        ("model", "Adafactor", "each element by itself, and in a trial Adafactor"),
        ("model", "Noisy", "each element by itself, and in a trial Noisy"),
    ],
)
def test_an_optimizer_that_would_get_other_bits_is_refused(sharding, optimizer, complaint):
    with pytest.raises(InputError, match=complaint):
        train("run", CHOICES, sharding=sharding, optimizer=optimizer)
    assert not steps("run")


@pytest.mark.parametrize("sharding", ["optimizer", "model"])
@pytest.mark.parametrize("optimizer", ["SGD", "RMSprop", "NAdam", "RAdam", "Adamax", "ASGD"])
def test_the_trial_accepts_torchs_elementwise_optimizers(sharding, optimizer):
    state, _ = state_of(CHOICES, sharding=sharding, optimizer=optimizer)
    assert not state["opt"].state  # the trial has left the real one alone
