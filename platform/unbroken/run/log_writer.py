"""Writing the logs and previews. They are queued in memory, and a thread flushes them.

A slow or failing store therefore never holds up a step, and nothing is dropped while it fails.
"""

import collections
import contextlib
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import xxhash

from unbroken.checkpointing.commit import Guard
from unbroken.monitoring.events import EventSink, Warned
from unbroken.run import log_format, tensorboard
from unbroken.run.claims import OWNER
from unbroken.run.event_files import EventFiles
from unbroken.run.layout import ATTEMPTS, CODE, DAMAGED, LOG, SAMPLES, TRAIN_LOG
from unbroken.run.log_format import Row
from unbroken.run.log_reader import read_logged_step
from unbroken.run.previews import preview_stem, stored_previews
from unbroken.run.rewind import rewind_logs
from unbroken.run.run import RunReader
from unbroken.samples import Samples
from unbroken.storage.folder import Folder, Log

_DISK_FLUSH_SECONDS = 1.0
_OBJECT_FLUSH_SECONDS = 60.0  # each flush makes an object
# The logs' checksums at the last clean stop. If they still match, a resume need not parse the logs.
_RECEIPT = f"{OWNER}/logs"


@dataclass
class _Stream:
    log: Log
    size: int = 0
    unwritten: bytearray = field(default_factory=bytearray)
    checksum: xxhash.xxh3_128 = field(default_factory=xxhash.xxh3_128)  # of the first `size` bytes

    @classmethod
    def after_stored(cls, log: Log) -> "_Stream":
        stream = cls(log)
        for block in log.blocks():
            stream.size += len(block)
            stream.checksum.update(block)
        return stream

    def add(self, data: bytes, step: int = 0) -> None:
        self.unwritten += data

    def write(self) -> None:
        if data := bytes(self.unwritten):
            self.log.append(self.size, data)
            self.size += len(data)
            self.checksum.update(data)
            self.unwritten.clear()

    def sync(self) -> None:
        self.log.sync()

    def compact(self) -> None:
        self.log.compact()


class LogWriter:
    def __init__(
        self,
        folder: Folder,
        guard: Guard,
        report: EventSink,
        attempt: int,
        last_step: int,
        after_flush: Callable[[], None] = lambda: None,
    ) -> None:
        """Rewind to `last_step`, so that each row appears once, and start flushing.

        `after_flush` is for other writes that must not hold up a step. It runs on the thread.
        """
        self._folder = folder
        self._guard = guard
        self._report = report
        self._attempt = attempt
        self._is_whole = True
        for name in (LOG, TRAIN_LOG) if folder.moves_atomically else ():
            with guard():
                folder.log(name).compact()  # if it was copied from a bucket
        if not self._are_as_left(last_step):
            self._is_whole = rewind_logs(RunReader(folder), guard, report, attempt, last_step)
            self._open_logs()
        with guard():
            for step, paths in stored_previews(folder).items():
                for path in paths if step > last_step else ():
                    folder.delete(path)
            for name in ("", ATTEMPTS, CODE, DAMAGED, SAMPLES):
                folder.clear_unfinished(name)
        if self._csv.size == 0:
            self._csv.add(log_format.CSV_HEADER)
        self._tensorboard: _Stream | EventFiles = (
            _Stream(folder.log(tensorboard.file_of(attempt)))
            if folder.moves_atomically
            else EventFiles(folder, attempt)
        )
        self._tensorboard.add(tensorboard.opening(last_step + 1))
        self._streams = (self._json, self._csv, self._tensorboard)
        self._files: dict[str, bytes] = {}
        self._queue: collections.deque[tuple[Row, Samples | None]] = collections.deque()
        self._flushing = threading.Lock()
        self._closing = threading.Event()
        self._fatal: Exception | None = None
        self._thread = threading.Thread(
            target=self._keep_flushing, args=[after_flush], daemon=True, name="unbroken-log"
        )
        self._thread.start()

    def _open_logs(self) -> None:
        self._json = _Stream.after_stored(self._folder.log(LOG).claim())
        self._csv = _Stream.after_stored(self._folder.log(TRAIN_LOG).claim())

    def _receipt(self, attempt: int) -> bytes:
        checksums = (stream.checksum.hexdigest() for stream in (self._json, self._csv))
        return " ".join([str(attempt), *checksums]).encode()

    def _are_as_left(self, last_step: int) -> bool:
        """Whether the logs are unchanged since a clean stop at `last_step`."""
        receipt = self._folder.read_if_present(_RECEIPT) or b""
        if not receipt.startswith(b"%d " % (self._attempt - 1)):
            return False
        self._open_logs()
        is_same = receipt == self._receipt(self._attempt - 1)
        has_strays = self._json.log.stranded() or self._csv.log.stranded()
        return is_same and not has_strays and read_logged_step(self._folder) <= last_step

    def record(self, row: Row) -> None:
        self._queue.append((row, None))

    def record_settings(self, settings: Mapping[str, Any]) -> None:
        with self._flushing:
            self._tensorboard.add(tensorboard.hyperparameters(settings))

    def record_preview(self, step: int, samples: Samples) -> None:
        self._queue.append(({"event": "preview", "step": step}, samples))

    def check(self) -> None:
        """Raise if flushing has been given up."""
        if self._fatal:
            raise self._fatal

    def sync(self) -> None:
        """Make all that is recorded durable. A checkpoint must never be ahead of the logs."""
        self._flush()
        for stream in self._streams:
            stream.sync()

    def stop(self) -> None:
        """Stop flushing, with all that is recorded durable."""
        self._closing.set()
        self._thread.join()
        self.check()
        self.sync()

    def close(self) -> None:
        """Stop, and leave plain files. In a bucket, that uploads the logs once more."""
        self.stop()
        for stream in self._streams:
            with self._guard():
                stream.compact()
        if self._is_whole:
            with contextlib.suppress(OSError), self._guard():  # it only saves time
                self._folder.write(_RECEIPT, self._receipt(self._attempt))

    def _keep_flushing(self, after_flush: Callable[[], None]) -> None:
        interval = _DISK_FLUSH_SECONDS if self._folder.moves_atomically else _OBJECT_FLUSH_SECONDS
        failing = False
        while not self._closing.wait(interval):
            try:
                self._flush()
                after_flush()
                failing = False
            except OSError as error:
                if not failing:
                    self._report(Warned(f"Could not write the logs: {error}. Will try again."))
                failing = True
            except Exception as error:  # noqa: BLE001 (raised again by `check`)
                self._fatal = error
                return

    def _flush(self) -> None:
        with self._flushing:
            self._encode_queue()
            with self._guard():
                for name in list(self._files):
                    self._folder.write(name, self._files[name])
                    del self._files[name]
                for stream in self._streams:
                    stream.write()

    def _encode_queue(self) -> None:
        queued = self._queue.copy()
        previews = [self._encode_preview(row, each) if each else b"" for row, each in queued]
        for (row, _), preview in zip(queued, previews, strict=True):
            self._queue.popleft()  # not before, or a preview that fails to encode would lose rows
            self._json.add(log_format.json_line(row))
            self._csv.add(log_format.csv_line(row))
            self._tensorboard.add(tensorboard.scalars(row) + preview, row["step"])

    def _encode_preview(self, row: Row, samples: Samples) -> bytes:
        """Queue the preview's files, name them in `row`, and return its TensorBoard records."""
        files, stem = samples.preview_files(), preview_stem(row["step"])
        self._files |= {stem + ending: data for ending, data in files.items()}
        row["path"], *others = (stem + ending for ending in files if ending != ".npz")
        if others:
            row["other_paths"] = others
        return tensorboard.preview(row["step"], samples, files)
