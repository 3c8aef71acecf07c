"""The promise itself. Runs that do not depend on each other go side by side, to save time."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from tests.gpu import recipes
from tests.gpu.machine import DEVICE, GPUS
from tests.gpu.running import assert_exact, break_each, finish, start
from tests.gpu.unet import LONG, SHORT, break_a_unet
from tests.sharding.recipes import DEEP
from tests.support import adversarial
from tests.support.processes import Process, train_on_gloo
from tests.support.runs import AWKWARD, bits, log, part, results
from unbroken.checkpointing.staging import Staging
from unbroken.datasets.batches import Batches, BatchRequest


def test_a_unet(record, record_property):
    """A U-Net learns real images, is killed and resumed, and ends with the same bits."""
    break_a_unet(LONG)
    losses = [row["train_loss"] for row in log("whole", "train")]
    first, last = np.mean(losses[:5]), np.mean(losses[-5:])
    shutil.copy(f"broken/samples/step-{len(losses):08d}.png", record / "samples.png")
    figures = f"Its loss went from {first:.3f} to {last:.3f} in {len(losses)} steps."
    record_property("The U-Net", f"{figures} samples.png is drawn by the resumed run.")
    assert last < 0.8 * first
    assert np.asarray(Image.open(record / "samples.png")).std() > 10


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16", "fp16"])
def test_each_precision(precision):
    """A U-Net is killed and resumed exactly, in each precision."""
    break_a_unet(SHORT | {"precision": precision})
    assert len(log("whole", "skip")) < SHORT["max_steps"] / 2
    assert part("whole", "model-ema")["network.enter.weight"].dtype == torch.float32
    assert bool(part("whole", "scaler")) == (precision == "fp16")
    if GPUS and precision == "tf32":
        finish(start("edm", "exact", SHORT | {"precision": "fp32"}))
        assert bits("exact")["checkpoint"] != bits("whole")["checkpoint"], "TF32 was not turned on"


def test_a_gradient_penalty():
    """A gradient penalty that shares its forward pass with another term resumes exactly."""
    recipe = f"{recipes.__file__}:Penalised"
    break_each({name: (recipe, {"precision": name}) for name in ("fp32", "bf16")})


def test_an_op_with_no_deterministic_kernel():
    """An op with no deterministic kernel gets our advice, which then works."""
    recipe = f"{recipes.__file__}:LacksADeterministicKernel"
    refused = start(recipe, "refused", {})
    advised = start(recipe, "advised", {"deterministic": False})
    assert refused.wait() != 0, refused.output
    assert "deterministic=false" in refused.output
    assert "warn_only" not in refused.output
    finish(advised)


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_several_workers(backend):
    """Several workers equal one process. On gloo they share a GPU, and on NCCL each has one."""
    if backend == "nccl" and GPUS < 2:
        pytest.skip("needs two GPUs")
    most = 3 if backend == "gloo" else min(GPUS, 4)
    settings = {"nan_steps": [3], "loader_workers": 1}
    alone = start(AWKWARD, "alone", settings)
    for workers, stop_at in [(most, 7), (2, None)]:  # two workers add in another way than more
        output = train_on_gloo(workers, "together", AWKWARD, stop_at, backend=backend, **settings)
        assert ("(cpu)" in output[0]) == (not GPUS)
    finish(alone)
    assert bits("together") == bits("alone")


def test_phases():
    """Phases, counted targets, averaged buffers and bf16 weights are exact on two workers."""
    recipe, backend = adversarial.__file__, "nccl" if GPUS > 1 else "gloo"
    alone = start(recipe, "alone", {"schedule_free": False})
    for stop_at in (4, None):
        train_on_gloo(2, "together", recipe, stop_at, backend=backend, schedule_free=False)
    finish(alone)
    assert bits("together") == bits("alone")


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize("sharding", ["optimizer", "model"])
def test_sharding(sharding, backend):
    """A sharded run goes on with another number of workers, and equals one process."""
    if backend == "nccl" and GPUS < 2:
        pytest.skip("needs two GPUs")
    most = 3 if backend == "gloo" else min(GPUS, 4)
    settings = {"sharding": sharding, "optimizer": "Fused", "precision": "bf16", "max_steps": 5}
    settings |= {"habit": "checkpoints", "val_extra_steps": None, "val_batch_size": 6}
    alone = start(DEEP, "alone", settings)
    for workers, stop_at in [(most, 3), (2, None)]:
        output = train_on_gloo(workers, "together", DEEP, stop_at, backend=backend, **settings)
        assert ("(cpu)" in output[0]) == (not GPUS)
    finish(alone)
    assert results("together") == results("alone")


def test_a_sharded_unet():
    """A U-Net under sharding=model is killed and resumed exactly."""
    break_a_unet(SHORT | {"sharding": "model"})


def test_compile(monkeypatch, tmp_path):
    """A compiled model resumes exactly, also with the kernels of another compilation."""
    # A CPU takes minutes to compile a U-Net, so it rehearses with the MLP.
    settings = {"network": "unet", "unet_multipliers": [1]} if GPUS else {"blocks": 1}
    settings |= {"compile": True}
    settings |= {"max_steps": 8, "warmup_steps": 1, "batch_size": 16, "sample_every_updates": None}

    def start_with_cache(cache, run, *flags):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / cache))
        return start("edm", run, settings, *flags)

    whole = start_with_cache("first", "whole")
    finish(start_with_cache("second", "broken", "--stop-at", 4))
    finish(whole)
    finish(start_with_cache("first", "broken"))
    assert_exact("broken", "whole")


def fetch_from_the_device():
    batches = Batches(TensorDataset(torch.arange(9, device=DEVICE)))
    (((batch,), _),) = batches.stream([BatchRequest(("key",), np.array([7, 2]))], processes=1)
    assert batch.tolist() == [7, 2]


def test_data_on_the_device():
    """Data that lies on the GPU goes with loader workers."""
    Process(fetch_from_the_device).succeeds()


def stage_twice():
    staging, weights = Staging(), torch.zeros(2**24 + 1, device=DEVICE)
    first = staging.copy({"w": weights})["w"]
    second = staging.copy({"w": weights.add_(1)})["w"]
    assert second.min() == 1
    assert second.data_ptr() == first.data_ptr()
    assert second.is_pinned() == bool(GPUS)


def test_staging():
    """A save's copy is pinned, reused, and complete when it returns."""
    Process(stage_twice).succeeds()
