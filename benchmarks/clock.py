"""A loop's side of taking turns. It is light to import, as it also marks a first step."""

import os
import time
from multiprocessing.connection import Client, Connection
from pathlib import Path

import torch

TURNS = 40
SOCKET = "referee"


class Clock:
    """Tick in each forward pass, so that start-up and the last save are left out."""

    def __init__(self, steps: int, folder: Path | None) -> None:
        self._folder = folder
        self._steps_in_a_turn = max(steps // TURNS, 1)
        self._count = 0
        self._referee: Connection | None = None

    def tick(self) -> None:
        if self._folder and self._count % self._steps_in_a_turn == 0:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            now = time.perf_counter()
            self._referee = self._referee or Client(str(self._folder / SOCKET))
            self._referee.send(now)
            if cores := self._referee.recv():
                os.sched_setaffinity(0, cores)
        self._count += 1
