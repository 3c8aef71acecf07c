"""Small Python values as tensors of bytes, for the workers of one run to tell each other."""

import pickle
from typing import Any

import torch
from torch import Tensor

_HEADER = 8  # bytes that give a message's length


def pack(message: object, size: int) -> Tensor:
    """Exactly `size` bytes, so a longer message is cut short."""
    data = pickle.dumps(message)
    framed = len(data).to_bytes(_HEADER, "little") + data
    return torch.frombuffer(bytearray(framed[:size].ljust(size, b"\0")), dtype=torch.uint8)


def unpack(slots: Tensor) -> list[Any] | None:
    """A message from each row, or None if any is missing or was cut short."""
    rows = [row.tobytes() for row in slots.cpu().numpy()]
    if not all(_HEADER < _size(row) <= len(row) for row in rows):
        return None
    return [pickle.loads(row[_HEADER:]) for row in rows]


def size_needed(slots: Tensor) -> int:
    return max(_size(header.tobytes()) for header in slots[:, :_HEADER].cpu().numpy())


def _size(framed: bytes) -> int:
    return _HEADER + int.from_bytes(framed[:_HEADER], "little")
