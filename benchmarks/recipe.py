"""The work, as a recipe."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import unbroken
from benchmarks.clock import Clock
from benchmarks.work import LOG_EVERY, Work, flat, loss_of


class Autoencoder(unbroken.Recipe):
    class Options(unbroken.Options):
        width: int = 8
        depth: int = 1
        unet: bool = False
        clock: unbroken.Free[Path | None] = None
        timed_steps: unbroken.Free[int] = 0  # a recipe that read max_steps could share no trial

    def __init__(self) -> None:
        self._work = Work(self.options.width, self.options.depth, 1, 1, unet=self.options.unet)
        is_first = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
        self._clock = Clock(self.options.timed_steps, self.options.clock if is_first else None)

    def datasets(self) -> tuple[TensorDataset, TensorDataset]:
        return TensorDataset(self._work.examples().to(self.device)), self._work.validation_set()

    def build_model(self) -> nn.Module:
        return self._work.model()

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        if model.training and torch.is_grad_enabled():  # the check of the cut takes no gradients
            self._clock.tick()
        return loss_of(model, batch[0])


def settings_for(work: Work, clock: Path | None = None) -> dict[str, Any]:
    quiet = {"val_every_updates": None, "ema_rampup_ratio": None}
    timing = {"clock": clock, "timed_steps": work.max_steps if clock else 0}
    return dataclasses.asdict(work) | quiet | timing | {"log_every_updates": LOG_EVERY}


def train(work: Work, folder: Path, workers: int | None = None, **changes: Any) -> Tensor:
    """Returns the final EMA, as the other loops do."""
    settings = settings_for(work, folder) | changes
    unbroken.train(
        Autoencoder, settings, run_dir=folder / "run", workers=workers, local=not workers
    )
    return final_ema(folder / "run", work.max_steps)


def final_ema(run: Path, step: int) -> Tensor:
    return flat(torch.load(run / f"checkpoints/step-{step:08d}/model-ema.th"))
