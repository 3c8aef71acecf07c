"""SIGKILL runs at random moments, resume each on another worker count, and compare the endings.

    python -m benchmarks.soak [--kills 200] [--on-ray 8] [--seed 0]

Most multi-worker rounds start the training function on plain gloo processes, as the tests do,
because starting Ray takes far longer than the run.
"""

import argparse
import collections
import contextlib
import io
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from tests.support.offline import stay_on_this_machine
from tests.support.processes import Process, command, gloo_workers, train_on_gloo, wait_for
from tests.support.runs import AWKWARD, bits, steps, train

# A save at every step, so that most kills land in one.
SETTINGS = {"max_steps": 30, "checkpoint_every_updates": 1}


@contextlib.contextmanager
def started(mode: str, workers: int, run: Path) -> Iterator[list[Process]]:
    if mode == "gloo":
        with gloo_workers(workers, run, AWKWARD, **SETTINGS) as group:
            yield group
        return
    flags = ["--local"] if mode == "local" else ["--workers", workers]
    assignments = [f"{key}={value}" for key, value in SETTINGS.items()]
    with command("train", AWKWARD, *assignments, "--run-dir", run, *flags) as process:
        yield [process]


def kill_at_random(mode: str, run: Path, chance: random.Random) -> bool:
    """Whether the kill came before the run's end."""
    workers, after_step = chance.randint(2, 4), chance.randrange(-2, SETTINGS["max_steps"])
    with started(mode, workers, run) as group:
        if after_step >= 0:
            wait_for(lambda: max(steps(run), default=-1) >= after_step)
        time.sleep(chance.uniform(0, 0.05))
        victim = chance.choice(group)
        if mode == "ray" and chance.random() < 0.5:  # a worker and then the driver
            for process in psutil.Process(victim.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    if "RayTrainWorker" in " ".join(process.cmdline()):
                        process.kill()
                        break
        victim.kill()
        time.sleep(chance.uniform(0, 0.05))  # the others live on for a moment
    return victim.wait() == -signal.SIGKILL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--on-ray", type=int, default=8, help="how many of them use a real Ray")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance = random.Random(arguments.seed)
    scratch = Path(tempfile.mkdtemp(prefix="soak-"))
    stay_on_this_machine(scratch)
    os.chdir(scratch)
    with contextlib.redirect_stdout(io.StringIO()):
        train("unbroken", **SETTINGS)
    expected = bits("unbroken")

    kills: collections.Counter[str] = collections.Counter()
    in_a_save = 0
    while kills.total() < arguments.kills:
        mode = "ray" if kills["ray"] < arguments.on_ray else chance.choice(["local", "gloo"])
        run = scratch / "run"
        shutil.rmtree(run, ignore_errors=True)
        if not kill_at_random(mode, run, chance):
            continue
        kills[mode] += 1
        in_a_save += any(run.glob("checkpoints/.unfinished*"))
        train_on_gloo(chance.randint(1, 4), run, AWKWARD, **SETTINGS)
        if bits(run) != expected:
            sys.exit(f"Kill {kills.total()} ({mode}) changed the ending. See {run}.")
        print(f"\r{kills.total()} kills", end="", file=sys.stderr)
    print(f"\n{kills.total()} kills {dict(kills)}, {in_a_save} of them in a save or a pruning.")
    print(f"{kills.total()} endings equal the unbroken run: checkpoint files, logs and previews.")
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
