"""The local form of the launcher: the work runs in this process, and Ray is never imported."""

import contextlib
from collections.abc import Iterator

import torch

from unbroken.determinism.numerics import local_device
from unbroken.launch.options import LaunchOptions
from unbroken.launch.signals import StopFlag
from unbroken.launch.tasks import MapTasks, StartWorker
from unbroken.launch.watchdog.in_process import run_watched
from unbroken.monitoring.events import EventSink, Outcome
from unbroken.settings.config import Config
from unbroken.worker.job import Job, TrainingFunction, Worker


class LocalLauncher:
    def __init__(self, options: LaunchOptions) -> None:
        self.options = options

    def train(
        self,
        function: TrainingFunction,
        job: Job,
        config: Config,
        report: EventSink,
        stop_flag: StopFlag,
    ) -> Outcome:
        worker = Worker(0, 1, self._device(), report, stop_flag)
        timeout, restarts = config.settings.hang_timeout, self.options.max_failures
        return run_watched(function, job, worker, stop_flag, timeout, restarts)

    @contextlib.contextmanager
    def pool(self, start: StartWorker, report: EventSink, threads: int) -> Iterator[MapTasks]:
        with start(self._device(), report) as do_task:
            # Not `map`, which would take a StopIteration in the user's code for the end.
            yield lambda tasks: (do_task(task) for task in tasks)

    def close(self) -> None:
        """No worker outlives its job."""

    def _device(self) -> torch.device:
        return local_device(self.options.hardware.wants_gpu)
