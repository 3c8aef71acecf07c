"""examples/diffusers_unet.py, with the real diffusers."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.interop.reference import assert_same
from tests.support.processes import Process, train_on_gloo
from tests.support.runs import bits, part, steps, train
from unbroken.cli import app

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "diffusers_unet.py")


def test_it_is_short():
    assert len(Path(EXAMPLE).read_text().splitlines()) <= 60


def test_colour_images_end_as_a_pipeline():
    from diffusers import DDPMPipeline

    np.save("images.npy", np.random.default_rng(0).integers(256, size=(8, 6, 10, 3), dtype="u1"))
    train("run", EXAMPLE, data="images.npy", max_steps=1, warmup_steps=0, sample_every_updates=None)
    app(["export", "run", "ddpm", "--layout", "pretrained"], standalone_mode=False)

    pipeline = DDPMPipeline.from_pretrained("ddpm")
    assert_same(pipeline.unet.state_dict(prefix="unet."), part("run", "model-ema"))
    assert pipeline.scheduler.config.beta_schedule == "squaredcos_cap_v2"
    assert pipeline(num_inference_steps=1, output_type="np").images.shape == (1, 6, 10, 3)


def train_until_killed(settings):
    def kill_after_a_save(module, _):
        if type(module).__name__ == "DDPM" and module.training and steps("broken"):
            os.kill(os.getpid(), signal.SIGKILL)

    torch.nn.modules.module.register_module_forward_pre_hook(kill_after_a_save)
    train("broken", EXAMPLE, **settings)


@pytest.mark.thorough
def test_the_digits_give_the_same_bits_after_a_kill_and_on_two_workers():
    settings = {"max_steps": 5, "batch_size": 6, "microbatches": 3, "warmup_steps": 0}
    settings |= {"checkpoint_every_updates": 1, "preview_count": 1, "val_batch_size": 180}
    train("whole", EXAMPLE, **settings)
    killed = Process(train_until_killed, settings)
    assert killed.wait() == -signal.SIGKILL, killed.output
    assert 0 < steps("broken")[-1] < 4
    train_on_gloo(2, "broken", EXAMPLE, **settings)
    assert bits("broken") == bits("whole")
    assert list(bits("whole")["previews"]) == ["step-00000005.png"]
