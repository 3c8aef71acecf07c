"""From starting a process to its first step."""

import compileall
import functools
import subprocess
import sys
import time
from pathlib import Path

import unbroken
from benchmarks.timing import interleave, show
from benchmarks.turns import running

# Each ticks a Clock at its one step, in the folder that is its argument.
SCRIPT = """
import pathlib, sys, torch
from benchmarks.clock import Clock
from benchmarks.work import DEVICE, Work, loss_of
model = (work := Work(8, 1, 64, 1)).model().to(DEVICE)
optimizer, data = torch.optim.AdamW(model.parameters()), work.examples()
Clock(1, pathlib.Path(sys.argv[1])).tick()
loss_of(model, data[:64].to(DEVICE)).backward()
optimizer.step()
"""
EMPTY_TRAINER = """
import pathlib, sys, ray
from benchmarks.clock import Clock
from benchmarks.on_ray import CPUS, fit
folder = pathlib.Path(sys.argv[1])
ray.init(address="local", num_cpus=CPUS, include_dashboard=False)
fit(lambda: ray.train.get_context().get_world_rank() or Clock(1, folder).tick(), {workers}, folder)
"""


def python(*arguments: object) -> float:
    """Seconds until it exits."""
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)
    return time.perf_counter() - start


def to_first_step(arguments: list[str], folder: Path) -> float:
    with running(functools.partial(_launch, arguments), folder) as loop:
        return loop.first_step_at - float((folder / "launched").read_text())


def _launch(arguments: list[str], folder: Path) -> None:
    (folder / "launched").write_text(repr(time.perf_counter()))
    python(*(argument.replace("FOLDER", str(folder)) for argument in arguments))


def script(code: str) -> functools.partial[float]:
    return functools.partial(to_first_step, ["-c", code, "FOLDER"])


def ours(placement: str) -> functools.partial[float]:
    compileall.compile_dir(Path(unbroken.__file__).parent, quiet=1)  # as installing a wheel does
    train = ["-m", "unbroken", "train", "benchmarks.recipe:Autoencoder", "max_steps=1"]
    return functools.partial(
        to_first_step, [*train, "clock=FOLDER", "--run-dir=FOLDER/run", placement]
    )


def locally(rounds: int = 11) -> None:
    field = {"a bare script": script(SCRIPT), "Unbroken, --local": ours("--local")}
    show("Time to the first step", interleave(field, rounds), "a bare script")
    exits = {
        "import torch": lambda _: python("-c", "import torch"),
        "unbroken --help": lambda _: python("-m", "unbroken", "--help"),
    }
    show("Time to exit", interleave(exits, rounds), "import torch")


def on_ray(rounds: int = 5) -> None:
    import torch

    workers = min(torch.cuda.device_count() or 2, 2)
    field = {
        "an empty TorchTrainer": script(EMPTY_TRAINER.format(workers=workers)),
        "Unbroken": ours(f"--workers={workers}"),
    }
    title = f"Time to the first step on {workers} workers, Ray's start included"
    show(title, interleave(field, rounds), "an empty TorchTrainer")
