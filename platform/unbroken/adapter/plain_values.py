"""A state dict for what has none: a tensor, or a dict or list with values such as a best score."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from unbroken.checkpointing.staging import Staging
from unbroken.errors import InputError

_OTHER = "The checkpoint holds a value of another type or shape than the {} to restore."


def saveable(name: str, obj: Any) -> Any:
    if hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict"):
        return obj
    if not isinstance(obj, dict | list | Tensor):
        raise InputError(
            f"{name} cannot be restored in place. Give it state_dict() and load_state_dict(), or "
            f"keep it in a dict that your loop updates, as in {{'values': {{{name!r}: ...}}}}."
        )
    Staging().copy({name: obj})  # what cannot be saved should fail now, not at the first save
    return _PlainValues(obj)


@dataclass
class _PlainValues:
    values: Any

    def state_dict(self) -> Any:
        return self.values

    def load_state_dict(self, saved: Any) -> None:
        if _restored(self.values, saved) is not self.values:
            raise InputError(_OTHER.format(type(self.values).__name__))


def _restored(own: Any, saved: Any) -> Any:
    """In place where possible, since the loop or an optimizer may hold `own`."""
    if isinstance(own, Tensor) and isinstance(saved, Tensor):
        if (own.shape, own.dtype) != (saved.shape, saved.dtype):
            if own.requires_grad:
                raise InputError(_OTHER.format("trained tensor"))
            return saved.to(own.device)
        with torch.no_grad():
            return own.copy_(saved)
    if isinstance(own, dict) and isinstance(saved, dict):
        values = {key: _restored(own.get(key), value) for key, value in saved.items()}
        own.clear()
        own.update(values)
        return own
    if isinstance(own, list) and isinstance(saved, list):
        own[:] = [*map(_restored, own, saved), *saved[len(own) :]]
        return own
    return saved
