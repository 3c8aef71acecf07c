"""From starting a process to its first step."""

import functools
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.timing import interleave, show
from benchmarks.work import time_of_last_step

# Each notes the time of its one step, in the folder that is its argument.
SCRIPT = """
import pathlib, sys, torch
from benchmarks.work import DEVICE, Clock, Work, examples, loss_of
model = Work(8, 1, 64, 1).model().to(DEVICE)
optimizer, data = torch.optim.AdamW(model.parameters()), examples()
Clock(1, pathlib.Path(sys.argv[1])).tick()
loss_of(model, data[:64].to(DEVICE)).backward()
optimizer.step()
"""
EMPTY_TRAINER = """
import pathlib, sys, ray
from benchmarks.on_ray import CPUS, fit
from benchmarks.work import Clock
folder = pathlib.Path(sys.argv[1])
ray.init(address="local", num_cpus=CPUS, include_dashboard=False)
fit(lambda: ray.train.get_context().get_world_rank() or Clock(1, folder).tick(), {workers}, folder)
"""


def python(*arguments: object) -> float:
    """When it was started."""
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)
    return start


def script(code: str, folder: Path) -> float:
    start = python("-c", code, folder)
    return time_of_last_step(folder) - start


def ours(placement: str, folder: Path) -> float:
    run = ("max_steps=1", f"clock={folder}", f"--run-dir={folder / 'run'}", placement)
    start = python("-m", "unbroken", "train", "benchmarks.recipe:Autoencoder", *run)
    return time_of_last_step(folder) - start


def until_exit(*arguments: str) -> float:
    start = python(*arguments)
    return time.perf_counter() - start


def locally(rounds: int = 7) -> None:
    field = {
        "a bare script": functools.partial(script, SCRIPT),
        "Unbroken, --local": functools.partial(ours, "--local"),
    }
    show("Time to the first step", interleave(field, rounds), "a bare script")
    field = {
        "import torch": lambda _: until_exit("-c", "import torch"),
        "unbroken --help": lambda _: until_exit("-m", "unbroken", "--help"),
    }
    show("Time to exit", interleave(field, rounds), "import torch")


def on_ray(rounds: int = 3) -> None:
    import torch

    workers = min(torch.cuda.device_count() or 2, 2)
    field = {
        "an empty TorchTrainer": functools.partial(script, EMPTY_TRAINER.format(workers=workers)),
        "Unbroken": functools.partial(ours, f"--workers={workers}"),
    }
    title = f"Time to the first step on {workers} workers, Ray's start included"
    show(title, interleave(field, rounds), "an empty TorchTrainer")
