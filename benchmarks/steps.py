"""A step in one process, and on two Ray workers."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from benchmarks import loops, recipe
from benchmarks.timing import interleave, show
from benchmarks.work import Work, require_same, seconds_per_step

Loop = Callable[[Work, Path], Tensor]

SHORT = Work(width=192, depth=3, batch_size=128, max_steps=300)
LONG = Work(width=512, depth=3, batch_size=256, max_steps=60)
ONE_MILLION = Work(width=512, depth=4, batch_size=256, max_steps=400)
MANY_MILLION = Work(width=2048, depth=6, batch_size=256, max_steps=20, lr=1e-4)


def race(title: str, work: Work, field: Mapping[str, Loop], rounds: int, *baselines: str) -> None:
    endings = {}

    def run(name: str, folder: Path) -> float:
        endings[name] = field[name](work, folder)
        return seconds_per_step(folder)

    seconds = interleave({name: functools.partial(run, name) for name in field}, rounds)
    require_same(work, endings)
    count = sum(weight.numel() for weight in work.model().parameters())
    show(f"{title}, {count / 1e6:.2g}M weights, batch {work.batch_size}", seconds, *baselines)


def one_process(rounds: int = 15) -> None:
    from benchmarks import peers

    field = {
        "plain": loops.plain,
        "tuned": loops.tuned,
        "Accelerate": peers.with_accelerate,
        "Lightning": peers.with_lightning,
        "Unbroken": functools.partial(recipe.train, local=True),
    }
    for work in (SHORT, LONG):
        race("A step", work, field, rounds, "plain", "tuned")


def two_workers(rounds: int = 3) -> None:
    from benchmarks.on_ray import fit, private_ray

    if torch.cuda.device_count() == 1:
        print("\nTwo workers need two GPUs, or none: set CUDA_VISIBLE_DEVICES to nothing.")
        return

    def ddp(work: Work, folder: Path) -> Tensor:
        fit(lambda: torch.save(loops.tuned(work, folder), _ending(folder)), 2, folder)
        return torch.load(folder / "ending-0.th")

    with private_ray():
        for work in (ONE_MILLION, MANY_MILLION):
            field = {"DDP": ddp, "Unbroken": functools.partial(recipe.train, workers=2)}
            race("A step on two workers", work, field, rounds, "DDP")


def _ending(folder: Path) -> Path:
    return folder / f"ending-{torch.distributed.get_rank()}.th"
