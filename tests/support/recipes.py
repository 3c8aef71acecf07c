"""A recipe with everything that makes exactness hard."""

import multiprocessing
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

import unbroken

_CUDA_ADVICE = "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
_EVERY_TIME = {
    "raise": None,
    "assert": "CUDA error: device-side assert triggered",
    "illegal": "CUDA error: an illegal memory access was encountered",
}


class Augmented(Dataset):
    def __init__(self, size, seed):
        self.points = np.random.RandomState(seed).randn(size, 6).astype("float32")

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point = self.points[index] + np.random.randn(6).astype("float32") * random.random() / 10
        return {"x": torch.from_numpy(point) + torch.rand(()) / 10, "index": index}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter = nn.Linear(6, 6)
        self.submodule = nn.Sequential(nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.2))
        self.leave = nn.Linear(6, 6)
        self.leave.weight = self.enter.weight
        self.rarely_used = nn.Parameter(torch.ones(6))
        self.never_used = nn.Parameter(torch.ones(3))
        self.frozen = nn.Parameter(torch.randn(6), requires_grad=False)

    def forward(self, x, rare):
        y = self.leave(self.submodule(self.enter(x))) + self.frozen
        return y * self.rarely_used if rare else y


class Awkward(unbroken.Recipe):
    """53 examples in batches of 24: the last batch has 5, which leaves most microbatches empty."""

    class Options(unbroken.Options):
        # "kill@7", "stop@7", "gpu@7", "wait@7", "flip@7" and so on, once each, in step 7 or its
        # validation.
        # Those in _EVERY_TIME, such as "raise@7", come again after a restart.
        trouble: unbroken.Free[str | None] = None
        trouble_in_validation: unbroken.Free[bool] = False
        trouble_rank: unbroken.Free[int] = 0
        nan_steps: tuple[int, ...] = ()

    uses_microbatch_statistics = True  # BatchNorm, and a weight that only some microbatches use
    defaults = {
        "max_steps": 14,
        "batch_size": 24,
        "microbatches": 7,
        "lr": 0.02,
        "weight_decay": 0.1,
        "warmup_steps": 3,
        "lr_schedule": "cosine",
        "max_grad_norm": 1.0,
        "ema_halflife_kimg": [0.05, 0.2],
        "ema_rampup_ratio": 0.5,
        "val_every_updates": 5,
        "val_extra_steps": [0],
        "log_every_updates": 4,
        "log_loss_every_epochs": 1,
        "sample_every_updates": 7,
        "preview_count": 4,
    }

    def __init__(self):
        self.drift = torch.zeros(6)

    def datasets(self):
        return Augmented(53, seed=1), Augmented(11, seed=2)

    def build_model(self):
        return Network()

    def before_step(self, model):
        self.drift += torch.randn(6) / 100

    def state_dict(self):
        return {"drift": self.drift}

    def load_state_dict(self, state):
        self.drift = state["drift"]

    def loss(self, model, batch):
        self._make_trouble(model, batch)
        x = batch["x"]
        noisy = x + torch.randn_like(x) / 5 + self.drift.to(self.device) + np.random.rand() / 10
        error = model(noisy, rare=0 in batch["index"]) - x
        poisoned = model.training and self.step + 1 in self.options.nan_steps
        return {
            "loss": error.square().mean() * (np.nan if poisoned else 1),
            "l1": error.abs().mean(),
        }

    def sample(self, model, count, labels):
        points = model(torch.randn(count, 6, device=self.device), rare=False)
        return points.sigmoid().view(count, 1, 2, 3)

    def _make_trouble(self, model, batch):
        training = model.training
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        options = self.options
        if not options.trouble or rank != options.trouble_rank:
            return
        for trouble in options.trouble.split("+"):
            kind, step = trouble.split("@")
            if training == options.trouble_in_validation or self.step + training != int(step):
                continue
            if kind in _EVERY_TIME:
                with Path("raised").open("a") as times:
                    times.write("once\n")
                if kind == "raise":
                    raise ZeroDivisionError("the recipe's own fault")
                raise torch.AcceleratorError(_EVERY_TIME[kind] + _CUDA_ADVICE)
            if not (mark := Path(trouble)).exists():
                Path("pid").write_text(str(os.getpid()))
                Path("pid").rename(mark)
                if kind == "wait":
                    while not Path("go").exists():
                        time.sleep(0.02)
                elif kind == "flip":
                    model.enter.weight.data.view(torch.int32)[2, 1] ^= 1 << 22
                elif kind == "glitch":  # in a result, which leaves the replicas equal
                    batch["x"].view(torch.int32)[0, 0] ^= 1 << 20
                elif kind == "loader":
                    multiprocessing.active_children()[0].kill()
                elif kind == "gpu":
                    raise torch.AcceleratorError(
                        "CUDA error: uncorrectable ECC error" + _CUDA_ADVICE
                    )
                else:
                    os.kill(os.getpid(), getattr(signal, f"SIG{kind.upper()}"))
