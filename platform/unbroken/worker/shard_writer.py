"""What each worker but rank 0 writes in a sharded run: its share of checkpoints and snapshots."""

import contextlib
from collections.abc import Mapping
from typing import Any, Self

from unbroken.checkpointing.background import BackgroundWriter
from unbroken.checkpointing.joint_save import JointSave
from unbroken.checkpointing.manifest import Manifest
from unbroken.errors import UnbrokenError
from unbroken.monitoring.events import EventSink
from unbroken.run.run import RunReader
from unbroken.training.state import State
from unbroken.worker.cadence import Cadence
from unbroken.worker.run_writer import snapshot_of


class ShardWriter:
    def __init__(
        self, run: RunReader, state: State, rank: int, resumed: Manifest | None, report: EventSink
    ) -> None:
        self._run, self._settings, self._cadence = (
            run,
            state.setup.settings,
            Cadence.of(state.setup),
        )
        self._background = BackgroundWriter(report, f"worker {rank}'s shard of step")
        self._resumed_step = resumed.step if resumed else -1
        self._latest = -1
        self.check = self._background.check

    def save(self, step: int, parts: Mapping[str, Any], joint: JointSave) -> None:
        """Copy `parts` and return."""
        run = self._run

        def write(staged: Mapping[str, Any]) -> None:
            if self._cadence.snapshots(step):
                snapshot = snapshot_of(staged, self._settings)
                joint.contribute(run.folder, run.snapshots.path(step), snapshot)
            if step != self._resumed_step:  # of that checkpoint, only the manifest changes
                joint.contribute(run.folder, run.checkpoints.path(step), staged)

        self._background.start(step, parts, write)
        self._latest = step

    def finish(self, is_last: bool) -> bool:
        """Wait for the latest save, and say whether it is written. Only the last one has to be."""
        (self._background.wait if is_last else self._background.end_previous_save)()
        return self._background.committed == self._latest

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """After a failure elsewhere, the save that is under way may still be committed."""
        with contextlib.suppress(UnbrokenError):
            self._background.wait()
