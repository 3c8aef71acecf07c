"""A U-Net on the bundled digits. A GPU gets them enlarged, and the CPU a run that it can finish."""

import signal

import numpy as np

from tests.gpu import mortal
from tests.gpu.machine import GPUS
from tests.gpu.running import assert_exact, finish, start
from train_fns.digits import load_digits

MORTAL = mortal.__file__

_BOTH = {"data": "digits.npz", "microbatches": 2, "warmup_steps": 5, "ema_halflife_kimg": 1}
_BOTH |= {"val_every_updates": None, "log_every_updates": 1}
if GPUS:
    _BOTH |= {"network": "unet", "unet_width": 64, "unet_attention": [16]}
    _BOTH |= {"image_size": 32, "batch_size": 128, "precision": "bf16"}
    LONG, SHORT = _BOTH | {"max_steps": 400}, _BOTH | {"max_steps": 24, "sampler_steps": 2}
else:
    # A CPU learns the digits far sooner with the MLP.
    LONG = _BOTH | {"max_steps": 120, "batch_size": 32, "sampler_steps": 4, "preview_count": 40}
    SHORT = _BOTH | {"network": "unet", "unet_width": 8, "unet_multipliers": [1, 1]}
    SHORT |= {"unet_attention": [4], "max_steps": 4, "batch_size": 4, "lr": 1e-3}
    SHORT |= {"val_batch_size": 256, "sample_every_updates": None}


def save_digits():
    images, labels = (part[: None if GPUS else 400] for part in load_digits()[0].tensors)
    np.savez("digits.npz", images=images[:, 0].numpy(), labels=labels.numpy())


def with_a_kill(settings):
    """A save waits for the one before, so one is committed by the time of the kill."""
    quarter = settings["max_steps"] // 4
    return settings | {"checkpoint_every_updates": quarter, "kill_in_step": 2 * quarter + 1}


def break_a_unet(settings):
    """Train it twice: unbroken, and killed and resumed."""
    save_digits()
    whole, killed = start(MORTAL, "whole", settings), start(MORTAL, "broken", with_a_kill(settings))
    assert killed.wait() == -signal.SIGKILL, killed.output
    assert "Resuming at step" in finish(start(MORTAL, "broken", with_a_kill(settings)))
    finish(whole)
    assert_exact("broken", "whole")
