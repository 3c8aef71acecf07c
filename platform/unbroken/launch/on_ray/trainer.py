"""One `TorchTrainer.fit` in the background. In a sweep, its workers stay for job after job."""

import contextlib
import dataclasses
import logging
import os
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, NamedTuple

from unbroken.launch.on_ray import private
from unbroken.launch.on_ray.capacity import Resources
from unbroken.launch.on_ray.connection import environment
from unbroken.launch.on_ray.placement import Placement
from unbroken.launch.on_ray.relay import WORKERS, start_relay
from unbroken.worker.job import Job, TrainingFunction

TEARDOWN_SECONDS = 15.0  # for Ray to free the workers
_RESIZE_SECONDS = 15.0  # how often an elastic run looks for new nodes
_POINTERS_KEPT = 20

# Ray reads these when `fit` starts. A value in the user's environment wins.
_TRAIN_ENVIRONMENT = {
    # Finishing and restarting wait for the next poll, but each poll takes CPU from every worker.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "1",
    "RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S": "1",
    # How long Ray waits for a placement before planning another, as it must after losing a node.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "15",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


def in_background(work: Callable[[], Any]) -> Future[Any]:
    """Run `work` in a thread, where Ray Train and Ray Tune install no signal handlers."""
    result: Future[Any] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:  # noqa: BLE001
            result.set_exception(error)

    threading.Thread(target=run, daemon=True, name="unbroken-ray").start()
    return result


class GroupRequest(NamedTuple):
    placement: Placement
    resources: Resources  # of each worker
    max_failures: int


class BackgroundTrainer:
    """Starts its workers with the first job. If it `keeps_workers`, they then wait for more."""

    def __init__(self, keeps_workers: bool) -> None:
        self.keeps_workers = keeps_workers
        self._running: contextlib.ExitStack | None = None

    def is_up_for(self, request: GroupRequest) -> bool:
        return bool(self._running) and not self.fitted.done() and request == self.request

    def submit(self, function: TrainingFunction, job: Job, request: GroupRequest) -> None:
        import ray.train.torch

        job = dataclasses.replace(job, recipe=job.recipe.portable())
        if not self.is_up_for(request):
            self.close(waits=True)
            logging.getLogger("ray.train").setLevel(logging.ERROR)  # its import sets a level
            self._running = stack = contextlib.ExitStack()
            variables = {key: os.environ.get(key, own) for key, own in _TRAIN_ENVIRONMENT.items()}
            stack.enter_context(environment(variables))
            scratch = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            self.request, self.relay = request, start_relay()
            stack.callback(ray.kill, self.relay)  # any worker that is left, or starts late, stops
            self.fitted: Future[Any] = in_background(self._build(function, job, scratch).fit)
        if self.keeps_workers:  # as bytes, or the relay would have to import the recipe
            ray.get(self.relay.order.remote(WORKERS, ray.cloudpickle.dumps(job)))

    def withdraw_job(self) -> None:
        """So that workers which Ray restarts while they wait do not take the last job again."""
        import ray

        ray.get(self.relay.order.remote(WORKERS, None))

    def close(self, waits: bool = False) -> None:
        running, self._running = self._running, None
        if running:
            running.close()
        if running and waits:
            wait([self.fitted], TEARDOWN_SECONDS)

    def _build(self, function: TrainingFunction, job: Job, ray_storage: str) -> Any:
        from ray.train.v2.api import config

        from unbroken.launch.on_ray.controller import GroupConfig, OnWorkerFailure, WritePointers
        from unbroken.launch.on_ray.worker import train_on_worker

        placement, resources, max_failures = self.request
        least, most = placement.workers
        relay, only_job = self.relay, None if self.keeps_workers else job
        private.start_autoscaling_coordinator()

        # A closure, since the dashboard shows train_loop_config and a URI may hold credentials.
        # Ray pickles the closure, so it must not refer to `self`.
        def train_loop_per_worker() -> None:
            train_on_worker(function, only_job, relay)

        return private.lean_torch_trainer()(
            train_loop_per_worker,
            torch_config=GroupConfig(str(Path.cwd())),
            scaling_config=config.ScalingConfig(
                num_workers=most if least == most else (least, most),
                use_gpu="GPU" in resources,
                resources_per_worker=resources,
                label_selector=placement.label_selector,
                elastic_resize_monitor_interval_s=_RESIZE_SECONDS,
            ),
            run_config=config.RunConfig(
                # Ray Train's own folder is new for each launch. A resume needs nothing from it.
                name=f"unbroken-{job.recipe.name}-{job.ticket}",
                storage_path=ray_storage,
                failure_config=config.FailureConfig(max_failures=max_failures),
                checkpoint_config=config.CheckpointConfig(num_to_keep=_POINTERS_KEPT),
                callbacks=[OnWorkerFailure(relay), WritePointers()],
            ),
        )
