"""How busy a cluster stays while Optuna and ASHA wait for the scores that they depend on.

A step sleeps, so that two cores can stand for several machines. Only that sleep counts as busy.
"""

import time
from pathlib import Path

import torch
from torch import Tensor, nn

import unbroken
from benchmarks.on_ray import private_ray
from benchmarks.timing import scratch

SLOTS, STEP_SECONDS, SAMPLES = 4, 0.5, 40


class Sleeper(unbroken.Recipe):
    class Options(unbroken.Options):
        diary: unbroken.Free[str] = ""

    def datasets(self) -> tuple[Tensor, Tensor]:
        return torch.ones(64, 1), torch.ones(4, 1)

    def build_model(self) -> nn.Module:
        return nn.Linear(1, 1)

    def before_step(self, model: nn.Module) -> None:
        with Path(self.options.diary).open("a") as diary:
            print(time.time(), file=diary)
        time.sleep(STEP_SECONDS)

    def loss(self, model: nn.Module, batch: Tensor) -> Tensor:
        return (model(batch) - 5).square().mean()


def staying_busy(_rounds: int = 1) -> None:
    axes = {"lr": {"loguniform": [1e-3, 1]}, "max_steps": {"randint": [10, 100]}}
    space = {"recipe": Sleeper, "space": axes, "search": "optuna", "asha": True, "samples": SAMPLES}
    with scratch() as folder, private_ray():
        settings = {"diary": str(diary := folder / "diary"), "audit_every_updates": None}
        hardware = {"concurrency": SLOTS, "cpus_per_worker": 0.25}
        unbroken.sweep(space, settings, run_dir=folder / "sweep", **hardware)
        starts = sorted(map(float, diary.read_text().split()))
    span = starts[-1] + STEP_SECONDS - starts[0]
    share = len(starts) * STEP_SECONDS / SLOTS / span
    print(f"{SLOTS} slots were busy for {share:.0%} of {span:.0f} s, with {len(starts)} steps.")
