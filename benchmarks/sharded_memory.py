"""What sharding saves on four CPU workers: peak memory, and the stall of a save."""

import dataclasses
import functools
import resource
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from benchmarks.on_gloo import train_in_group
from benchmarks.recipe import settings_for
from benchmarks.sharded_steps import DEEP
from benchmarks.timing import interleave, print_row, spread
from benchmarks.work import DEVICE, Work
from unbroken.worker.saver import Saver

WORKERS = 4
WORK = dataclasses.replace(DEEP, batch_size=64, max_steps=8)
OTHER_SHAPES = ((2048, 10), (1024, 14), (640, 96), (384, 160))  # width and depth
MODES = ("none", "optimizer", "model")
SETTINGS = {"ema_halflife_kimg": [1, 2, 4, 8], "val_every_updates": 2, "val_batch_size": 64}


class Costs(NamedTuple):
    peak_bytes: int
    stall_seconds: float


def saving(rounds: int = 3) -> None:
    if DEVICE.type != "cpu":
        print("\nThis measures the host's memory: set CUDA_VISIBLE_DEVICES to nothing.")
        return
    count = sum(weight.numel() for weight in WORK.model().parameters())
    tiny = dataclasses.replace(WORK, width=8, max_steps=4)
    floors = interleave({mode: functools.partial(_worst, tiny, mode) for mode in MODES}, 1)
    found = interleave({mode: functools.partial(_worst, WORK, mode) for mode in MODES}, rounds)
    print(f"\nThe worst of {WORKERS} workers, {count / 1e6:.0f}M weights ({rounds} rounds)\n")
    print_row("sharding", "Peak memory ÷ the model", "A save's stall in CPU ms", "÷ none")
    print_row(*["---"] * 4)
    for mode, costs in found.items():
        peaks = [(each.peak_bytes - floors[mode][0].peak_bytes) / (4 * count) for each in costs]
        stalls = [each.stall_seconds for each in costs]
        ratios = [a / b.stall_seconds for a, b in zip(stalls, found["none"], strict=True)]
        print_row(mode, spread(peaks), spread(stalls, 1000), spread(ratios))
    print("\nsharding=optimizer on other shapes\n")
    print_row("Width × depth", "Peak memory ÷ the model")
    print_row("---", "---")
    for width, depth in OTHER_SHAPES:
        work = dataclasses.replace(WORK, width=width, depth=depth)
        count = sum(weight.numel() for weight in work.model().parameters())
        (runs,) = interleave({"": functools.partial(_worst, work, "optimizer")}, rounds).values()
        peaks = [(r.peak_bytes - floors["optimizer"][0].peak_bytes) / (4 * count) for r in runs]
        print_row(f"{width} × {depth}", spread(peaks))


def _worst(work: Work, sharding: str, folder: Path) -> Costs:
    settings = settings_for(work) | SETTINGS | {"sharding": sharding}
    return Costs(*map(max, *train_in_group(WORKERS, folder, settings, _measured)))


def _measured(train: Callable[[], object]) -> Costs:
    stalls, save = [], Saver.save

    def timed_save(saver: Saver, *args: Any, **kwargs: Any) -> None:
        start = time.thread_time()
        save(saver, *args, **kwargs)
        stalls.append(time.thread_time() - start)

    with mock.patch.object(Saver, "save", timed_save):
        train()
    # The first save allocates its memory.
    stall = statistics.median(stalls[1:])
    return Costs(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, stall)
