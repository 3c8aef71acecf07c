"""A loop's side of taking turns. It is light to import, as it also marks a first step."""

import os
import time
from multiprocessing.connection import Client, Connection
from pathlib import Path

import torch

TURNS = 40
SOCKET, PROFILE = "referee", "profile.txt"


class Clock:
    """Tick once in each step, so that start-up and the last save are left out.

    The `steps` that make up the turns come after `untimed` ones.
    """

    def __init__(self, steps: int, folder: Path | None, untimed: int = 0) -> None:
        self._folder = folder
        self._steps_in_a_turn = max(steps // TURNS, 1)
        self._untimed, self.ticks = untimed, 0
        self._referee: Connection | None = None
        self._profiler: torch.profiler.profile | None = None

    def tick(self) -> None:
        timed = self.ticks - self._untimed
        if self._folder and timed >= 0 and timed % self._steps_in_a_turn == 0:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            now = time.perf_counter()
            if self._profiler:
                self._profiler.stop()
                (self._folder / PROFILE).write_text(costliest_ops(self._profiler))
                self._profiler = None
            self._referee = self._referee or Client(str(self._folder / SOCKET))
            self._referee.send(now)
            cores, is_profiled = self._referee.recv()
            if cores:
                os.sched_setaffinity(0, cores)
            if is_profiled:
                self._profiler = torch.profiler.profile()
                self._profiler.start()
        self.ticks += 1


def costliest_ops(profiler: torch.profiler.profile) -> str:
    """A table of them by the GPU's time, if there is a GPU, and one by the host's."""
    keys = ["self_device_time_total"] * torch.cuda.is_initialized() + ["self_cpu_time_total"]
    ops = profiler.key_averages()
    return "\n".join(ops.table(sort_by=key, row_limit=25) for key in keys)
