"""TensorBoard's files in a bucket, which it reads by itself, in order of name.

The newest file is uploaded again as it grows. When it is full, it gets its final name, so that a
late upload cannot shorten it. Such an upload only brings back the former name, which sorts first.
Each file begins by hiding what earlier files have from its first step on.
"""

import collections

from unbroken.run import tensorboard
from unbroken.storage.folder import Folder

_FULL_BYTES = 256 * 2**10


class EventFiles:
    def __init__(self, folder: Folder, attempt: int) -> None:
        self._folder, self._attempt = folder, attempt
        self._full: collections.deque[tuple[int, bytes]] = collections.deque()  # not yet stored
        self._number, self._step = 0, 0
        self._records, self._stored = bytearray(), 0

    def add(self, records: bytes, step: int = 0) -> None:
        if step > self._step and len(self._records) >= _FULL_BYTES:  # never within a step
            self._end_file()
            self._records += tensorboard.opening(step)
        self._records += records
        self._step = max(self._step, step)

    def write(self) -> None:
        while self._full:
            number, records = self._full[0]
            self._folder.write(self._name(number, "final"), records)
            self._folder.delete(self._name(number, "draft"))
            self._full.popleft()
        if len(self._records) > self._stored:
            self._folder.write(self._name(self._number, "draft"), bytes(self._records))
            self._stored = len(self._records)

    def sync(self) -> None:
        """An upload that returned is durable."""

    def compact(self) -> None:
        self._end_file()
        self.write()

    def _end_file(self) -> None:
        self._full.append((self._number, bytes(self._records)))
        self._number, self._records, self._stored = self._number + 1, bytearray(), 0

    def _name(self, number: int, state: str) -> str:
        return f"{tensorboard.file_of(self._attempt)}.{number:06d}.{state}"
