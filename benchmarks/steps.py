"""A step in one process, and on two Ray workers."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from benchmarks import loops, recipe
from benchmarks.clock import TURNS
from benchmarks.timing import scratch, show
from benchmarks.turns import take_turns
from benchmarks.work import DEVICE, Work, require_same

Loop = Callable[[Work, Path], Tensor]

SHORT = Work(width=192, depth=3, batch_size=128, max_steps=800)
LONG = Work(width=512, depth=3, batch_size=256, max_steps=160)
SHORT_ON_GPU = Work(width=4096, depth=3, batch_size=256, max_steps=400, lr=1e-5)
LONG_ON_GPU = Work(width=4096, depth=3, batch_size=4096, max_steps=200, lr=1e-5)
UNET = Work(width=128, depth=4, batch_size=64, max_steps=120, lr=1e-5, unet=True)
UNET_ON_CPU = Work(width=8, depth=1, batch_size=2, max_steps=40, lr=1e-5, unet=True)
ONE_MILLION = Work(width=512, depth=4, batch_size=256, max_steps=800)
MANY_MILLION = Work(width=2048, depth=6, batch_size=256, max_steps=40, lr=1e-4)
_BASELINES = ("plain", "tuned", "tuned, same kernels", "DDP", "ZeRO", "FSDP2")


def race(
    title: str, work: Work, field: Mapping[str, Loop], rounds: int, one_core: bool = False
) -> None:
    contenders = {name: functools.partial(_run, loop, work) for name, loop in field.items()}
    seconds: dict[str, list[float]] = {name: [] for name in field}
    for _ in range(rounds):
        with scratch() as folder:
            for name, turn in take_turns(contenders, folder, one_core).items():
                seconds[name].append(turn / (work.max_steps // TURNS))
            endings = {name: torch.load(folder / name / "ending.th") for name in field}
    count = sum(weight.numel() for weight in work.model().parameters())
    baselines = [name for name in field if name in _BASELINES]
    show(f"{title}, {count / 1e6:.2g}M weights, batch {work.batch_size}", seconds, *baselines)
    require_same(work, endings)


def _run(loop: Loop, work: Work, folder: Path) -> None:
    torch.save(loop(work, folder), folder / "ending.th")


def one_process(rounds: int = 7) -> None:
    from benchmarks import peers

    field = {
        "plain": loops.plain,
        "tuned": loops.tuned,
        "tuned, again": loops.tuned,  # shows how small a difference can be told
        "Accelerate": peers.with_accelerate,
        "Lightning": peers.with_lightning,
        "Unbroken": recipe.train,
    }
    on_cpu = DEVICE.type == "cpu"
    for work in (SHORT, LONG) if on_cpu else (SHORT, SHORT_ON_GPU, LONG_ON_GPU):
        race("A step", work, field, rounds, one_core=on_cpu)


def unet(rounds: int = 3) -> None:
    """What our loop costs a real model, and apart from that, what deterministic kernels do."""
    field = {
        "tuned, same kernels": loops.tuned_with_our_kernels,
        "tuned": loops.tuned,
        "Unbroken": recipe.train,
        "Unbroken, deterministic=false": functools.partial(recipe.train, deterministic=False),
    }
    on_cpu = DEVICE.type == "cpu"
    race("A step of a U-Net in bf16", UNET_ON_CPU if on_cpu else UNET, field, rounds, on_cpu)
    print("\nThe target on a GPU: Unbroken ÷ tuned, same kernels is at most 1.03.")
    print("Deterministic kernels cost: tuned, same kernels ÷ tuned.")


def two_workers(rounds: int = 5) -> None:
    if torch.cuda.device_count() == 1:
        print("\nTwo workers need two GPUs, or none: set CUDA_VISIBLE_DEVICES to nothing.")
        return
    field = {"DDP": _under_ddp, "Unbroken": functools.partial(recipe.train, workers=2)}
    for work in (ONE_MILLION, MANY_MILLION):
        race("A step on two workers", work, field, rounds)


def _under_ddp(work: Work, folder: Path) -> Tensor:
    from benchmarks.on_ray import fit, private_ray

    def train() -> None:
        torch.save(loops.tuned(work, folder), folder / f"rank-{torch.distributed.get_rank()}.th")

    with private_ray():
        fit(train, 2, folder)
    return torch.load(folder / "rank-0.th")
