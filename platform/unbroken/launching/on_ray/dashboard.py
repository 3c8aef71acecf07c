"""Reporting progress and committed checkpoints to Ray Train, for its dashboard.

`ray.train.report` is a barrier that can block for seconds, so a thread on each worker calls it.
Ray is given a pointer to each checkpoint, never the folder: it must not prune or restore ours.
"""

import contextlib
import queue
import secrets
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray.train
from ray.train import Checkpoint, CheckpointUploadMode
from ray.train.collective import broadcast_from_rank_zero

from unbroken.checkpointing.shelf import path_of
from unbroken.events import Event, Saved, Stepped, Validated
from unbroken.storage.folder import Folder

_PROGRESS_SECONDS = 10.0
_LAST_REPORT_PATIENCE = 5.0


class Dashboard:
    def __init__(self, run_folder: Folder) -> None:
        self._folder = run_folder
        self._metrics: dict[str, Any] = {}
        self._saved: queue.SimpleQueue[int | None] = queue.SimpleQueue()

    def note(self, event: Event) -> None:
        match event:
            case Stepped(step, loss):
                self._metrics = self._metrics | {"step": step, "loss": loss}
            case Validated(_, metrics):
                self._metrics = self._metrics | metrics
            case Saved(step):
                self._saved.put(step)

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        thread = threading.Thread(target=self._keep_reporting, daemon=True, name="unbroken-report")
        thread.start()
        yield
        self._saved.put(None)
        thread.join(_LAST_REPORT_PATIENCE)

    def _keep_reporting(self) -> None:
        context = ray.train.get_context()
        is_first = context.get_world_rank() == 0
        pointers = Path(context.get_storage().experiment_fs_path)
        with contextlib.suppress(ray.exceptions.RayError):  # the group is being torn down
            while (metrics := broadcast_from_rank_zero(is_first and self._next())) is not None:
                name = metrics.get("checkpoint_name")
                ray.train.report(
                    metrics,
                    Checkpoint(str(pointers / name)) if name and is_first else None,
                    checkpoint_dir_name=name,
                    checkpoint_upload_mode=CheckpointUploadMode.NO_UPLOAD,
                )

    def _next(self) -> dict[str, Any] | None:
        """What to report next, or None at the end. If saves outrun reports, only the newest."""
        try:
            steps = [self._saved.get(timeout=_PROGRESS_SECONDS)]
        except queue.Empty:
            return self._metrics
        steps += [self._saved.get() for _ in range(self._saved.qsize())]
        if steps[0] is None:
            return None
        if steps[-1] is None:
            self._saved.put(steps.pop())
        step = max(step for step in steps if step is not None)
        name = f"step-{step:08d}-{secrets.token_hex(2)}"  # Ray deletes a name that comes twice
        uri = self._folder.show(path_of(step))
        return self._metrics | {"checkpoint_name": name, "checkpoint_uri": uri}
