"""`lm` beside a plain loop of nanoGPT's settings, on the characters of tiny Shakespeare.

Each contender is a whole command, which starts with empty caches.
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

import train_fns
import unbroken
from benchmarks import nanogpt
from benchmarks.timing import print_row, scratch

CONFIGS = Path(train_fns.__file__).parent / "configs"
TOY = ("width=8", "blocks=1", "heads=1", "length=9", "batch_size=4", "max_steps=4")
TOY += ("warmup_steps=1", "val_every_updates=2", "val_batch_size=4096", "sample_tokens=4")


class Outcome(NamedTuple):
    seconds: float
    loss: float


def on_a_cpu(rounds: int = 3, *, text: Path) -> None:
    """A round is a seed of ours. The plain loop runs beside them, so both meet the same machine."""
    with ThreadPoolExecutor(1) as pool:
        plain = pool.submit(_plain, "cpu", text)
        ours = [_ours("cpu", text, f"seed={seed}") for seed in range(rounds)]
    _report("nanoGPT's CPU setting, in CPU time", plain.result(), ours, published=1.88)


def on_a_gpu(rounds: int = 3, *, text: Path) -> None:
    title, setting, sizes = "nanoGPT's GPU setting, in wall time", "gpu", ()
    if nanogpt.DEVICE.type != "cuda":
        title, setting, sizes = f"{title} (as a toy, so its figures mean nothing)", "toy", TOY
    ours = [_ours("gpu", text, f"seed={seed}", *sizes) for seed in range(rounds)]
    _report(title, _plain(setting, text), ours, published=1.4697)


def _plain(setting: str, text: Path) -> Outcome:
    with scratch() as folder:
        seconds = _time(["benchmarks.nanogpt", setting, text, folder], folder, setting == "cpu")
        return Outcome(seconds, float((folder / "loss").read_text()))


def _ours(setting: str, text: Path, *changes: str) -> Outcome:
    """Its best checkpoint is then scored by the plain loop's own function."""
    with scratch() as folder:
        config = CONFIGS / f"shakespeare-{setting}.yaml"
        train = ["unbroken", "train", "lm", "--config", config, f"data={text}", *changes]
        seconds = _time([*train, "--local", "--run-dir", folder / "run"], folder, setting == "cpu")
        trained = unbroken.load_model(folder / "run", step="best")
        whole = text.read_text(encoding="utf-8")
        held_out = torch.tensor(trained.recipe.tokenizer.encode(whole[len(whole) * 9 // 10 :]))
        context = trained.recipe.options.length - 1
        return Outcome(seconds, nanogpt.whole_text_loss(trained.model, held_out, context))


def _time(command: list[object], folder: Path, on_one_core: bool) -> float:
    """On one core the CPU time of the process and its children, and otherwise the wall time."""
    caches = {"UNBROKEN_CACHE_DIR": folder / "cache", "TORCHINDUCTOR_CACHE_DIR": folder / "kernels"}
    variables = {name: str(path) for name, path in caches.items()}
    variables |= {"CUDA_VISIBLE_DEVICES": ""} if on_one_core else {}
    start, arguments = time.perf_counter(), [sys.executable, "-m", *map(str, command)]
    with (
        (folder / "output").open("w") as output,
        subprocess.Popen(
            arguments, env=os.environ | variables, stdout=output, stderr=output
        ) as process,
    ):
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit((folder / "output").read_text())
    return usage.ru_utime + usage.ru_stime if on_one_core else time.perf_counter() - start


def _report(title: str, plain: Outcome, ours: list[Outcome], published: float) -> None:
    print(f"\n{title}\n")
    print_row("", "Validation loss", "s", "÷ the plain loop")
    print_row(*["---"] * 4)
    rows = {"The plain loop": plain} | {f"lm, seed {seed}": each for seed, each in enumerate(ours)}
    for name, (seconds, loss) in rows.items():
        print_row(name, f"{loss:.4f}", f"{seconds:.1f}", f"{seconds / plain.seconds:.2f}")
    is_met = all(each.loss <= published and each.seconds <= plain.seconds / 2 for each in ours)
    verdict = "met" if is_met else "MISSED"
    print(f"\nTarget: at most {published} in at most half the time on each seed, {verdict}.")
