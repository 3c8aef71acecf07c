"""The work under Accelerate and Lightning, each used as its documentation advises."""

import copy
import logging
import warnings
from pathlib import Path
from typing import Any

import lightning
import torch
from accelerate import Accelerator
from lightning.pytorch.loggers import CSVLogger
from torch import Tensor

from benchmarks.clock import Clock
from benchmarks.loops import adamw, loader, update_ema
from benchmarks.work import LOG_EVERY, Work, flat, loss_of

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="lightning")


def with_accelerate(work: Work, folder: Path) -> Tensor:
    accelerator = Accelerator(log_with="tensorboard", project_dir=folder)
    accelerator.init_trackers("run")
    model, clock, total = work.model(), Clock(work.max_steps, folder), 0.0
    ema, optimizer = copy.deepcopy(model).to(accelerator.device), adamw(work, model.parameters())
    model, optimizer, batches = accelerator.prepare(model, optimizer, loader(work))
    for step, (batch,) in enumerate(batches, 1):
        clock.tick()
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        accelerator.backward(loss)
        optimizer.step()
        update_ema(ema, model, work.ema_rate)
        total += loss.item()
        if step % LOG_EVERY == 0:
            accelerator.log({"loss": total / LOG_EVERY}, step=step)
            total = 0.0
    accelerator.end_training()
    return flat(ema.state_dict())


class Module(lightning.LightningModule):
    def __init__(self, work: Work, folder: Path | None) -> None:
        super().__init__()
        self.work, self.clock, self.model = work, Clock(work.max_steps, folder), work.model()
        self.ema = copy.deepcopy(self.model).requires_grad_(False)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return adamw(self.work, self.model.parameters())

    def training_step(self, batch: list[Tensor]) -> Tensor:
        self.clock.tick()
        loss = loss_of(self.model, batch[0])
        self.log("loss", loss)
        return loss

    def on_train_batch_end(self, *_: Any) -> None:
        update_ema(self.ema, self.model, self.work.ema_rate)


def fitted(module: Module, folder: Path, **options: Any) -> lightning.Trainer:
    trainer = lightning.Trainer(
        devices=1,
        max_steps=module.work.max_steps,
        logger=CSVLogger(folder),
        log_every_n_steps=LOG_EVERY,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(module, loader(module.work))
    return trainer


def with_lightning(work: Work, folder: Path) -> Tensor:
    fitted(module := Module(work, folder), folder)
    return flat(module.ema.state_dict())
