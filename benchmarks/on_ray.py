"""Ray for the peers: the same private cluster that Unbroken starts, and a stock TorchTrainer."""

import contextlib
import secrets
from collections.abc import Callable
from pathlib import Path

import torch

from unbroken.launch.on_ray.connection import connect

CPUS = 2


def private_ray(cpus: int = CPUS) -> contextlib.AbstractContextManager[None]:
    return connect(None, cpus, lambda event: None)


def fit(function: Callable[[], object], workers: int, folder: Path) -> None:
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    scaling = ScalingConfig(num_workers=workers, use_gpu=torch.cuda.is_available())
    run = RunConfig(name=secrets.token_hex(4), storage_path=str(folder / "ray"))
    TorchTrainer(function, scaling_config=scaling, run_config=run).fit()
