"""The commands' way to start Ray, for a script that builds a TorchTrainer of its own."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from unbroken.launch.display import Display
from unbroken.launch.on_ray.capacity import embedded_cpus
from unbroken.launch.on_ray.connection import connect


@contextlib.contextmanager
def ray_session(*, cpus: float = 1, address: str | None = None) -> Iterator[Any]:
    """Start a private Ray with at least `cpus` for the block, or join the one at `address`.

    The private Ray listens on loopback alone, asks for a token, and ends with the block. Yields a
    `torch_config` for your TorchTrainer, with which workers on one machine meet through a file and
    not through an open port. `address` defaults to RAY_ADDRESS.
    """
    with contextlib.closing(Display()) as display, connect(address, embedded_cpus(cpus), display):
        from unbroken.launch.on_ray.controller import GroupConfig  # it imports Ray

        yield GroupConfig(str(Path.cwd()))
