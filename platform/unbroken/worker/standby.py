"""The last rank's copy of what rank 0 has yet to store, so that it can take rank 0's place.

Ranks are numbered node by node, so on several nodes these two are never lost with the same one.
"""

import collections
import time
from collections.abc import Callable, Mapping
from typing import Any

from unbroken.checkpointing.frozen import FrozenWeights
from unbroken.checkpointing.manifest import Manifest
from unbroken.checkpointing.staging import Staging
from unbroken.run.attempts import Attempt, attempt_numbers
from unbroken.run.log_format import Row
from unbroken.run.run import RunReader
from unbroken.samples import Samples
from unbroken.training.details import changing_details
from unbroken.training.state import State
from unbroken.worker.run_writer import RunWriter, Stopwatch, Stored

# For rank 0 to say that it lives. If it is later than this, it is replaced, which does no harm.
_DISK_SECONDS, _BUCKET_SECONDS = 0.3, 3.0


class Standby:
    """Is told all that the RunWriter is told, and writes nothing until `take_over`."""

    def __init__(
        self,
        run: RunReader,
        state: State,
        frozen: FrozenWeights,
        resumed: Manifest | None,
        attempt: int,
        become_writer: Callable[[Manifest | None, Attempt], RunWriter],
    ) -> None:
        self._run, self._state, self._frozen = run, state, frozen
        self._attempt, self._become_writer = attempt, become_writer
        self.elapsed = Stopwatch(resumed)
        self._committed = resumed.step if resumed else -1
        self._backlog: collections.deque[tuple[int, Row | Samples]] = collections.deque()
        # The save that rank 0 began last. It may be a best or a kept one, which no later one is.
        self._staging = Staging()
        self._last_save: tuple[int, Mapping[str, Any], dict[str, Any]] | None = None

    def record(self, row: Row) -> None:
        self._backlog.append((row["step"], row))

    def record_preview(self, step: int, samples: Samples) -> None:
        self._backlog.append((step, samples))

    def forget(self, stored: Stored) -> None:
        self._frozen.adopt(stored.frozen)
        self._committed = max(self._committed, stored.step)
        while self._backlog and self._backlog[0][0] < self._committed:
            self._backlog.popleft()

    def save(self, metrics: Mapping[str, float], is_logged: bool) -> None:
        parts = self._staging.copy(self._frozen.left_out_of(self._state.state_dict()))
        changing = changing_details(self._state, is_logged, self.elapsed(), metrics)
        self._last_save = self._state.step, parts, changing

    def take_over(self) -> RunWriter | None:
        """A RunWriter that has stored the backlog, or None if there is no need for one."""
        run = self._run
        time.sleep(_DISK_SECONDS if run.folder.moves_atomically else _BUCKET_SECONDS)
        attempt, newest = run.last_attempt(), run.checkpoints.newest_manifest()
        is_current = max(attempt_numbers(run.folder), default=0) == self._attempt
        if not is_current or attempt.is_rescuing or attempt.status not in (None, "failed"):
            return None
        if (newest.step if newest else -1) < self._committed:  # the backlog would leave a gap
            return None
        writer = self._become_writer(newest, attempt)
        for step, entry in self._backlog:
            if step <= writer.logged_until:
                continue
            if isinstance(entry, dict):
                writer.record(entry)
            else:
                writer.record_preview(step, entry)
        if self._last_save:
            writer.start_save(*self._last_save)
        writer.elapsed = self.elapsed
        return writer
