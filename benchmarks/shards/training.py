"""Runs on Fashion-MNIST's shards: the bytes that they fetch, and their bits through kills."""

import contextlib
import io
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch.distributed as dist

from benchmarks.shards import sets
from benchmarks.shards.reading import indexed_bucket
from benchmarks.shards.server import BUCKET
from benchmarks.timing import print_row, scratch
from tests.support import processes, runs
from tests.support.shards import cached_bytes
from unbroken.launch.plan import plan_train
from unbroken.recipes.reference import find_recipe
from unbroken.storage import open_folder

# A small `edm`, since the data is what is measured. An epoch has 235 steps.
SETTINGS = {
    "network": "mlp",
    "width": 64,
    "batch_size": 256,
    "microbatches": 4,
    "sample_every_updates": None,
    "loader_workers": 0,
}
EPOCH = 235


def _write(root: Path) -> None:
    train, test = list(sets.fashion(0)), list(sets.fashion(1))[:1000]
    sets.write_tars(root / BUCKET / "fashion-tar", train, 1000)
    sets.write_tars(root / BUCKET / "fashion-tar", test, 1000, "test")


def _work_on_node(job: Any, caches: Path, nodes: int) -> None:
    os.environ["UNBROKEN_CACHE_DIR"] = str(caches / str(dist.get_rank() % nodes))
    processes.work(job)


def fetching(rounds: int = 1) -> None:
    """A whole run of one epoch on four workers, with its audits and its last validation."""
    with scratch() as root:
        _write(root)
        size = sets.bytes_in(root / BUCKET / "fashion-tar", "*.tar")
        with indexed_bucket(root) as bucket:
            print("\nBytes fetched in an epoch ÷ the shards' size\n")
            print_row("Nodes", "Each node's cache", "Fetched")
            print_row(*["---"] * 3)
            for nodes, share in [(1, 2), (1, 0.2), (4, 2), (4, 0.05)] * rounds:
                os.environ["UNBROKEN_CACHE_GB"] = str(share * size / 1e9)
                given = SETTINGS | {"data": bucket.uri("fashion-tar"), "max_steps": EPOCH}
                before = bucket.sent.value
                with scratch() as folder:
                    plan = plan_train(find_recipe("edm"), given, open_folder(folder / "run"), 4)
                    with processes.start_job(plan) as job:
                        processes.run_on_gloo(4, _work_on_node, job, folder, nodes)
                fetched = (bucket.sent.value - before) / size
                print_row(str(nodes), f"{share:.0%} of the shards", f"{fetched:.2f}")
    del os.environ["UNBROKEN_CACHE_GB"]


def surviving(kills: int = 6) -> None:
    """`unbroken train` on Ray, killed at random, against one process with an ample cache."""
    with scratch() as root:
        _write(root)
        limit = sets.bytes_in(root / BUCKET / "fashion-tar") // 5
        with indexed_bucket(root) as bucket:
            given = SETTINGS | {"data": bucket.uri("fashion-tar"), "max_steps": 5 * EPOCH}
            given |= {"checkpoint_every_updates": 20, "val_every_updates": 500}
            with contextlib.redirect_stdout(io.StringIO()):
                runs.train(root / "whole", "edm", **given)
            words = [f"{key}={'null' if value is None else value}" for key, value in given.items()]
            command = [sys.executable, "-m", "unbroken", "train", "edm", *words]
            cache = {
                "UNBROKEN_CACHE_DIR": str(root / "cache"),
                "UNBROKEN_CACHE_GB": str(limit / 1e9),
            }
            chance, run, most = random.Random(0), root / "broken", 0
            for attempt in range(kills + 1):
                workers, loaders = (2, 4, 1, 3)[attempt % 4], f"loader_workers={attempt % 2}"
                goal = (attempt + chance.uniform(0.5, 1)) / (kills + 1) * given["max_steps"]
                with subprocess.Popen(
                    [*command, loaders, f"--run-dir={run}", f"--workers={workers}"],
                    env=os.environ | cache,
                    stdout=subprocess.DEVNULL,
                    start_new_session=True,
                ) as process:
                    while process.poll() is None and (attempt == kills or _step(run) < goal):
                        most = max(most, cached_bytes(root / "cache"))
                        time.sleep(0.1)
                    if attempt < kills:
                        time.sleep(chance.random())
                        os.killpg(process.pid, signal.SIGKILL)
                print(f"{workers} workers, {loaders}: ended with step {_step(run)} saved")
            is_same = runs.bits(run) == runs.bits(root / "whole")
    print(f"The cache held at most {most / 1e6:.1f} MB, of {limit / 1e6:.1f} allowed.")
    if not is_same:
        raise SystemExit("The runs differ.")
    print("The checkpoint, the log and the table are those of the unbroken run.")


def _step(run: Path) -> int:
    return max((int(path.name[5:]) for path in run.glob("checkpoints/step-*")), default=0)
