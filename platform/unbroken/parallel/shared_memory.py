"""An all-to-all between CPU workers on one machine, through memory that they all map.

NCCL does this by itself within a node. gloo sends everything through TCP, which takes several
times as long as copying it, and its smallest collective takes over ten times as long as a pipe.
"""

import contextlib
import mmap
import os
import secrets
import select
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

ROUND_BYTES = 2 * 2**20  # that a worker sends at a time, so that they stay in the cache
_WIDEST = 16  # bytes, of any element


class SharedMemory:
    """Each worker has two outboxes, which it fills in turn, with a slot for each other worker."""

    def __init__(self, rank: int, memories: list[Tensor], barrier: "_Barrier") -> None:
        self._rank, self._size, self._barrier = rank, len(memories), barrier
        self._slot_bytes = ROUND_BYTES // (self._size - 1) // _WIDEST * _WIDEST
        used = 2 * (self._size - 1) * self._slot_bytes
        self._outboxes = [memory[:used].view(2, self._size - 1, -1) for memory in memories]
        self._turn = 0

    @classmethod
    def open(cls, rank: int, size: int, gather: Callable[[Any], list[Any]]) -> Self | None:
        """All workers call it. All get None unless each can open the files of every other."""
        name, mine, memories = f"unbroken-{secrets.token_hex(8)}", None, None
        barrier = _Barrier()
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, AttributeError):  # only Linux has these files
                # Unlike a file in /dev/shm, it is freed however its workers end.
                stack.callback(os.close, descriptor := os.memfd_create(name))
                os.posix_fallocate(descriptor, 0, 2 * ROUND_BYTES)
                pipes = {other: barrier.new_pipe() for other in range(size) if other != rank}
                mine = name, _link(descriptor), pipes
            if all(everyone := gather(mine)):
                with contextlib.suppress(OSError):
                    mapped = [_map(name, link) for name, link, _ in everyone]
                    barrier.listen([pipes[rank] for *_, pipes in everyone if rank in pipes])
                    memories = mapped
            is_shared = all(gather(memories is not None))
        return cls(rank, memories, barrier) if memories and is_shared else None

    def all_to_all(
        self,
        arriving: Mapping[int, Tensor],
        sent: Mapping[int, Tensor],
        like: Tensor,
        receive: Callable[[Tensor, Tensor], object] = Tensor.copy_,
    ) -> None:
        """Both hold flat tensors by rank, all `like` that one, which is alike on all workers."""
        step = self._slot_bytes // like.itemsize
        for start in range(0, len(like), step):
            part = slice(start, start + step)
            for rank in sent.keys() - {self._rank}:
                self._slot(self._rank, rank, like[part]).copy_(sent[rank][part])
            self._barrier.wait()  # once past it, all have also read the other outbox
            for rank, piece in arriving.items():
                is_own = rank == self._rank
                source = sent[rank][part] if is_own else self._slot(rank, self._rank, like[part])
                receive(piece[part], source)
            self._turn = 1 - self._turn

    def _slot(self, sender: int, receiver: int, like: Tensor) -> Tensor:
        place = (receiver - sender) % self._size - 1
        return self._outboxes[sender][self._turn, place, : like.nbytes].view(like.dtype)


class _Barrier:
    """A pipe from each worker to each other. It closes when its writer ends, as a socket would."""

    def __init__(self) -> None:
        self._outgoing: list[int] = []
        self._incoming: list[int] = []

    def new_pipe(self) -> str:
        """Returns the path at which another worker can listen to it."""
        reading, writing = map(self._kept, os.pipe())
        self._outgoing.append(writing)
        return _link(reading)

    def listen(self, links: list[str]) -> None:
        self._incoming = [self._kept(os.open(link, os.O_RDONLY)) for link in links]

    def wait(self) -> None:
        for pipe in self._outgoing:
            os.write(pipe, b".")
        awaited, missing = select.poll(), len(self._incoming)
        for pipe in self._incoming:
            awaited.register(pipe, select.POLLIN)
        while missing:
            for pipe, _ in awaited.poll():
                if not os.read(pipe, 1):
                    raise RuntimeError("It has ended.")  # of the kind that gloo raises
                awaited.unregister(pipe)
                missing -= 1

    def _kept(self, descriptor: int) -> int:
        weakref.finalize(self, os.close, descriptor)
        return descriptor


def _link(descriptor: int) -> str:
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def _map(name: str, link: str) -> Tensor:
    # In another container, that process id may be a stranger's.
    if name not in str(Path(link).readlink()):
        raise FileNotFoundError(link)
    with Path(link).open("r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
