"""Saving checkpoints on a background thread, one at a time, with retries."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from unbroken.checkpointing.staging import Staging
from unbroken.checkpointing.writer import CheckpointWriter, Retention
from unbroken.errors import IncompleteSaveError, UnbrokenError
from unbroken.monitoring.events import EventSink, Saved, Warned

# Seconds before each retry. If the last retry fails too, the run ends.
RETRY_WAITS = (2.0, 10.0, 30.0, 60.0)
_HURRIED_WAIT = 0.5  # between retries while training waits for the save
_THREAD = "saver"


def is_saving() -> bool:
    """Whether this process has a save under way."""
    return any(thread.name == _THREAD for thread in threading.enumerate())


class BackgroundWriter:
    """Writes a copy of the state on a thread, and tries again while storage fails."""

    def __init__(self, report: EventSink, subject: str = "step") -> None:
        """`subject` stands before the step's number in messages."""
        self._report, self._subject = report, subject
        self._staging = Staging()
        self._thread: threading.Thread | None = None
        self._wake = threading.Event()  # ends the wait between tries
        self._replaced = False
        self._failures = 0
        self._fatal: Exception | None = None
        self.committed = -1  # the step of the latest save that succeeded

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(
        self,
        step: int,
        parts: Mapping[str, Any],
        write: Callable[[Mapping[str, Any]], object],
        then: Callable[[], None] = lambda: None,
    ) -> None:
        """Copy `parts` and return. `write` gets the copy, and `then` follows however that ends."""
        self.end_previous_save()
        attempt = functools.partial(write, self._staging.copy(parts))
        self._thread = threading.Thread(target=self._run, args=(step, attempt, then), name=_THREAD)
        self._thread.start()

    def amend(self, step: int, write: Callable[[], object]) -> None:
        """Call `write` once the save of `step` is committed, and return now. It may fail."""
        saving = self._thread

        def run() -> None:
            if saving:
                saving.join()
            if self.committed == step:
                with contextlib.suppress(OSError, UnbrokenError):
                    write()

        self._thread = threading.Thread(target=run, name=_THREAD)
        self._thread.start()

    def end_previous_save(self) -> None:
        """Wait for the previous save. One that is failing is given up, as another is to follow."""
        self._join(replace=True)

    def check(self) -> None:
        """Raise if saving has been given up."""
        if self._fatal:
            raise self._fatal

    def wait(self) -> None:
        """Return once the last save is committed, or raise."""
        self._join(replace=False)

    def _join(self, replace: bool) -> None:
        if self._thread:
            self._replaced = replace
            self._wake.set()
            self._thread.join()
            self._wake.clear()
            self._replaced = False
        self.check()

    def _run(self, step: int, write: Callable[[], object], then: Callable[[], None]) -> None:
        try:
            self._keep_trying(step, write)
        except IncompleteSaveError as error:
            self._report(Warned(f"Step {step} was not saved: {error}."))
        except Exception as error:  # noqa: BLE001 (raised again by `check`, on the training thread)
            self._fatal = error
        try:
            then()
        except Exception as error:  # noqa: BLE001
            self._fatal = self._fatal or error

    def _keep_trying(self, step: int, write: Callable[[], object]) -> None:
        while not self._try(step, write):
            woken = self._wake.wait(RETRY_WAITS[self._failures - 1])
            if self._replaced:
                what = f"{self._subject.capitalize()} {step}"
                self._report(Warned(f"{what} was not saved. A newer one takes its place."))
                return
            if woken:
                time.sleep(_HURRIED_WAIT)

    def _try(self, step: int, write: Callable[[], object]) -> bool:
        what = f"{self._subject} {step}"
        try:
            write()
        except OSError as error:
            self._failures += 1
            if self._failures > len(RETRY_WAITS):
                raise UnbrokenError(
                    f"Saving failed {self._failures} times in a row, last at {what}: {error}. "
                    "Earlier checkpoints are intact. Mend the storage, then resume."
                ) from error
            self._report(Warned(f"Could not save {what}: {error}. Will try again."))
            return False
        self._failures, self.committed = 0, step
        return True


class AsyncCheckpointWriter(BackgroundWriter):
    """Commits whole checkpoints, and prunes old ones."""

    def __init__(self, writer: CheckpointWriter, retention: Retention, report: EventSink) -> None:
        super().__init__(report)
        self._writer, self._retention = writer, retention

    def save(self, step: int, parts: Mapping[str, Any], score: float | None = None) -> None:
        """Copy `parts` and return."""
        commit = functools.partial(self._writer.commit, step, score=score)
        self.start(step, parts, commit, functools.partial(self.prune_if_committed, step))

    def prune_if_committed(self, step: int) -> None:
        if self.committed != step:
            return
        self._report(Saved(step))
        try:
            self._writer.prune(self._retention)
        except OSError as error:
            self._report(Warned(f"Could not delete an old checkpoint: {error}."))
