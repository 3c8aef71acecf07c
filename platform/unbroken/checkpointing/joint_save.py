"""A save in which every worker writes a shard, and rank 0 commits once it has all their receipts.

Saves run on background threads, which may call no collective, so the receipts go through storage.
All that a worker writes has the save's random token in its path. So the files of a killed or
replaced worker can never be taken for those of another save, and only rank 0 needs a guard.
"""

import io
import math
import re
import time
from collections.abc import Mapping
from typing import Any

import torch
import xxhash

from unbroken.checkpointing.commit import commit_strategy, receipts_beside
from unbroken.checkpointing.index import make_index, merged_state
from unbroken.checkpointing.manifest import INDEX, SUFFIX, FileRecord, shard_name
from unbroken.checkpointing.parts import read_part
from unbroken.checkpointing.shards import Receipt, write_shard
from unbroken.errors import IncompleteSaveError, UnbrokenError
from unbroken.storage.folder import Folder
from unbroken.wording import listed

_RECEIPT = re.compile(r"(\d+)-([0-9a-f]{32})")  # the rank, and the receipt's own checksum
_FIRST_POLL_SECONDS, _DISK_POLL_SECONDS, _BUCKET_POLL_SECONDS = 0.002, 0.05, 0.5
_VISIBLE_SECONDS = 120.0  # a network file system may take a while to show another node's file


class JointSave:
    """One worker's side of a save. The `path`s are those of its checkpoint and its snapshot."""

    def __init__(self, token: str, rank: int, workers: int) -> None:
        self.token, self._rank, self._workers = token, rank, workers
        # A retry must not write a shard again, since rank 0 may have committed it by then.
        self._written: dict[str, Receipt] = {}
        self._sent: set[str] = set()
        self._deadline = math.inf
        self._others_due = 0.0  # when a worker that is half as fast as this one has written too
        self._all_have_written = False

    def contribute(self, folder: Folder, path: str, parts: Mapping[str, Any]) -> None:
        """On every rank but 0: write the shard, and then the receipt."""
        if path not in self._sent:
            torch.save(tuple(self._write(folder, path, parts)), file := io.BytesIO())
            name = f"{self._rank}-{xxhash.xxh3_128_hexdigest(file.getvalue())}"
            folder.write(f"{receipts_beside(path, self.token)}/{name}", file.getvalue())
            self._sent.add(path)

    def collect(
        self, folder: Folder, path: str, parts: Mapping[str, Any]
    ) -> tuple[dict[str, FileRecord], dict[str, Any]]:
        """On rank 0: every shard's record, and what the remaining files are to hold, by name."""
        receipts = [self._write(folder, path, parts), *self._await_receipts(folder, path)]
        shards = {
            shard_name(rank, self.token): FileRecord(size=each.file[0], xxh3_128=each.file[1])
            for rank, each in enumerate(receipts)
            if each.file
        }
        present = folder.list(commit_strategy(folder).draft_of(path, self.token))
        if missing := [name for name in shards if name not in present]:
            raise IncompleteSaveError(f"{listed(missing)} went missing before the commit")
        files = {}
        for part in parts:
            index = make_index(part, receipts)
            files[part + (INDEX if index else SUFFIX)] = index or merged_state(part, receipts)
        return shards, files

    def note_all_written(self) -> None:
        """Every worker has written its receipt, so one that does not appear is an error."""
        self._all_have_written, self._deadline = True, time.monotonic() + _VISIBLE_SECONDS

    def give_up_after(self, seconds: float) -> None:
        """For when a worker may have failed, so that its receipt would never come."""
        if not self._all_have_written:
            self._deadline = min(self._deadline, time.monotonic() + seconds)

    def _write(self, folder: Folder, path: str, parts: Mapping[str, Any]) -> Receipt:
        if path not in self._written:
            draft, began = commit_strategy(folder).draft_of(path, self.token), time.monotonic()
            file = f"{draft}/{shard_name(self._rank, self.token)}"
            self._written[path] = write_shard(folder, file, self._rank, parts)
            self._others_due = 2 * time.monotonic() - began
        return self._written[path]

    def _await_receipts(self, folder: Folder, path: str) -> list[Receipt]:
        place, wait = receipts_beside(path, self.token), _FIRST_POLL_SECONDS
        longest = _DISK_POLL_SECONDS if folder.moves_atomically else _BUCKET_POLL_SECONDS
        found: dict[int, Receipt] = {}
        while True:
            is_last_look = time.monotonic() >= max(self._deadline, self._others_due)
            for name, entry in folder.list(place).items():
                if (match := _RECEIPT.fullmatch(name)) and int(match[1]) not in found:
                    record = FileRecord(size=entry.size, xxh3_128=match[2])
                    found[int(match[1])] = Receipt(*read_part(folder, f"{place}/{name}", record))
            if not (absent := [rank for rank in range(1, self._workers) if rank not in found]):
                return [found[rank] for rank in range(1, self._workers)]
            if is_last_look:
                raise self._failure(folder, absent)
            time.sleep(wait)
            wait = min(1.5 * wait, longest)

    def _failure(self, folder: Folder, absent: list[int]) -> UnbrokenError:
        whose = f"worker {listed(absent)}"
        if self._all_have_written:
            return UnbrokenError(
                f"Worker 0 cannot see what {whose} saved in {folder}. Earlier checkpoints are "
                "intact. Give a --run-dir that every node shares."
            )
        return IncompleteSaveError(f"no shard came from {whose}")
