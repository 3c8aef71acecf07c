"""`unbroken sample` beside a bare loop, and on two workers beside one process."""

import contextlib
import functools
import io
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import unbroken
from benchmarks.clock import TURNS, Clock
from benchmarks.timing import interleave, scratch, show, show_target
from benchmarks.turns import take_turns
from train_fns.edm import EDM
from unbroken.determinism.randomness import seed_generators

BATCH, BATCHES = 128, 3 * TURNS
COUNT, OUT, TIMES = BATCH * BATCHES, "samples.npz", "times"
STARTS = range(0, COUNT, BATCH)
BARE, ONE, TWO = "bare loop", "Unbroken", "Unbroken, 2 workers"


class Timed(EDM):
    class Options(EDM.Options):
        clock: unbroken.Free[Path | None] = None
        starts: unbroken.Free[Path | None] = None  # where each batch notes when it began

    def sample(self, model: nn.Module, count: int, labels: Tensor | None) -> Tensor:
        _clock(self.options.clock).tick()
        if self.options.starts and count == BATCH:
            with self.options.starts.open("a") as starts:
                print(time.time(), file=starts)
        return super().sample(model, count, labels)


@functools.cache
def _clock(folder: Path | None) -> Clock:
    return Clock(BATCHES, folder)


def _bare_loop(run: Path, folder: Path, starts: range = STARTS, takes_turns: bool = True) -> None:
    """It takes our seeds, so that the samples can be compared."""
    trained, drawn = unbroken.load_model(run), []
    clock, began = Clock(BATCHES, folder if takes_turns else None), time.time()
    for start in starts:
        clock.tick()
        seed_generators(0, "sample", start)
        labels = torch.arange(start, start + BATCH) % trained.recipe.num_classes
        with torch.no_grad():
            images = EDM.sample(trained.recipe, trained.model, BATCH, labels)
        drawn.append((images.clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).numpy())
    np.savez(folder / OUT, images=np.concatenate(drawn), seconds=time.time() - began)


def _two_bare_loops(run: Path, folder: Path) -> float:
    """What the machine allows: two cores that are both busy may each be slower than one alone."""
    halves = {folder / str(half): STARTS[half::2] for half in range(2)}
    with ProcessPoolExecutor(2, multiprocessing.get_context("forkserver")) as pool:
        for place in halves:
            place.mkdir()
        list(
            pool.map(functools.partial(_bare_loop, run, takes_turns=False), halves, halves.values())
        )
    return max(float(np.load(place / OUT)["seconds"]) for place in halves)


def _in_turns(run: Path, folder: Path) -> None:
    settings = {"clock": folder}
    unbroken.sample(run, settings, count=COUNT, out=folder / OUT)


def _once_started(run: Path, workers: int | None, expected: np.ndarray, folder: Path) -> float:
    """From the start of the first batch until the file is whole."""
    settings = {"starts": folder / TIMES}
    unbroken.sample(run, settings, count=COUNT, out=folder / OUT, workers=workers)
    _require_same(folder, expected)
    return (folder / OUT).stat().st_mtime - min(map(float, (folder / TIMES).read_text().split()))


def _require_same(folder: Path, expected: np.ndarray) -> None:
    if not np.array_equal(np.load(folder / OUT)["images"], expected):
        raise SystemExit("The contenders drew different samples.")


def sampling(rounds: int = 3) -> None:
    with scratch() as home:
        quick = {"max_steps": 20, "warmup_steps": 0, "sample_every_updates": None}
        with contextlib.redirect_stdout(io.StringIO()):
            unbroken.train(Timed, quick, run_dir=(run := home / "run"), local=True)
        seconds: dict[str, list[float]] = {BARE: [], ONE: []}
        loops = {BARE: functools.partial(_bare_loop, run), ONE: functools.partial(_in_turns, run)}
        for _ in range(rounds):
            with scratch() as folder:
                for name, turn in take_turns(loops, folder, one_core=True).items():
                    seconds[name].append(turn * TURNS / BATCHES)
                _require_same(folder / ONE, expected := np.load(folder / BARE / OUT)["images"])
        show(f"A batch of {BATCH} digits from edm", seconds, BARE)
        show_target(seconds, ONE, BARE, at_most=1.05)

        whole = {
            name: functools.partial(_once_started, run, workers, expected)
            for name, workers in ((ONE, None), (TWO, 2))
        }
        whole["two bare loops"] = functools.partial(_two_bare_loops, run)
        seconds = interleave(whole, rounds)
        show(f"{COUNT:,} digits, once started", seconds, TWO)
        show_target(seconds, ONE, TWO, at_least=1.8)
