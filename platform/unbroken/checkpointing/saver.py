"""Saving behind the training loop's back, one checkpoint at a time."""

import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from unbroken.checkpointing.retention import Retention
from unbroken.checkpointing.staging import Staging
from unbroken.checkpointing.store import Store
from unbroken.errors import UnbrokenError
from unbroken.events import Report, Saved, Warned

# Seconds before each further try. When they run out, so many failures in a row end the run.
RETRY_WAITS = (2.0, 10.0, 30.0, 60.0)
_HURRIED_WAIT = 0.5


class Saver:
    def __init__(
        self,
        store: Store,
        retention: Retention,
        report: Report,
        before_commit: Callable[[int, Mapping[str, Any]], None] = lambda step, parts: None,
    ) -> None:
        self._store = store
        self._retention = retention
        self._report = report
        self._before_commit = before_commit
        self._staging = Staging()
        self._thread: threading.Thread | None = None
        self._nudge = threading.Event()  # ends the wait between tries
        self._replaced = False
        self._failures = 0
        self._fatal: Exception | None = None

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def save(
        self, step: int, parts: Mapping[str, Any], score: float | None, details: dict[str, Any]
    ) -> None:
        """Copy `parts` and return. Waits for the save before, unless that one keeps failing."""
        self._settle(replace=True)
        arguments = (step, self._staging.copy(parts), score, details)
        self._thread = threading.Thread(target=self._write, args=arguments, name="unbroken-saver")
        self._thread.start()

    def check(self) -> None:
        """Raise if saving has been given up."""
        if self._fatal:
            raise self._fatal

    def wait(self) -> None:
        """Return once the last save is committed, or raise."""
        self._settle(replace=False)

    def _settle(self, replace: bool) -> None:
        if self._thread:
            self._replaced = replace
            self._nudge.set()
            self._thread.join()
            self._nudge.clear()
            self._replaced = False
        self.check()

    def _write(
        self, step: int, parts: Mapping[str, Any], score: float | None, details: dict[str, Any]
    ) -> None:
        try:
            while not self._try(step, parts, score, details):
                nudged = self._nudge.wait(RETRY_WAITS[self._failures - 1])
                if self._replaced:
                    self._report(Warned(f"Step {step} was not saved. A newer one takes its place."))
                    return
                if nudged:
                    time.sleep(_HURRIED_WAIT)
        except Exception as error:  # noqa: BLE001 (raised again by `check`, on the training thread)
            self._fatal = error

    def _try(
        self, step: int, parts: Mapping[str, Any], score: float | None, details: dict[str, Any]
    ) -> bool:
        try:
            self._before_commit(step, parts)
            self._store.commit(step, parts, score, details)
        except OSError as error:
            self._failures += 1
            if self._failures > len(RETRY_WAITS):
                raise UnbrokenError(
                    f"Saving failed {self._failures} times in a row, last at step {step}: {error}. "
                    "Earlier checkpoints are intact. Mend the storage, then resume."
                ) from error
            self._report(Warned(f"Could not save step {step}: {error}. Will try again."))
            return False
        self._failures = 0
        self._report(Saved(step))
        try:
            self._store.prune(self._retention)
        except OSError as error:
            self._report(Warned(f"Could not delete an old checkpoint: {error}."))
        return True
