"""The code that runs in each TorchTrainer worker. controller.py calls some functions by name."""

import contextlib
import logging
import pickle
import queue
import secrets
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
import ray.train
import ray.train.torch
import torch
import torch.distributed as dist
from ray.train import Checkpoint, CheckpointUploadMode
from ray.train.collective import broadcast_from_rank_zero

from unbroken.checkpointing.background import is_saving
from unbroken.determinism.randomness import CPU
from unbroken.errors import InputError, NoContactError, WorkerLostError, explain
from unbroken.launch.gpu_errors import explain_device_assert
from unbroken.launch.on_ray import private
from unbroken.launch.on_ray.controller import (
    GpuFailure,
    PermanentFailure,
    WindDown,
)
from unbroken.launch.on_ray.relay import WORKERS, Failure, RelayClient, process_stop_flag
from unbroken.launch.on_ray.shipping import (
    prepare_process,  # noqa: F401 (called by name)
    restoring_process_state,
)
from unbroken.launch.options import COLLECTIVE_TIMEOUT_SECONDS
from unbroken.monitoring.activity import Activity, ActivityClock
from unbroken.monitoring.events import PREEMPTED, REGROUPING, Event, Saved, Stepped, Stop, Validated
from unbroken.parallel import nccl
from unbroken.run.run import RunReader
from unbroken.worker.job import Job, TrainingFunction, Worker

_DEATH_NOTICE_SECONDS = 3.0  # how long Ray may take to learn that a process died
_PROGRESS_SECONDS = 10.0
_IDLE_SECONDS = 0.1
_LAST_REPORT_TIMEOUT_SECONDS = 5.0
_WIND_DOWN_SECONDS, _WIND_DOWN_SAVE_SECONDS = 120.0, 900.0


@dataclass
class _Training:
    """What the controller's calls need to know of this process's training thread."""

    worker: Worker | None = None  # while the training function runs
    has_failed: bool = False
    asked_to_end_at: float | None = None

    @contextlib.contextmanager
    def running(self, worker: Worker) -> Iterator[None]:
        self.worker = worker
        try:
            yield
        finally:
            self.worker = None


_training = _Training()


def prepare_for_nccl() -> bool:
    """Returns whether this worker can use NCCL."""
    nccl.leave_errors_to_us()
    return torch.cuda.is_available()


def rendezvous_file() -> str:
    return f"{private.session_folder()}/unbroken-meeting-{secrets.token_hex(8)}"


def join_process_group(backend: str, store_path: str, size: int, rank: int) -> None:
    store = dist.FileStore(store_path, size)
    timeout = timedelta(seconds=COLLECTIVE_TIMEOUT_SECONDS)
    store.set_timeout(timeout)  # init_process_group would leave the store's at five minutes
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def train_on_worker(function: TrainingFunction, job: Job | None, relay: Any) -> None:
    """Without a `job`, the worker takes one after another from the relay, while that lives."""
    _keep_rays_log_off_the_console()
    dashboard = _DashboardReporter()
    with dashboard.reporting():
        if job:
            _train(function, job, relay, dashboard)
            return
        for ordered in _ordered_jobs(relay):
            with restoring_process_state():
                _train(function, ordered, relay, dashboard)


def _ordered_jobs(relay: Any) -> Iterator[Job]:
    done = None
    with contextlib.suppress(ray.exceptions.RayError):
        while True:
            if (pickled := ray.get(relay.ordered.remote(WORKERS))) in (None, done):
                time.sleep(_IDLE_SECONDS)
            else:
                yield pickle.loads(done := pickled)


def _train(
    function: TrainingFunction, job: Job, relay: Any, dashboard: "_DashboardReporter"
) -> None:
    context = ray.train.get_context()
    rank, clock, run = context.get_world_rank(), ActivityClock(), RunReader(job.location)

    def watch() -> Stop | None:
        if nccl.has_failed():
            nccl.abort(clock)
        return PREEMPTED if private.has_preemption_notice() else None

    relay_client = RelayClient(relay, rank, watch, quiet=rank > 0, clock=clock)

    def report(event: Event) -> None:
        relay_client.send(event)
        dashboard.note(event, run)

    device = ray.train.torch.get_device() if ray.get_gpu_ids() else CPU
    size, node = context.get_world_size(), relay_client.node
    worker = Worker(rank, size, device, report, process_stop_flag, clock, node)
    with _training.running(worker), relay_client.open():
        try:
            outcome = function(job, worker)
        except (Exception, SystemExit) as error:  # noqa: BLE001
            _training.has_failed = True
            raise _for_the_controller(error, relay_client) from None
        if rank == 0:
            relay_client.send(outcome)


def _for_the_controller(error: BaseException, relay_client: RelayClient) -> BaseException:
    """The error to raise to the controller. If it is permanent, send its text to the driver."""
    if text := explain_device_assert(error):
        relay_client.send(Failure(text, is_bad_input=False))
    elif isinstance(error, torch.AcceleratorError):
        return GpuFailure(str(error).partition("\n")[0])
    elif isinstance(error, WorkerLostError):
        if isinstance(error, NoContactError):  # if another worker died, let Ray report that first
            time.sleep(_DEATH_NOTICE_SECONDS)
        return error
    else:
        relay_client.send(Failure(explain(error), isinstance(error, InputError)))
    return PermanentFailure()


def wind_down(is_broken: bool) -> WindDown:
    """The controller polls this before it ends the group, so that the last step can be saved.

    A whole group stops and saves. If it `is_broken`, the first or last rank saves alone.
    """
    process_stop_flag.request(REGROUPING)
    if not (worker := _training.worker):
        return WindDown.FAILED if _training.has_failed else WindDown.DONE
    clock, now = worker.clock, time.monotonic()
    if is_broken:
        nccl.abort(clock)
    _training.asked_to_end_at = _training.asked_to_end_at or now
    limit = _WIND_DOWN_SAVE_SECONDS if clock.activity is Activity.SAVE else _WIND_DOWN_SECONDS
    # In a sharded run, the last checkpoint may still lack this worker's shard.
    is_needed = not is_broken or worker.rank in (0, worker.world_size - 1) or is_saving()
    is_busy = is_needed and clock.step is not None and now - _training.asked_to_end_at < limit
    return WindDown.BUSY if is_busy else WindDown.DONE


def _keep_rays_log_off_the_console() -> None:
    """The console is echoed to the driver. Ray Train's log files still get everything."""
    rays_own = str(Path(ray.__file__).parent)  # by file, as not all its loggers have "ray" names
    for handler in (*logging.getLogger().handlers, *logging.getLogger("ray.train").handlers):
        if handler.name == "console":
            handler.addFilter(lambda record: not record.pathname.startswith(rays_own + "/"))


class _DashboardReporter:
    """Reports progress and committed checkpoints to Ray Train, for its dashboard.

    `ray.train.report` is a barrier that can block for seconds, so a thread on each worker calls it.
    Ray gets a pointer to each checkpoint, never the folder, which it must not prune or restore.
    """

    def __init__(self) -> None:
        self._metrics: dict[str, Any] = {}
        # Each checkpoint's step and URI. None marks the end.
        self._saved: queue.SimpleQueue[tuple[int, str] | None] = queue.SimpleQueue()

    def note(self, event: Event, run: RunReader) -> None:
        match event:
            case Stepped(step, loss):
                self._metrics = self._metrics | {"step": step, "loss": loss}
            case Validated(_, metrics):
                self._metrics = self._metrics | metrics
            case Saved(step):
                self._saved.put((step, run.folder.show(run.checkpoints.path(step))))

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        thread = threading.Thread(target=self._keep_reporting, daemon=True, name="unbroken-report")
        thread.start()
        yield
        self._saved.put(None)
        thread.join(_LAST_REPORT_TIMEOUT_SECONDS)

    def _keep_reporting(self) -> None:
        context = ray.train.get_context()
        is_rank_0 = context.get_world_rank() == 0
        pointers = Path(context.get_storage().experiment_fs_path)
        with contextlib.suppress(ray.exceptions.RayError):  # the group is being torn down
            while (metrics := broadcast_from_rank_zero(is_rank_0 and self._next())) is not None:
                name = metrics.get("checkpoint_name")
                ray.train.report(
                    metrics,
                    Checkpoint(str(pointers / name)) if name and is_rank_0 else None,
                    checkpoint_dir_name=name,
                    checkpoint_upload_mode=CheckpointUploadMode.NO_UPLOAD,
                )

    def _next(self) -> dict[str, Any] | None:
        """The next report, or None at the end. Of several waiting saves, only the newest counts."""
        try:
            steps = [self._saved.get(timeout=_PROGRESS_SECONDS)]
        except queue.Empty:
            return self._metrics
        steps += [self._saved.get() for _ in range(self._saved.qsize())]
        if steps[0] is None:
            return None
        if steps[-1] is None:
            self._saved.put(steps.pop())  # report this save first, and end on the next call
        step, uri = list(filter(None, steps))[-1]
        # A restart may save a step again, and Ray deletes a checkpoint whose name it sees twice.
        name = f"step-{step:08d}-{secrets.token_hex(2)}"
        return self._metrics | {"checkpoint_name": name, "checkpoint_uri": uri}
