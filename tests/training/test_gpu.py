"""These skip without CUDA. Only the processes that they start may use it."""

import signal

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from tests.support.processes import Process, command, train_on_gloo
from tests.support.runs import AWKWARD, bits, log, part
from unbroken.batches.loading import Batches, Request
from unbroken.checkpointing.staging import Staging

pytestmark = pytest.mark.gpu


def train(run, *arguments):
    assert "(cpu)" not in command("train", AWKWARD, *arguments, "--run-dir", run).succeeds()


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16", "fp16"])
def test_a_resume_is_exact(precision):
    settings = [f"precision={precision}", "loader_workers=1", "--local"]
    train("whole", *settings)
    train("broken", *settings, "--stop-at", 4)
    train("broken", *settings)
    assert bits("broken") == bits("whole")
    assert len(log("whole", "skip")) < 7
    assert part("whole", "model-ema")["enter.weight"].dtype == torch.float32
    assert bool(part("whole", "scaler")) == (precision == "fp16")


@pytest.mark.parametrize("setting", ["microbatches=1", "microbatches=7", "compile=true"])
def test_a_kill_and_a_skipped_step_change_nothing(setting, monkeypatch, tmp_path):
    settings = [setting, "nan_steps=[3,8]", "--local"]
    train("whole", *settings)
    killed = command("train", AWKWARD, "trouble=kill@9", *settings, "--run-dir", "broken")
    assert killed.wait() == -signal.SIGKILL
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))  # as on another node
    train("broken", *settings)
    assert bits("broken") == bits("whole")
    assert [row["step"] for row in log("whole", "skip")] == [3, 8]


@pytest.mark.parametrize("workers", [2, 3])
def test_workers_that_share_a_gpu_over_gloo_equal_one(workers):
    train("alone", "--local")
    assert "(cpu)" not in train_on_gloo(workers, "together", AWKWARD)[0]
    assert bits("together") == bits("alone")


def test_the_debugging_commands():
    train("run", "--local")
    command("replay", "run", "--step", 8).succeeds()
    command("check", "edm").succeeds()


def test_the_commands_that_use_a_finished_run():
    settings = ["max_steps=60", "ema_sigma_rel=[0.05,0.1]", "eval_features=pixels", "--local"]
    command("train", "edm", *settings, "--run-dir", "run").succeeds()
    for name in ("first", "second"):
        command("sample", "run", "--count", 20, "--out", f"{name}.npz").succeeds()
    assert np.array_equal(np.load("first.npz")["images"], np.load("second.npz")["images"])
    command("eval", "run", "--count", 100).succeeds()
    command("ema", "run", "--out", "best.th").succeeds()
    command("export", "run", "ema.safetensors").succeeds()
    command("train", "edm", *settings, "--init-from", "run", "--run-dir", "next").succeeds()


@pytest.mark.ray
def test_a_ray_worker_on_each_gpu_equals_one_process():
    train("alone", "--local")
    train("together", "--workers", min(torch.cuda.device_count(), 4))
    assert bits("together") == bits("alone")


def fetch_from_the_gpu():
    batches = Batches(TensorDataset(torch.arange(9, device="cuda")))
    ((batch,),) = batches.stream([Request(("key",), np.array([7, 2]))], processes=1)
    assert batch.tolist() == [7, 2]


def test_data_on_the_gpu_goes_with_loader_workers():
    Process(fetch_from_the_gpu).succeeds()


def stage_twice():
    staging, weights = Staging(), torch.zeros(2**24, device="cuda")
    first = staging.copy({"w": weights})["w"]
    second = staging.copy({"w": weights.add_(1)})["w"]
    assert second.is_pinned()
    assert second.data_ptr() == first.data_ptr()
    assert second.min() == 1


def test_staging_is_pinned_reused_and_complete_when_it_returns():
    Process(stage_twice).succeeds()
