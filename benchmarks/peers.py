"""The work under Accelerate and Lightning, each used as its documentation advises."""

import copy
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lightning
import torch
from accelerate import Accelerator
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor

from benchmarks.loops import adamw, clock_for, loader, update_ema
from benchmarks.work import LOG_EVERY, Work, flat

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="lightning")


def with_accelerate(work: Work, folder: Path, compiles: bool = False) -> Tensor:
    accelerator = Accelerator(
        mixed_precision="bf16" if work.autocasts else "no",
        dynamo_backend="inductor" if compiles else "no",
        log_with="tensorboard",
        project_dir=folder,
    )
    accelerator.init_trackers("run")
    model, clock, total = work.model(), clock_for(work, folder), 0.0
    compute = work.loss_function()
    ema, optimizer = copy.deepcopy(model).to(accelerator.device), adamw(work, model.parameters())
    model, optimizer, batches = accelerator.prepare(model, optimizer, loader(work))
    for step, batch in enumerate(batches, 1):
        clock.tick()
        optimizer.zero_grad()
        loss = compute(model, batch)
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
        self.work, self.clock, self.model = work, clock_for(work, folder), work.model()
        self.compute = work.loss_function()
        self.ema = copy.deepcopy(self.model).requires_grad_(False)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return adamw(self.work, self.model.parameters())

    def training_step(self, batch: list[Tensor]) -> Tensor:
        self.clock.tick()
        loss = self.compute(self.model, batch)
        self.log("loss", loss)
        return loss

    def on_train_batch_end(self, *_: Any) -> None:
        update_ema(self.ema, self.model, self.work.ema_rate)


def fitted(module: Module, folder: Path, plugins: Sequence[Any] = ()) -> lightning.Trainer:
    trainer = lightning.Trainer(
        devices=1,
        precision="bf16-mixed" if module.work.autocasts else "32-true",
        max_steps=module.work.max_steps,
        logger=CSVLogger(folder),
        log_every_n_steps=LOG_EVERY,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        plugins=[LightningEnvironment(), *plugins],  # or it would start MPI, if mpi4py is there
    )
    trainer.fit(module, loader(module.work))
    return trainer


def with_lightning(work: Work, folder: Path, compiles: bool = False) -> Tensor:
    module = Module(work, folder)
    if compiles:
        module.model.compile()
    fitted(module, folder)
    return flat(module.ema.state_dict())
