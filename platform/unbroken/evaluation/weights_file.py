"""`--weights FILE`: a plain state dict of a run's model, as `unbroken ema` and `export` write."""

import io
import warnings
from typing import Any

import safetensors.torch
import torch

from unbroken.checkpointing.state_dicts import with_values
from unbroken.errors import InputError
from unbroken.storage import open_parent
from unbroken.storage.folder import read_errors_as_input
from unbroken.wording import listed

_ADVICE = "Other weights become a run with `unbroken train RECIPE --init-from FILE --stop-at 0`."


def is_file(location: str) -> bool:
    folder, name = open_parent(location)
    with read_errors_as_input(folder.show(name)):
        return bool(folder.stamp(name))


def read_weights(location: str, like: dict[str, Any]) -> dict[str, Any]:
    """The file must have the names and shapes of the state dict `like`."""
    folder, name = open_parent(location)
    shown = folder.show(name)
    with read_errors_as_input(shown):
        content = folder.read(name)
    try:
        if content[8:9] == b"{":  # safetensors begins with the length of its JSON header
            state = safetensors.torch.load(content)
        else:
            with warnings.catch_warnings(action="ignore"):
                state = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception:  # noqa: BLE001 (torch raises all kinds for bytes that it did not write)
        state = None
    if not isinstance(state, dict):
        raise InputError(f"{shown} is not a plain state dict from torch.save or safetensors.")

    def shape(weights: dict[str, Any], key: str) -> Any:
        return getattr(weights[key], "shape", None)

    faults = {
        "lacks": [key for key in like if key not in state],
        "also has": [key for key in state if key not in like],
        "has another shape for": [
            k for k in like if k in state and shape(like, k) != shape(state, k)
        ],
    }
    if found := [f"{fault} {listed(keys, 3)}" for fault, keys in faults.items() if keys]:
        raise InputError(
            f"{shown} does not fit the run's model: it {'; it '.join(found)}. {_ADVICE}"
        )
    return with_values(like, state)
