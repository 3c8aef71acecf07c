"""The code that runs in Ray Train's controller, which starts and restarts the workers.

Nothing here may import torch: no worker starts until the controller has finished its imports.
"""

import contextlib
import enum
import json
import time
from collections import Counter
from collections.abc import Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.train import Checkpoint, UserCallback
from ray.train.backend import Backend, BackendConfig

from unbroken.errors import NoContactError, WorkerLostError
from unbroken.launch.on_ray import private
from unbroken.launch.on_ray.relay import Failure, Restarting
from unbroken.launch.options import COLLECTIVE_TIMEOUT_SECONDS
from unbroken.runtime.imports import import_quickly

_ANSWER_SECONDS = 15.0
_WIND_DOWN_POLL_SECONDS = 0.05


class WindDown(enum.Enum):
    BUSY = enum.auto()  # it may yet save something
    DONE = enum.auto()
    FAILED = enum.auto()


class PermanentFailure(Exception):
    """Tells the controller not to restart the workers. The driver has the details already."""


class GpuFailure(Exception):
    """Tells the controller to restart the workers, as this process cannot use its GPU again."""


class FailureHistory:
    """Decides whether to restart the workers after a failure.

    Training is deterministic, so a failure that repeats at the same step would repeat forever.
    """

    def __init__(self) -> None:
        self._counts: Counter[tuple[type, int | None]] = Counter()
        self._dead_nodes: Set[str] = frozenset()
        self._has_trained = False

    def judge(
        self, errors: Mapping[int, Exception], step: int | None, dead_nodes: Set[str]
    ) -> Restarting | Failure:
        """`errors` are by rank. `step` is the last step that the workers reported, if any."""
        # A worker that only lost contact is not the cause, if another has an error of its own.
        rank = min(errors, key=lambda rank: isinstance(errors[rank], WorkerLostError))
        error = errors[rank]
        limit = 2  # give up at this many failures of one kind at one step
        if isinstance(error, WorkerLostError):
            cause = f"Worker {rank}: {error}"
        elif isinstance(error, GpuFailure):
            cause = f"The GPU of worker {rank} failed: {error}"
        else:
            cause = f"Worker {rank} died. It was killed, ran out of memory, or lost its node."
            limit = 3  # a killed worker's last steps go unreported, so two deaths can look alike

        if step is not None:  # the workers did start, so forget earlier failures to start
            self._has_trained = True
            self._counts -= Counter({k: n for k, n in self._counts.items() if k[1] is None})
        if dead_nodes - self._dead_nodes:  # a newly lost node explains this or the last failure
            self._counts.clear()
            self._dead_nodes = dead_nodes
        elif isinstance(error, NoContactError) and not self._has_trained:
            limit = 1  # the workers never reached each other, so the network is misconfigured
        self._counts[type(error), step] += 1
        if self._counts[type(error), step] < limit:
            return Restarting(cause)
        if limit > 1:
            where = "before training began" if step is None else f"after step {step}"
            cause += f"\nThis has happened {limit} times {where}, so the workers are not restarted."
        return Failure(cause, is_bad_input=False)


class OnWorkerFailure(UserCallback):
    def __init__(self, relay: Any) -> None:
        self._relay = relay
        self._history = FailureHistory()

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        if not any(isinstance(error, PermanentFailure) for error in worker_exceptions.values()):
            step = ray.get(self._relay.take_last_step.remote())
            dead_nodes = {node["NodeID"] for node in ray.nodes() if not node["Alive"]}
            verdict = self._history.judge(worker_exceptions, step, dead_nodes)
            ray.get(self._relay.post.remote(0, [verdict]))
            if isinstance(verdict, Restarting):
                return
        raise PermanentFailure  # Ray does not retry an error of its controller


class WritePointers(UserCallback):
    """Writes the folder that Ray Train takes for a reported checkpoint. It holds only a URI."""

    def after_report(
        self, run_context: Any, metrics: list[dict[str, Any]], checkpoint: Checkpoint | None
    ) -> None:
        if checkpoint:
            with contextlib.suppress(OSError):  # only Ray's dashboard uses the pointer
                Path(checkpoint.path).mkdir(exist_ok=True)
                pointer = json.dumps({"uri": metrics[0]["checkpoint_uri"]})
                Path(checkpoint.path, "pointer.json").write_text(pointer)


@dataclass
class GroupConfig(BackendConfig):
    """Replaces Ray's TorchConfig, which would import torch in the controller."""

    working_directory: str
    backend: str | None = None  # TorchTrainer fills this in, but `on_start` asks the workers

    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend

    @property
    def framework(self) -> Any:
        return private.torch_framework()


class _Backend(Backend):
    """Ray's torch backend, except that workers on one machine rendezvous through a file.

    torch's usual TCPStore listens on every interface and looks up its clients in DNS.
    """

    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute(_on_worker, "prepare_process", backend_config.working_directory)
        size = len(worker_group)
        if size == 1:
            return
        on_gpus = worker_group.get_resources_per_worker().get("GPU", 0) > 0
        # If a worker cannot use its GPU, gloo lets it start and say why. NCCL would fail first.
        use_nccl = on_gpus and all(worker_group.execute(_on_worker, "prepare_for_nccl"))
        backend = "nccl" if use_nccl else "gloo"
        if len({worker.metadata.node_id for worker in worker_group.get_workers()}) > 1:
            from ray.train.torch import TorchConfig

            config = TorchConfig(backend, timeout_s=COLLECTIVE_TIMEOUT_SECONDS)
            config.backend_cls().on_start(worker_group, config)
            return
        store_path = worker_group.execute_single(0, _on_worker, "rendezvous_file")
        join = (_on_worker, "join_process_group", backend, store_path, size)
        ray.get([worker_group.execute_single_async(rank, *join, rank) for rank in range(size)])

    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        """Ray would end the workers at once, and lose the steps since the last save."""
        remaining, is_broken = list(worker_group.get_workers()), False
        while remaining:
            calls = [
                worker.execute_async(_on_worker, "wind_down", is_broken) for worker in remaining
            ]
            ray.wait(calls, num_returns=len(calls), timeout=_ANSWER_SECONDS)
            answers = list(zip(remaining, map(_answer_of, calls), strict=True))
            is_broken |= any(answer is WindDown.FAILED for _, answer in answers)
            remaining = [worker for worker, answer in answers if answer is WindDown.BUSY]
            if is_broken and remaining:
                for worker in (worker for worker, answer in answers if answer is not WindDown.BUSY):
                    ray.kill(worker.actor)  # or a survivor might go on waiting for it in gloo
            time.sleep(_WIND_DOWN_POLL_SECONDS if remaining else 0)


def _answer_of(call: Any) -> WindDown:
    try:
        return WindDown(ray.get(call, timeout=0))
    except ray.exceptions.RayError:  # it is dead, or does not answer
        return WindDown.FAILED


def _on_worker(function: str, *arguments: Any) -> Any:
    """Call a function of worker.py by name, as the controller must not import that module."""
    return getattr(import_quickly(f"{__package__}.worker"), function)(*arguments)
