"""Workers as forked processes in one process group, for comparisons in which Ray plays no part."""

import multiprocessing
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from tests.support.processes import start_job
from unbroken.determinism.numerics import local_device
from unbroken.launch.plan import plan_train
from unbroken.monitoring.events import ignore
from unbroken.recipes.reference import find_recipe
from unbroken.storage import open_folder
from unbroken.worker.job import Worker
from unbroken.worker.training_function import run_job

T = TypeVar("T")

RECIPE = "benchmarks.recipe:Autoencoder"


class WorkerFailed(Exception):
    pass


def in_group(size: int, function: Callable[[], T]) -> list[T]:
    """Each worker's result. With a GPU for each, they are on NCCL."""

    def work(rank: int, folder: Path) -> None:
        if has_gpus := torch.cuda.is_available():
            torch.cuda.set_device(rank)
        store = dist.FileStore(str(folder / "store"), size)
        dist.init_process_group(
            "nccl" if has_gpus else "gloo", store=store, rank=rank, world_size=size
        )
        (folder / str(rank)).write_bytes(pickle.dumps(function()))

    with tempfile.TemporaryDirectory() as scratch:
        forks, folder = multiprocessing.get_context("fork"), Path(scratch)
        workers = [forks.Process(target=work, args=(rank, folder)) for rank in range(size)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        if any(statuses := [worker.exitcode for worker in workers]):
            raise WorkerFailed(f"The workers ended with {statuses}.")
        return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(size)]


def train_in_group(
    size: int,
    run: Path,
    settings: dict[str, Any],
    around: Callable[[Callable[[], object]], T],
) -> list[T]:
    """Each worker calls `around` with its training function."""
    with start_job(plan_train(find_recipe(RECIPE), settings, open_folder(run), size)) as job:

        def train() -> object:
            return run_job(job, Worker(dist.get_rank(), size, local_device(), ignore, lambda: None))

        return in_group(size, lambda: around(train))
