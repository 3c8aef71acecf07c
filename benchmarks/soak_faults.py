"""Kill, freeze and corrupt the workers of live runs on Ray, which must mend all that themselves.

    python -m benchmarks.soak_faults [--faults 60] [--seed 0]

Faults come one at a time, at random moments, on random workers. All timeouts are the defaults.
"""

import argparse
import collections
import contextlib
import gc
import io
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from tests.support.offline import stay_on_this_machine
from tests.support.processes import Process, command, wait_for
from tests.support.recipes import Awkward
from tests.support.runs import bits, train
from unbroken.determinism.digests import tensors_in
from unbroken.training.state import State

SETTINGS = {"max_steps": 400, "val_every_updates": 25, "sample_every_updates": 40}
# What the run must say about each kind of fault.
NOTICED = {
    "kill": r"Worker \d+ died|Lost contact",
    "freeze": r"Worker {rank} on .* is frozen",
    "loader": r"A loader worker ended with SIGKILL",
    "flip": r"A machine made a fault: .*worker {rank} on",
}
_LOWEST_BIT = 8  # rounding can wipe out a lower one before it has any effect


class Target(Awkward):
    """Shows where each worker is, and flips a bit of its own state when a file tells it to."""

    def loss(self, model: Any, batch: Any) -> Any:
        if model.training and dist.is_initialized():
            Path(draft := f"draft-{dist.get_rank()}").write_text(f"{os.getpid()} {self.step}")
            Path(draft).rename(f"at-{dist.get_rank()}")
            time.sleep(0.01)
            if (order := Path(f"flip-{dist.get_rank()}")).exists():
                order.unlink()
                self._flip(random.Random(self.step))
        return super().loss(model, batch)

    def _flip(self, chance: random.Random) -> None:
        state = next(o for o in gc.get_objects() if type(o) is State and o.setup.recipe is self)
        buffers = {buffer.data_ptr() for buffer in state.model.buffers()}  # each step renews them
        tensors = tensors_in([state.state_dict()[part] for part in ("model", "model-ema", "opt")])
        tensor = chance.choice([t for t in tensors if t.data_ptr() not in buffers]).data
        words = tensor.view(-1).view(torch.int32)
        words[chance.randrange(len(words))] ^= 1 << chance.randrange(_LOWEST_BIT, 31)


def place_of(rank: int) -> tuple[int, int]:
    """The worker's process, and the steps that it has finished."""
    with contextlib.suppress(FileNotFoundError):
        pid, step = map(int, Path(f"at-{rank}").read_text().split())
        return pid, step
    return 0, -1


def inject(kind: str, rank: int, driver: Process) -> tuple[float, int | None, bool]:
    """Seconds until it was noticed, the steps lost by a restart, and if the blame was exact."""
    pid, _ = place_of(rank)
    before, started = len(driver.output), time.monotonic()
    if kind == "flip":
        Path(f"flip-{rank}").touch()
    elif kind == "loader":
        psutil.Process(pid).children()[0].kill()
    else:
        os.kill(pid, signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
    finished = place_of(rank)[1]

    def said(pattern: str) -> Any:
        return wait_for(lambda: re.search(pattern, driver.output[before:]), 120, driver)

    words = said(NOTICED[kind].format(rank=rank))[0]
    seconds, lost = time.monotonic() - started, None
    if kind in ("kill", "freeze"):
        lost = max(finished - int(said(r"Resuming at step (\d+)")[1]), 0)
        wait_for(lambda: place_of(rank)[0] != pid, 120, driver)
    return seconds, lost, " or worker" not in words


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance = random.Random(arguments.seed)
    scratch = Path(tempfile.mkdtemp(prefix="soak-"))
    stay_on_this_machine(scratch)
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    os.chdir(scratch)
    with contextlib.redirect_stdout(io.StringIO()):
        train("unbroken", Awkward, **SETTINGS)

    kinds = [list(NOTICED)[number % len(NOTICED)] for number in range(arguments.faults)]
    chance.shuffle(kinds)
    seen, runs = collections.defaultdict(list), 0
    while kinds:
        workers, runs = 2 + runs % 2, runs + 1
        assignments = [f"{key}={value}" for key, value in SETTINGS.items()] + ["loader_workers=1"]
        flags = ["--workers", workers, "--max-failures=-1", "--run-dir", f"run-{runs}"]
        for path in Path().glob("at-*"):
            path.unlink()
        with command("train", f"{__file__}:Target", *assignments, *flags) as driver:
            while (
                kinds
                and (due := place_of(0)[1] + chance.randint(5, 20)) < SETTINGS["max_steps"] - 60
            ):
                wait_for(lambda: place_of(0)[1] >= due, unless_dead=driver)
                time.sleep(chance.uniform(0, 0.05))
                kind = kinds.pop()
                seen[kind].append(inject(kind, chance.randrange(workers), driver))
                print(f"\r{arguments.faults - len(kinds)} faults", end="", file=sys.stderr)
            Path(f"output-{runs}").write_text(driver.succeeds())
        if bits(f"run-{runs}") != bits("unbroken") or "not exact" in driver.output:
            sys.exit(f"Run {runs} did not end as the unbroken run. See {scratch}.")

    print(f"\n{arguments.faults} faults in {runs} runs. Every ending equals the unbroken run's.")
    for kind, results in seen.items():
        seconds, lost, is_exact = zip(*results, strict=True)
        line = f"{kind}: {len(results)} noticed, within {max(seconds):.0f} s"
        if kind == "flip":
            line += f", and {sum(is_exact)} blamed on that worker alone"
        print(line if None in lost else f"{line}, with at most {max(lost)} finished steps lost")
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
