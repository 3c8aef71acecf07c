"""A message from every worker to all, which rides with the gradients to save a collective."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass
class Piggyback:
    write: Callable[[], Any] = lambda: None  # is called just before the gradients are exchanged
    delivered: list[Any] | None = None  # by rank, from the latest exchange
