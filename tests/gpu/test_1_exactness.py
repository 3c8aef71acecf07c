"""The promise itself. Runs that do not depend on each other go side by side, to save time."""

import shutil
import signal

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from tests.gpu import recipes
from tests.gpu.machine import DEVICE, GPUS
from tests.gpu.running import finish, start
from tests.sharding.recipes import DEEP
from tests.support import adversarial
from tests.support.processes import Process, train_on_gloo
from tests.support.runs import AWKWARD, bits, log, part, results
from train_fns.digits import load_digits
from unbroken.checkpointing.staging import Staging
from unbroken.datasets.batches import Batches, BatchRequest
from unbroken.run.attempts import Audits
from unbroken.run.run import RunReader

# The bundled handwritten digits. A GPU gets them enlarged, and the CPU a run that it can finish.
UNET = {"data": "digits.npz", "network": "unet", "microbatches": 2, "warmup_steps": 5}
UNET |= {"val_every_updates": None, "ema_halflife_kimg": 1, "log_every_updates": 1}
if GPUS:
    UNET |= {"image_size": 32, "unet_width": 64, "unet_attention": [16], "batch_size": 128}
    LONG, SHORT = {"max_steps": 400}, {"max_steps": 24, "sampler_steps": 2}
else:
    UNET |= {"unet_width": 16, "unet_multipliers": [1, 2], "batch_size": 32, "lr": 5e-3}
    LONG = {"max_steps": 300, "sampler_steps": 8, "preview_count": 40}
    SHORT = {"max_steps": 8, "batch_size": 4, "unet_width": 8, "unet_attention": [4]}
    SHORT |= {"sample_every_updates": None, "lr": 1e-3}


def break_a_unet(settings):
    """Train it twice: unbroken, and killed and resumed."""
    images, labels = load_digits()[0].tensors
    np.savez("digits.npz", images=images[:, 0].numpy(), labels=labels.numpy())
    recipe, quarter = f"{recipes.__file__}:Mortal", settings["max_steps"] // 4
    # A save waits for the one before, so one is committed by the time of the kill.
    mortal = settings | {"checkpoint_every_updates": quarter, "kill_in_step": 2 * quarter + 1}
    whole, killed = start(recipe, "whole", settings), start(recipe, "broken", mortal)
    assert killed.wait() == -signal.SIGKILL, killed.output
    assert "Resuming at step" in finish(start(recipe, "broken", mortal))
    finish(whole)
    assert bits("broken") == bits("whole")
    assert RunReader("broken").last_attempt().audits == Audits(exact=True)


def test_a_unet(record, record_property):
    """A U-Net learns real images, is killed and resumed, and ends with the same bits."""
    break_a_unet(UNET | LONG | {"precision": "bf16" if GPUS else "fp32"})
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
    break_a_unet(UNET | SHORT | {"precision": precision})
    assert len(log("whole", "skip")) < SHORT["max_steps"] / 2
    assert part("whole", "model-ema")["network.enter.weight"].dtype == torch.float32
    assert bool(part("whole", "scaler")) == (precision == "fp16")
    if GPUS and precision == "tf32":
        finish(start("edm", "exact", UNET | SHORT | {"precision": "fp32"}))
        assert bits("exact")["checkpoint"] != bits("whole")["checkpoint"], "TF32 was not turned on"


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
    break_a_unet(UNET | SHORT | {"sharding": "model", "precision": "bf16" if GPUS else "fp32"})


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
    assert bits("broken") == bits("whole")
    assert RunReader("broken").last_attempt().audits == Audits(exact=True)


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
