"""An all-to-all between CPU workers on one machine, through memory that they all map.

NCCL does this by itself within a node. gloo sends everything through TCP, which takes several
times as long as copying it.
"""

import contextlib
import mmap
import os
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

ROUND_BYTES = 4 * 2**20  # that a worker sends at a time, so that they stay in the cache


class SharedMemory:
    """Each worker has two outboxes, which it fills in turn, with a slot for each other worker."""

    def __init__(self, rank: int, memories: list[Tensor], process_group: Any) -> None:
        self._rank, self._size, self._process_group = rank, len(memories), process_group
        self._slot_bytes = ROUND_BYTES // (self._size - 1)
        used = 2 * (self._size - 1) * self._slot_bytes
        self._outboxes = [memory[:used].view(2, self._size - 1, -1) for memory in memories]
        self._turn = 0
        self._heard, self._said = torch.zeros(2, self._size, dtype=torch.uint8)

    @classmethod
    def open(cls, rank: int, gather: Callable[[Any], list[Any]], process_group: Any) -> Self | None:
        """All workers call it. All get None unless each can map the memory of every other."""
        name, link, memories = f"unbroken-{secrets.token_hex(8)}", None, None
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, AttributeError):  # only Linux has these files
                # Unlike a file in /dev/shm, it is freed however its workers end.
                stack.callback(os.close, descriptor := os.memfd_create(name))
                os.posix_fallocate(descriptor, 0, 2 * ROUND_BYTES)
                link = f"/proc/{os.getpid()}/fd/{descriptor}"
            everyone = gather((name, link))
            with contextlib.suppress(OSError):
                memories = [_map(*each) for each in everyone]
            is_shared = all(gather(memories is not None))
        return cls(rank, memories, process_group) if memories and is_shared else None

    def all_to_all(
        self, arriving: Mapping[int, Tensor], sent: Mapping[int, Tensor], nbytes: int
    ) -> None:
        """Both hold flat tensors of `nbytes` each, by rank. All workers give the same `nbytes`."""
        if self._rank in arriving:
            arriving[self._rank].copy_(sent[self._rank])
        arriving, sent = self._bytes_of_others(arriving), self._bytes_of_others(sent)
        for start in range(0, nbytes, self._slot_bytes):
            length = min(self._slot_bytes, nbytes - start)
            for rank, piece in sent.items():
                self._slot(self._rank, rank, length).copy_(piece[start : start + length])
            # This barrier also finds a lost worker. Once past it, all have read the other outbox.
            dist.all_to_all_single(self._heard, self._said, group=self._process_group)
            for rank, piece in arriving.items():
                piece[start : start + length].copy_(self._slot(rank, self._rank, length))
            self._turn = 1 - self._turn

    def _bytes_of_others(self, pieces: Mapping[int, Tensor]) -> dict[int, Tensor]:
        return {r: piece.view(torch.uint8) for r, piece in pieces.items() if r != self._rank}

    def _slot(self, sender: int, receiver: int, length: int) -> Tensor:
        return self._outboxes[sender][self._turn, (receiver - sender) % self._size - 1, :length]


def _map(name: str, link: str | None) -> Tensor:
    # In another container, that process id may be a stranger's.
    if not link or name not in str(Path(link).readlink()):
        raise FileNotFoundError(link)
    with Path(link).open("r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
