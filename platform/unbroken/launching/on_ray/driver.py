"""The driver's side of a run on Ray: size the group, start it, and pass messages both ways."""

import logging
import os
import tempfile
import threading
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any

import torch

from unbroken.errors import InputError, UnbrokenError
from unbroken.events import Outcome, Report, Said, Started, Warned
from unbroken.launching.on_ray.connection import connect, finds_cluster
from unbroken.launching.on_ray.embedded import environment
from unbroken.launching.on_ray.relay import Failure, Relay, Restarting
from unbroken.launching.plan import newest_manifest
from unbroken.launching.request import Request
from unbroken.launching.signals import StopSwitch
from unbroken.randomness import CPU, generators_preserved
from unbroken.recipes.recipe import instantiate
from unbroken.settings.config import Config
from unbroken.storage import open_folder
from unbroken.training.job import Job
from unbroken.training.state import Data

if TYPE_CHECKING:
    from ray.train import ScalingConfig

_COLLECT_SECONDS = 0.1


def run_on_ray(
    job: Job, config: Config, request: Request, report: Report, switch: StopSwitch
) -> Outcome:
    settings = config.settings
    workers = request.workers and min(request.workers, settings.microbatches)
    if workers != request.workers:
        report(
            Warned(
                f"The run has microbatches={settings.microbatches}, and more workers than that "
                f"cannot help. Starting {workers}, not {request.workers}."
            )
        )
    if not finds_cluster():
        _check_this_machine(job, config, workers)
        report(Said("Starting Ray on this machine."))
    cores = os.cpu_count() or 1
    with connect(embedded_cpus=max(cores, (workers or 1) * settings.threads)):
        scaling = _scaling(workers, settings.microbatches, settings.threads)
        return _supervise(job, scaling, request, report, switch)


def _check_this_machine(job: Job, config: Config, workers: int | None) -> None:
    """Find what can be found before Ray starts."""
    gpus = torch.cuda.device_count()
    if workers and 0 < gpus < workers:
        raise InputError(
            f"Each worker takes a GPU, and this machine has {gpus}. Pass --workers {gpus}: "
            f"with microbatches={config.settings.microbatches} the bits are the same."
        )
    with generators_preserved():
        Data(instantiate(job.recipe.load(), config, CPU))


def _scaling(workers: int | None, microbatches: int, threads: int) -> "ScalingConfig":
    import ray
    from ray.train import ScalingConfig

    resources = ray.cluster_resources()
    gpus = int(resources.get("GPU", 0))
    room = gpus or int(resources.get("CPU", 1)) // threads
    return ScalingConfig(
        num_workers=workers or max(min(microbatches, room), 1),
        use_gpu=gpus > 0,
        resources_per_worker={"CPU": threads} | ({"GPU": 1} if gpus else {}),
    )


def _supervise(
    job: Job, scaling: "ScalingConfig", request: Request, report: Report, switch: StopSwitch
) -> Outcome:
    import ray

    from unbroken.launching.on_ray.trainer import TRAIN_ENVIRONMENT, build_trainer

    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    relay: Any = ray.remote(num_cpus=0, label_selector=here)(Relay).remote()
    logging.getLogger("ray.train").setLevel(logging.ERROR)
    variables = {name: os.environ.get(name, value) for name, value in TRAIN_ENVIRONMENT.items()}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as storage, environment(variables):
        trainer = build_trainer(job, relay, scaling, request.max_failures, storage)
        try:
            return _pass_messages(job, _fit_in_background(trainer), relay, report, switch)
        finally:
            ray.kill(relay)  # workers that are still there, or yet to start, stop when they see it


def _fit_in_background(trainer: Any) -> Future[Any]:
    """Off the main thread, Ray Train leaves Ctrl-C to us."""
    fitted: Future[Any] = Future()

    def fit() -> None:
        try:
            fitted.set_result(trainer.fit())
        except BaseException as error:  # noqa: BLE001
            fitted.set_exception(error)

    threading.Thread(target=fit, daemon=True, name="unbroken-fit").start()
    return fitted


def _pass_messages(
    job: Job, fitted: Future[Any], relay: Any, report: Report, switch: StopSwitch
) -> Outcome:
    import ray

    training = False
    while True:
        ended = bool(wait([fitted], _COLLECT_SECONDS).done)
        stop = switch()
        try:
            messages = ray.get(relay.collect.remote(stop))
        except ray.exceptions.RayError as error:
            raise _resumable(f"Ray itself failed: {error}") from None
        for message in messages:
            match message:
                case Outcome():
                    wait([fitted], timeout=10)  # Ray frees the workers' resources meanwhile
                    return message
                case Failure(text, is_bad_input):
                    wait([fitted], timeout=10)  # rank 0 may still be committing a checkpoint
                    raise (InputError if is_bad_input else UnbrokenError)(text)
                case Restarting(cause):
                    training = False
                    report(Warned(cause))
                case _:
                    training = training or isinstance(message, Started)
                    report(message)
        if ended:
            reason = "more often than --max-failures allows"
            raise _resumable(f"The workers failed {reason}.\n{fitted.exception()}")
        if stop and not training:  # there is nothing to save, so do not wait for workers
            newest = newest_manifest(open_folder(job.location))
            return Outcome("stopped", newest.step if newest else 0, stop.reason, stop.signal)


def _resumable(text: str) -> UnbrokenError:
    return UnbrokenError(f"{text.strip()}\nThe run can be resumed from its last checkpoint.")
