"""The promises: neither the worker count, nor interruptions, nor watching change a bit."""

import shutil
import signal

import pytest

import unbroken
from tests.support.processes import command, gloo_workers, train_on_gloo
from tests.support.runs import AWKWARD, bits, steps, train

TRAINED = ("model.th", "model-ema.th", "opt.th", "recipe.th")


@pytest.mark.parametrize("workers", [1, 2, 3, 4])
def test_any_number_of_workers_equals_one_process(workers, unbroken_bits):
    train_on_gloo(workers, "run", AWKWARD)
    assert bits("run") == unbroken_bits


def test_the_comparison_can_fail(unbroken_bits):
    train("run", seed=1)
    for name in TRAINED:
        assert bits("run")["checkpoint"][name] != unbroken_bits["checkpoint"][name]


def test_a_resume_after_every_single_step(unbroken_bits):
    train("run", stop_at=0)
    for step in range(1, 15):
        assert unbroken.resume("run", local=True, stop_at=step).step == step
    assert bits("run") == unbroken_bits


def test_resumes_that_change_the_worker_count(unbroken_bits):
    for workers, stop_at in [(3, 2), (1, 3), (4, 4), (2, 11)]:
        train_on_gloo(workers, "run", AWKWARD, stop_at)
        assert steps("run")[-1] == stop_at
    train("run")
    assert bits("run") == unbroken_bits


def test_five_kills(unbroken_bits):
    arguments = ["trouble=kill@1+kill@4+kill@7+kill@10+kill@14", "checkpoint_every_updates=3"]
    for expected in [-signal.SIGKILL] * 5 + [0]:
        process = command("train", AWKWARD, *arguments, "--local", "--run-dir", "run")
        assert process.wait() == expected, process.output
    assert bits("run") == unbroken_bits


@pytest.mark.parametrize("in_validation", [False, True])
def test_a_signal_to_one_worker_stops_all_at_one_step(in_validation, unbroken_bits):
    trouble = {"trouble": "term@10", "trouble_rank": 1, "trouble_in_validation": in_validation}
    outputs = train_on_gloo(3, "run", AWKWARD, **trouble)
    assert all("stopped at 10" in output for output in outputs)
    assert steps("run")[-1] == 10
    train("run")
    assert bits("run") == unbroken_bits


def test_a_worker_that_dies_fails_the_others_and_costs_no_bit(unbroken_bits):
    with gloo_workers(3, "run", AWKWARD, trouble="kill@8", trouble_rank=2) as group:
        assert [process.wait() for process in group] == [1, 1, -signal.SIGKILL]
        assert "WorkerLostError" in group[0].output
    train_on_gloo(2, "run", AWKWARD)
    assert bits("run") == unbroken_bits


def test_a_run_can_be_moved(unbroken_bits, tmp_path):
    train("run", stop_at=6)
    shutil.move("run", tmp_path / "déjà vu")
    unbroken.resume("déjà vu", local=True)
    assert bits("déjà vu") == unbroken_bits


@pytest.mark.parametrize(
    "watching",
    [
        {"val_every_updates": 1, "val_batch_size": 2, "val_seed": 5},
        {"val_every_updates": None, "val_extra_steps": None, "log_loss_every_epochs": None},
        {"sample_every_updates": 1, "log_every_updates": 1},
        {"sample_every_updates": None, "log_every_updates": None},
        {"checkpoint_every_updates": 1, "checkpoint_every_seconds": 0.001},
        {"loader_workers": 2},
        {"ema_halflife_kimg": 0.05},
        {"ema_halflife_kimg": [0.05, 1, 2], "ema_sigma_rel": 0.1},
    ],
    ids=str,
)
def test_watching_changes_nothing(watching, unbroken_bits):
    train("run", **watching)
    for name in TRAINED:
        assert bits("run")["checkpoint"][name] == unbroken_bits["checkpoint"][name]


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "bf16"},
        {"precision": "fp16", "nan_steps": [4]},
        {"nan_steps": [2, 6, 7], "loader_workers": 1},
        {"threads": 2, "drop_last": True, "microbatches": 4},
        {"ema_rate": 0.9, "ema_rate_warmup": True, "lr_rampup_kimg": 0.1, "shuffle": False},
    ],
    ids=str,
)
def test_other_settings_are_as_exact(settings):
    train("whole", **settings)
    train_on_gloo(3, "broken", AWKWARD, stop_at=6, **settings)
    train_on_gloo(2, "broken", AWKWARD, **settings)
    assert bits("broken") == bits("whole")


@pytest.mark.slow
@pytest.mark.thorough
def test_a_compiled_model_is_as_exact():
    settings = {"compile": True, "max_steps": 6, "microbatches": 2, "nan_steps": []}
    train_on_gloo(1, "whole", AWKWARD, **settings)
    train_on_gloo(1, "broken", AWKWARD, stop_at=2, **settings)
    train_on_gloo(2, "broken", AWKWARD, **settings)
    assert bits("broken") == bits("whole")
