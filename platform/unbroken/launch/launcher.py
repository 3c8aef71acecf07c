"""The one way to start work, and the choice among its three forms: Ray, local and torchrun."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Protocol, TypeVar

from unbroken.errors import InputError
from unbroken.launch.local import LocalLauncher
from unbroken.launch.options import Hardware, LaunchOptions, parse_workers
from unbroken.launch.signals import StopFlag
from unbroken.launch.tasks import MapTasks, StartWorker
from unbroken.launch.torchrun import TorchrunLauncher, torchrun_size
from unbroken.monitoring.events import EventSink, Outcome
from unbroken.settings.config import Config
from unbroken.storage.folder import Folder
from unbroken.worker.job import Job, TrainingFunction

T = TypeVar("T")


class Launcher(Protocol):
    """Gives work its processes and devices. No form changes a bit of the result."""

    options: LaunchOptions

    def train(
        self,
        function: TrainingFunction,
        job: Job,
        config: Config,
        report: EventSink,
        stop_flag: StopFlag,
    ) -> Outcome:
        """Call `function` on every worker of a group, which starts again after a failure."""

    def pool(
        self, start: StartWorker, report: EventSink, threads: int
    ) -> AbstractContextManager[MapTasks]:
        """Start workers for independent tasks, each with `threads` CPUs by default."""

    def close(self) -> None:
        """End any workers that were kept for the next job."""


def launcher_for(options: LaunchOptions, keeps_workers: bool = False) -> Launcher:
    """If it `keeps_workers`, a group on Ray waits for the next job instead of ending."""
    if options.local:
        return LocalLauncher(options)
    from unbroken.launch.on_ray.launcher import RayLauncher  # local work starts sooner without it

    return RayLauncher(options, keeps_workers)


def pool_launcher(
    workers: int | str | tuple[int, int] | None, address: str | None, hardware: Hardware
) -> Launcher:
    """For `sample` and `eval`, which stay in this process unless they are asked for Ray.

    Its pools share one Ray, until it is closed.
    """
    options = LaunchOptions(parse_workers(workers), address=address, hardware=hardware)
    return launcher_for(replace(options, local=not options.asks_for_ray), keeps_workers=True)


def run_as_driver(
    command: Callable[[Launcher, int], T],
    options: LaunchOptions,
    run_dir: Folder | None,
    report: EventSink,
) -> T:
    """Call `command` with a launcher, and with the most workers that were asked for, or 1.

    Under torchrun every process calls this. Only rank 0 calls `command`, and the others work for
    it, and then return its result or raise its error.
    """
    if torchrun_size() > 1 and not options.local:
        if options.asks_for_ray:
            raise InputError(
                "Each of torchrun's processes would start a run of its own on Ray. "
                "Leave out torchrun, or leave out --workers and Ray's other flags."
            )
        # torchrun takes a typed --local for a flag of its own, unless it follows `--`.
        options = replace(options, local=True)
    if options.local and (torchrun := TorchrunLauncher.join(options, str(run_dir or ""))):
        if torchrun.rank:
            return torchrun.follow(report)
        return torchrun.lead(lambda: command(torchrun, torchrun.size))
    return command(launcher_for(options), options.workers.most if options.workers else 1)
