"""These skip without CUDA. Each run gets a process, as cuBLAS reads its switch once."""

import pytest
import torch

from tests.support.processes import command
from tests.support.runs import AWKWARD, bits, log, part
from unbroken.checkpointing.staging import Staging

pytestmark = pytest.mark.gpu


def train(run, *arguments):
    return command("train", AWKWARD, *arguments, "--run-dir", run).succeeds()


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16", "fp16"])
def test_a_resume_is_exact(precision):
    settings = [f"precision={precision}", "loader_workers=1", "--local"]
    assert torch.cuda.get_device_name() in train("whole", *settings)
    train("broken", *settings, "--stop-at", 4)
    train("broken", *settings)
    assert bits("broken") == bits("whole")
    assert len(log("whole", "skip")) < 7
    assert part("whole", "model-ema")["enter.weight"].dtype == torch.float32
    assert bool(part("whole", "scaler")) == (precision == "fp16")


@pytest.mark.ray
def test_workers_over_nccl_equal_one_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    train("alone", "--local")
    train("together", "--workers", min(torch.cuda.device_count(), 4))
    assert bits("together") == bits("alone")


def test_staging_is_pinned_reused_and_complete_when_it_returns():
    staging, weights = Staging(), torch.zeros(2**24, device="cuda")
    first = staging.copy({"w": weights})["w"]
    second = staging.copy({"w": weights.add_(1)})["w"]
    assert second.is_pinned()
    assert second.data_ptr() == first.data_ptr()
    assert second.min() == 1
