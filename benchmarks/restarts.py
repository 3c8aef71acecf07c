"""From a worker's SIGKILL to the end of the next step, on two workers, beside plain Ray Train."""

import functools
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

import unbroken
from benchmarks.on_ray import private_ray
from benchmarks.recipe import Autoencoder, settings_for
from benchmarks.timing import interleave, show
from benchmarks.work import Work, loss_of

WORK = Work(width=512, depth=4, batch_size=256, max_steps=160)
SAVE_EVERY, KILL_AFTER = 100, 150  # steps


class Witness:
    """Kills one worker once, and notes when, and from which step, the next group gets going."""

    def __init__(self, folder: Path, victim: int) -> None:
        self._folder, self._victim = folder, victim
        self._is_restart, self._first_step = (folder / "killed").exists(), None

    def step_begins(self, step: int) -> None:
        if not self._is_restart and step == KILL_AFTER and dist.get_rank() == self._victim:
            # Ray's controller takes the checkpoint meanwhile, and is then anywhere in its polling.
            time.sleep(random.SystemRandom().uniform(4, 6))
            (self._folder / "killed").write_text(repr(time.monotonic()))
            os.kill(os.getpid(), signal.SIGKILL)
        if self._is_restart and self._first_step is None:
            self._first_step = step
        elif self._first_step == step - 1 and not (self._folder / "stepped").exists():
            (self._folder / "stepped").write_text(f"{time.monotonic()!r} {self._first_step}")


def _measured(folder: Path) -> tuple[float, int]:
    stepped_at, first_step = (folder / "stepped").read_text().split()
    return float(stepped_at) - float((folder / "killed").read_text()), KILL_AFTER - int(first_step)


class Killed(Autoencoder):
    class Options(Autoencoder.Options):
        folder: Path
        victim: int

    def __init__(self) -> None:
        super().__init__()
        self._witness = Witness(self.options.folder, self.options.victim)

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        if model.training:
            self._witness.step_begins(self.step)
        return loss_of(model, batch[0])


def ours(victim: int, folder: Path) -> tuple[float, int]:
    more = {"folder": folder, "victim": victim, "checkpoint_every_updates": SAVE_EVERY}
    unbroken.train(Killed, settings_for(WORK) | more, run_dir=folder / "run", workers=2)
    return _measured(folder)


def plain(folder: Path) -> tuple[float, int]:
    """As Ray's own guide to fault tolerance has it, with Ray's default settings."""

    def train() -> None:
        import ray.train.torch

        witness, model, first = Witness(folder, victim=1), WORK.model(), 0
        wrapped = ray.train.torch.prepare_model(model)
        optimizer, data = torch.optim.AdamW(wrapped.parameters()), WORK.examples()
        if checkpoint := ray.train.get_checkpoint():
            with checkpoint.as_directory() as path:
                weights, moments, first = torch.load(f"{path}/state.th")
            model.load_state_dict(weights)
            optimizer.load_state_dict(moments)
        for step in range(first, WORK.max_steps):
            witness.step_begins(step)
            optimizer.zero_grad()
            loss_of(
                wrapped, data[: WORK.batch_size // 2].to(ray.train.torch.get_device())
            ).backward()
            optimizer.step()
            if (step + 1) % SAVE_EVERY == 0:
                with tempfile.TemporaryDirectory() as path:
                    state = model.state_dict(), optimizer.state_dict(), step + 1
                    torch.save(state, f"{path}/state.th")
                    saved = ray.train.Checkpoint.from_directory(path)
                    ray.train.report({}, saved if dist.get_rank() == 0 else None)

    with private_ray():
        from ray.train import FailureConfig, RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        scaling = ScalingConfig(num_workers=2, use_gpu=torch.cuda.is_available())
        run = RunConfig(storage_path=str(folder / "ray"), failure_config=FailureConfig(1))
        TorchTrainer(train, scaling_config=scaling, run_config=run).fit()
    return _measured(folder)


def restarting(rounds: int = 5) -> None:
    if torch.cuda.device_count() == 1:
        print("\nTwo workers need two GPUs, or none: set CUDA_VISIBLE_DEVICES to nothing.")
        return
    field = {
        "Ray Train": plain,
        "Unbroken, rank 1 killed": functools.partial(ours, 1),
        "Unbroken, rank 0 killed": functools.partial(ours, 0),
    }
    results = interleave(field, rounds)
    seconds = {name: [seconds for seconds, _ in each] for name, each in results.items()}
    show("From a kill to the end of the next step", seconds, "Ray Train")
    for name, each in results.items():
        print(f"{name}: at most {max(lost for _, lost in each)} finished steps were lost.")
