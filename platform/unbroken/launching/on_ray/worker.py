"""A TorchTrainer worker: the training function, joined to Ray."""

import logging
import secrets
import threading
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
import ray.train
import ray.train.torch
import torch
import torch.distributed as dist
from ray.train.v2._internal.execution.context import get_train_context

from unbroken.errors import InputError, WorkerLostError, explain
from unbroken.events import PREEMPTED, REGROUPING, Event, Stop, Warned
from unbroken.launching.on_ray.controller import (
    COLLECTIVE_SECONDS,
    WIND_DOWN_SECONDS,
    GpuFailure,
    PermanentFailure,
)
from unbroken.launching.on_ray.dashboard import Dashboard
from unbroken.launching.on_ray.link import Link, prepare_process, switch
from unbroken.launching.on_ray.relay import Failure
from unbroken.storage import open_folder
from unbroken.training.function import run_job
from unbroken.training.job import Job, Worker

_training = threading.Lock()  # held while the training function runs


def prepare(working_directory: str) -> None:
    prepare_process(working_directory)


def has_cuda() -> bool:
    return torch.cuda.is_available()


def meeting_file() -> str:
    session = ray.get_runtime_context().worker.node.get_session_dir_path()
    return f"{session}/unbroken-meeting-{secrets.token_hex(8)}"


def join(backend: str, meeting: str, size: int, rank: int) -> None:
    store, timeout = dist.FileStore(meeting, size), timedelta(seconds=COLLECTIVE_SECONDS)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def train_on_worker(job: Job, relay: Any) -> None:
    context = ray.train.get_context()
    rank = context.get_world_rank()
    _keep_rays_log_off_the_console()
    link = Link(relay, rank, also_watch=_preemption, follows=rank > 0)
    dashboard = Dashboard(open_folder(job.location))

    def report(event: Event) -> None:
        link.send(event)
        dashboard.note(event)

    device = torch.device("cpu")
    if ray.get_gpu_ids() and torch.cuda.is_available():
        device = ray.train.torch.get_device()
    elif ray.get_gpu_ids():
        report(Warned(f"Worker {rank} was given a GPU that torch cannot use, so it uses the CPU."))
    with dashboard.reporting(), _training, link.open():
        try:
            outcome = run_job(job, Worker(rank, context.get_world_size(), device, report, switch))
        except WorkerLostError:
            raise  # Ray restarts the group
        except torch.AcceleratorError as error:
            raise GpuFailure(str(error).partition("\n")[0]) from error
        except (Exception, SystemExit) as error:  # noqa: BLE001
            link.send(Failure(explain(error), isinstance(error, InputError)))
            raise PermanentFailure from None
        if rank == 0:
            link.send(outcome)


def wind_down() -> None:
    """Before Ray ends the group: let a save finish, and make one if the group is still whole."""
    switch.request(REGROUPING)
    if _training.acquire(timeout=WIND_DOWN_SECONDS):
        _training.release()


def _keep_rays_log_off_the_console() -> None:
    """The console is echoed to the driver. Ray Train's log files still get everything."""
    rays_own = str(Path(ray.__file__).parent)  # by file, as not all its loggers have "ray" names
    for handler in (*logging.getLogger().handlers, *logging.getLogger("ray.train").handlers):
        if handler.name == "console":
            handler.addFilter(lambda record: not record.pathname.startswith(rays_own + "/"))


def _preemption() -> Stop | None:
    # Not ray.train.get_preemption_info(), which is a barrier. Our own vote does the agreeing.
    return None if get_train_context().preemption_context.preemption_info is None else PREEMPTED
