"""A sweep whose trials share one GPU, beside Tune. Each side first finds its best sharing.

On a CPU the trials are toys, which only show that the benchmark runs.
"""

import dataclasses
import functools
import math
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import built_ins, gpu_steps, loops, sweeps
from benchmarks.clock import TURNS
from benchmarks.timing import add_profile, scratch, show_target
from benchmarks.turns import Loop, started_together
from benchmarks.work import DEVICE

TUNE = "Tune, reused actors"
# Both sides draw their own noise for validation, and so many examples make up for that.
WORK = gpu_steps.EDM.with_options(held_out=4096)
if DEVICE.type == "cuda":
    TITLE, AXES = "edm on the digits", sweeps.AXES
    OUR_SHARINGS, TUNES_SHARINGS = (1, 3, 9), (1, 3, 6, 12)  # each divides the trainings evenly
    TUNES_SECONDS = 240  # of training at its best sharing, which sets the length of a trial
else:
    WORK = dataclasses.replace(WORK.with_options(width=8, blocks=1), batch_size=16).in_turns_of(1)
    TITLE = "a toy, whose figures mean nothing"
    AXES = {"lr": [3e-4, 1e-3], "warmup_steps": [5], "ema_halflife_kimg": [1, 4]}
    OUR_SHARINGS, TUNES_SHARINGS, TUNES_SECONDS = (1, 2), (1, 2), 0.5
_TURNS_FOR_A_SHARING = 6


def sweeping(rounds: int = 1, profile: Path | None = None) -> None:
    theirs, speed = _best_sharing(TUNE, functools.partial(loops.tuned, WORK), TUNES_SHARINGS)
    train = functools.partial(built_ins.train, WORK, cuda_graph=True)
    ours, our_speed = _best_sharing("Unbroken", train, OUR_SHARINGS, profile)
    trials = math.prod(map(len, AXES.values()))
    work = dataclasses.replace(WORK, max_steps=math.ceil(TUNES_SECONDS * speed / trials))
    settings = work.settings() | {"cuda_graph": True, "val_batch_size": work.options["held_out"]}
    field = {
        "Unbroken": functools.partial(sweeps.ours, work.recipe, settings, AXES, sharing=ours),
        TUNE: functools.partial(sweeps.on_tune, work, AXES, False, sharing=theirs),
    }
    title = f"{trials} trials of {TITLE}, {work.max_steps} steps each"
    seconds, losses = sweeps.race(title, field, rounds)
    training = trials / len(AXES["ema_halflife_kimg"]) * work.max_steps / our_speed
    print(f"At the speeds above, Tune trains for {TUNES_SECONDS} s, and we for {training:.3g} s.")
    show_target(seconds, TUNE, "Unbroken", at_least=8)
    sweeps.require_same_losses(losses, AXES, share=0.1)  # each side trained on its own noise


def _best_sharing(
    name: str, trial: Callable[[Path], object], sharings: Sequence[int], profile: Path | None = None
) -> tuple[int, float]:
    """How many trials at a time take the most steps a second between them, and that speed."""
    sharings = [count for count in sharings if count <= len(os.sched_getaffinity(0))]
    field = {f"{name} {number}": trial for number in range(max(sharings))}
    with scratch() as folder, started_together(field, folder) as held:
        if len(trials := list(held.values())) < len(field):
            raise SystemExit(f"{name} failed.")
        speeds = {count: _steps_a_second(trials[:count]) for count in sharings}
        if profile:
            add_profile(profile, f"One turn of a trial of {name}, alone", trials[0].profile())
    figures = ", ".join(f"{speed:.0f} with {count}" for count, speed in speeds.items())
    print(f"{name}: steps a second, by the trials at a time: {figures}.", flush=True)
    return max(speeds.items(), key=lambda pair: pair[1])


def _steps_a_second(trials: Sequence[Loop]) -> float:
    with ThreadPoolExecutor(len(trials)) as pool:
        list(pool.map(Loop.take_turn, trials))  # untimed, since they have been asleep
        start = time.perf_counter()
        list(pool.map(lambda t: [t.take_turn() for _ in range(_TURNS_FOR_A_SHARING)], trials))
        seconds = time.perf_counter() - start
    return len(trials) * _TURNS_FOR_A_SHARING * (WORK.timed_steps // TURNS) / seconds
