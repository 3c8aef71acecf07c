"""Loops in processes of their own, which take turns of a few steps each.

A shared machine's speed drifts by a quarter within seconds. Loops that alternate several times a
second see the same drift, so the ratio of their times is steady. Between its turns a loop is
suspended with all that it started, so that none is slowed by another's background work.
"""

import contextlib
import multiprocessing
import os
import random
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection, wait
from pathlib import Path

import psutil

from benchmarks.clock import PROFILE, SOCKET, TURNS

Contender = Callable[[Path], object]  # gives that folder to a Clock

_UNTIMED_TURNS = 4  # the first ones, which allocate and pick kernels
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["torch._dynamo"])


def take_turns(field: Mapping[str, Contender], folder: Path, one_core: bool) -> dict[str, float]:
    """Each contender's mean seconds for a turn. Each works in `folder / name`."""
    with contextlib.ExitStack() as stack:
        loops = {
            name: stack.enter_context(running(contender, folder / name))
            for name, contender in random.sample(list(field.items()), len(field))
        }
        seconds = time_turns(loops, one_core)
    return {name: seconds[name] for name in field}


def time_turns(loops: Mapping[str, "Loop"], one_core: bool = False) -> dict[str, float]:
    """Each loop's mean seconds for a turn."""
    cores, names = sorted(os.sched_getaffinity(0))[:2], list(loops)
    seconds = dict.fromkeys(names, 0.0)
    for turn in range(TURNS - 1):
        # Cores differ in speed from moment to moment, so all take a turn on the same one.
        place = {cores[turn % len(cores)]} if one_core else None
        first = turn // 2 % len(names)  # the first finds the core cold
        for name in names[first:] + names[:first]:
            taken = loops[name].take_turn(place)
            seconds[name] += taken if turn >= _UNTIMED_TURNS else 0
    return {name: total / (TURNS - 1 - _UNTIMED_TURNS) for name, total in seconds.items()}


class Loop:
    """A contender in a process of its own."""

    def __init__(self, contender: Contender, folder: Path) -> None:
        self._name, self._folder = folder.name, folder
        self._server = socket.create_server(str(folder / SOCKET), family=socket.AF_UNIX)
        self._process = _FORKS.Process(target=_quietly, args=(contender, folder))
        self._process.start()
        self._family = [psutil.Process(self._process.pid)]

    def hold_at_first_step(self) -> None:
        if self._server not in wait([self._server, self._process.sentinel]):
            raise SystemExit(f"{self._name} ended before its first step.")
        self._clock = Connection(self._server.accept()[0].detach())
        self.first_step_at: float = self._clock.recv()
        self._family += self._family[0].children(recursive=True)
        self._tell_family(psutil.Process.suspend)

    def take_turn(self, cores: set[int] | None = None, is_profiled: bool = False) -> float:
        self._tell_family(psutil.Process.resume)
        start = time.perf_counter()
        self._clock.send((cores, is_profiled))
        try:
            end = self._clock.recv()
        except EOFError:
            self._process.join(30)  # so that it can print its own error
            raise SystemExit(f"{self._name} ended in the middle of a turn.") from None
        self._tell_family(psutil.Process.suspend)
        return end - start

    def profile(self) -> str:
        """Of one more turn. Take it last, since the profiler may slow the later ones."""
        self.take_turn(is_profiled=True)
        return (self._folder / PROFILE).read_text()

    def finish(self) -> None:
        self._tell_family(psutil.Process.resume)
        with self._clock, contextlib.suppress(EOFError, OSError):  # it is past its last tick
            while True:
                self._clock.send((None, False))
                self._clock.recv()
        self._process.join()
        if self._process.exitcode:
            raise SystemExit(f"{self._name} failed.")

    def close(self) -> None:
        self._server.close()
        self._tell_family(psutil.Process.resume)
        self._process.kill()
        psutil.wait_procs(self._family, timeout=5)  # an embedded Ray clears up after its driver
        self._tell_family(psutil.Process.kill)

    def _tell_family(self, action: Callable[[psutil.Process], None]) -> None:
        for member in self._family:
            with contextlib.suppress(psutil.NoSuchProcess):
                action(member)


@contextlib.contextmanager
def running(contender: Contender, folder: Path) -> Iterator[Loop]:
    """Holds the contender at its first step, and afterwards lets it run to its end."""
    folder.mkdir(exist_ok=True)
    with contextlib.closing(Loop(contender, folder)) as loop:
        loop.hold_at_first_step()
        yield loop
        loop.finish()


@contextlib.contextmanager
def started_together(field: Mapping[str, Contender], folder: Path) -> Iterator[dict[str, Loop]]:
    """Holds all at their first timed steps, having let them compile at the same time.

    One that fails before then is named and left out. Those that are not finished are killed.
    """
    with contextlib.ExitStack() as stack:
        loops = {}
        for name, contender in field.items():
            (folder / name).mkdir()
            loops[name] = stack.enter_context(contextlib.closing(Loop(contender, folder / name)))
        for name in field:
            try:
                loops[name].hold_at_first_step()
            except SystemExit as failure:
                print(failure, flush=True)
                del loops[name]
        yield loops


def _quietly(contender: Contender, folder: Path) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    contender(folder)
