"""The work, as a recipe."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import unbroken
from benchmarks.work import LOG_EVERY, Clock, Work, examples, flat, loss_of


class Autoencoder(unbroken.Recipe):
    class Options(unbroken.Options):
        width: int = 8
        depth: int = 1
        clock: unbroken.Free[Path | None] = None

    def __init__(self) -> None:
        is_first = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
        self._clock = Clock(self.settings.max_steps, self.options.clock if is_first else None)

    def datasets(self) -> tuple[TensorDataset, TensorDataset]:
        return TensorDataset(examples()), TensorDataset(examples(256, seed=1))

    def build_model(self) -> nn.Module:
        return Work(self.options.width, self.options.depth, 1, 1).model()

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        if model.training:
            self._clock.tick()
        return loss_of(model, batch[0])


def settings_for(work: Work, clock: Path | None = None) -> dict[str, Any]:
    quiet = {"val_every_updates": None, "ema_rampup_ratio": None}
    return dataclasses.asdict(work) | quiet | {"log_every_updates": LOG_EVERY, "clock": clock}


def train(work: Work, folder: Path, **placement: Any) -> Tensor:
    """Returns the final EMA, as the other loops do."""
    unbroken.train(Autoencoder, settings_for(work, folder), run_dir=folder / "run", **placement)
    return flat(torch.load(folder / f"run/checkpoints/step-{work.max_steps:08d}/model-ema.th"))
