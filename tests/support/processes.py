"""Real processes that start in milliseconds, forked from a server that has imported torch."""

import contextlib
import functools
import multiprocessing.forkserver
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from tests.support import durability
from unbroken import cli
from unbroken.determinism.numerics import local_device
from unbroken.launch.display import Display
from unbroken.launch.execution import record_plan, revision_of
from unbroken.launch.plan import plan_train
from unbroken.launch.signals import StopFlag
from unbroken.monitoring.events import ignore
from unbroken.recipes.reference import find_recipe
from unbroken.run.ownership import own
from unbroken.storage import open_folder
from unbroken.worker.job import Job, Worker
from unbroken.worker.training_function import run_job

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.support.preloaded"])


@functools.cache
def _start_the_server():
    """Before Python 3.12.8 it ignores our sys.path, and skips a preload that it cannot find."""
    path = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(path)):
        multiprocessing.forkserver.ensure_running()


def _enter(output, environment, skips_fsync, function, arguments):
    os.setsid()  # a group of its own, as in a terminal
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    if skips_fsync:
        durability.skip_fsync()
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    function(*arguments)


class Process:
    def __init__(self, function, *arguments):
        _start_the_server()
        self._file = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        entry = (self._file.name, dict(os.environ), durability.is_skipping, function, arguments)
        self._process = _FORKS.Process(target=_enter, args=entry)
        self._process.start()
        self.pid = self._process.pid

    @property
    def output(self):
        return Path(self._file.name).read_text()

    @property
    def alive(self):
        return self._process.is_alive()

    def wait(self, seconds=360):
        """The exit status, or minus the number of the signal that killed it."""
        self._process.join(seconds)
        if self.alive:
            self.kill()
            raise TimeoutError(f"still running after {seconds} s:\n{self.output}")
        return self._process.exitcode

    def succeeds(self):
        assert self.wait() == 0, self.output
        return self.output

    def kill(self):
        self._process.kill()
        self._process.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self.kill()


def run_command(arguments):
    sys.argv = ["unbroken", *arguments]
    cli.main()


def command(*arguments):
    """`unbroken ARGUMENTS...`, started and not waited for."""
    return Process(run_command, list(map(str, arguments)))


def wait_for(condition, seconds=300, unless_dead=None):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert unless_dead is None or unless_dead.alive or condition(), unless_dead.output
        assert time.monotonic() < deadline, unless_dead and unless_dead.output
        time.sleep(0.02)
    return value


def reached(trouble, process):
    """The id of the process in which the awkward recipe has come to `trouble`."""
    wait_for(Path(trouble).exists, unless_dead=process)
    return int(Path(trouble).read_text())


def _join(backend, meeting, rank, size, function, arguments):
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(
        backend, store=dist.FileStore(meeting, size), rank=rank, world_size=size
    )
    function(*arguments)
    dist.destroy_process_group()


@contextlib.contextmanager
def gloo_group(size, function, *arguments, backend="gloo"):
    """`size` processes that run `function` in one torch.distributed group."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                Process(_join, backend, f"{scratch}/meeting", r, size, function, arguments)
            )
            for r in range(size)
        ]


def run_on_gloo(size, function, *arguments, backend="gloo"):
    with gloo_group(size, function, *arguments, backend=backend) as group:
        return [process.succeeds() for process in group]


def work(job):
    """One worker, of a gloo group or alone."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    stop_flag = StopFlag()
    with stop_flag.listening():
        outcome = run_job(job, Worker(rank, size, local_device(), Display(), stop_flag))
    print(outcome.status, "at", outcome.step)


@contextlib.contextmanager
def start_job(plan, stop_at=None, tries_out=False):
    """What a driver does before it starts workers."""
    with own(plan.folder) as launch:
        values = plan.config.values()
        lineage, recipe = plan.lineage, plan.recipe.portable()
        revision = revision_of(plan, plan.folder) if tries_out else None
        if not revision:
            record_plan(plan, plan.folder, launch, ignore)
        place = plan.folder.location
        yield Job(place, launch, recipe, values, stop_at, lineage=lineage, revision=revision)


@contextlib.contextmanager
def gloo_workers(size, run, recipe, stop_at=None, backend="gloo", **settings):
    """The training function on `size` workers, as TorchTrainer would start it, but with no Ray."""
    plan = plan_train(find_recipe(recipe), settings, open_folder(run), size)
    with start_job(plan, stop_at) as job, gloo_group(size, work, job, backend=backend) as group:
        yield group


def train_on_gloo(size, run, recipe, stop_at=None, **settings):
    with gloo_workers(size, run, recipe, stop_at, **settings) as group:
        return [process.succeeds() for process in group]
