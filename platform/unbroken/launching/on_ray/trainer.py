"""The TorchTrainer that runs a job."""

import contextlib
import dataclasses
import secrets
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray.train import UserCallback
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.v2.api.config import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig

from unbroken.errors import WorkerLostError
from unbroken.launching.on_ray.capacity import Resources
from unbroken.launching.on_ray.dashboard import WritePointers
from unbroken.launching.on_ray.link import prepare_process
from unbroken.launching.on_ray.relay import Restarting
from unbroken.launching.on_ray.worker import (
    WIND_DOWN_SECONDS,
    PermanentFailure,
    train_on_worker,
    wind_down,
)
from unbroken.launching.request import Workers
from unbroken.training.job import Job

# Ray reads these when `fit` starts.
TRAIN_ENVIRONMENT = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",
    "RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S": "1",
    # How long a placement may wait before it is planned anew, as it must be after a node is lost.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "15",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}
_RESIZE_SECONDS = 15.0  # how often an elastic run looks for new nodes
_POINTERS_KEPT = 20
_AFTER_A_DEATH_SECONDS = 15.0
# The others wait this long for rank 0's previews and metrics. Ray notices dead workers by itself.
_COLLECTIVE_SECONDS = 4 * 3600


def build_trainer(
    job: Job,
    relay: Any,
    workers: Workers,
    resources: Resources,
    max_failures: int,
    ray_storage: str,
) -> TorchTrainer:
    job = dataclasses.replace(job, recipe=job.recipe.portable())

    # A closure, since train_loop_config is shown on the dashboard and a URI may hold credentials.
    def train_loop_per_worker() -> None:
        train_on_worker(job, relay)

    return TorchTrainer(
        train_loop_per_worker,
        torch_config=_Config(timeout_s=_COLLECTIVE_SECONDS, working_directory=str(Path.cwd())),
        scaling_config=ScalingConfig(
            num_workers=workers.most if workers.least == workers.most else (*workers,),
            use_gpu="GPU" in resources,
            resources_per_worker=resources,
            elastic_resize_monitor_interval_s=_RESIZE_SECONDS,
        ),
        run_config=RunConfig(  # type: ignore[arg-type]
            # Ray's index is new for each launch and holds nothing that a resume needs.
            name=f"unbroken-{job.recipe.name}-{job.launch}",
            storage_path=ray_storage,
            failure_config=FailureConfig(max_failures=max_failures),
            checkpoint_config=CheckpointConfig(num_to_keep=_POINTERS_KEPT),
            callbacks=[_OnWorkerFailure(relay), WritePointers()],
        ),
    )


class _OnWorkerFailure(UserCallback):
    def __init__(self, relay: Any) -> None:
        self._relay = relay

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        errors = worker_exceptions.values()
        if any(isinstance(error, PermanentFailure) for error in errors):
            raise PermanentFailure  # Ray does not retry an error of its controller
        # Those that only lost contact are not the cause.
        rank = min(
            worker_exceptions, key=lambda r: isinstance(worker_exceptions[r], WorkerLostError)
        )
        error = worker_exceptions[rank]
        if isinstance(error, WorkerLostError):
            cause = "The workers lost contact with each other."
        elif isinstance(error, torch.AcceleratorError):
            cause = f"The GPU of worker {rank} failed: {str(error).splitlines()[0]}"
        else:
            cause = f"Worker {rank} died. It was killed, ran out of memory, or lost its node."
        ray.get(self._relay.post.remote(rank, [Restarting(cause)]))


@dataclass
class _Config(TorchConfig):
    working_directory: str = ""

    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend


class _Backend(Backend):
    """Ray's torch backend, except that workers on one machine meet through a file.

    torch's usual meeting place listens on every interface and asks DNS about its clients.
    """

    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute(prepare_process, backend_config.working_directory)
        size = len(worker_group)
        if size == 1:
            return
        on_gpus = worker_group.get_resources_per_worker().get("GPU", 0) > 0
        backend = "nccl" if on_gpus and all(worker_group.execute(_has_cuda)) else "gloo"
        if len({worker.metadata.node_id for worker in worker_group.get_workers()}) > 1:
            config = TorchConfig(backend, timeout_s=backend_config.timeout_s)
            config.backend_cls().on_start(worker_group, config)
            return
        meeting = worker_group.execute_single(0, _meeting_file)
        join = (_join, backend, meeting, size, backend_config.timeout_s)
        ray.get([worker_group.execute_single_async(rank, *join, rank) for rank in range(size)])

    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        # Ray would end the workers at once, and a resize would lose the steps since the last save.
        calls = worker_group.execute_async(wind_down)
        done, _ = ray.wait(calls, num_returns=len(calls), timeout=_AFTER_A_DEATH_SECONDS)
        # If one is dead, the rest may be stuck in a collective, and are not worth the long wait.
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(done)
            ray.wait(calls, num_returns=len(calls), timeout=WIND_DOWN_SECONDS)


def _has_cuda() -> bool:
    return torch.cuda.is_available()


def _meeting_file() -> str:
    session = ray.get_runtime_context().worker.node.get_session_dir_path()
    return f"{session}/unbroken-meeting-{secrets.token_hex(8)}"


def _join(backend: str, meeting: str, size: int, timeout_s: int, rank: int) -> None:
    store, timeout = dist.FileStore(meeting, size), timedelta(seconds=timeout_s)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
