"""Whether workers agree with each other, and with the checkpoint that they go on from."""

from collections.abc import Mapping
from typing import Any

import torch

from unbroken.checkpointing.manifest import Manifest
from unbroken.errors import InputError
from unbroken.events import Report, Warned
from unbroken.settings.config import Change, Config
from unbroken.training.arithmetic import environment
from unbroken.training.state import Data

Facts = dict[str, Any]

_NO_PROMISE = "Training goes on, but the same bits are not promised."


def facts_here(data: Data, device: torch.device) -> Facts:
    """What decides the bits besides the settings. Each manifest records it."""
    return {
        "environment": environment(device),
        "train_size": data.order.size,
        "fingerprints": data.fingerprints,
    }


def check_workers(everyone: list[Facts], report: Report) -> None:
    first = everyone[0]
    for rank, own in enumerate(everyone):
        if difference := _difference(_data_of(first), _data_of(own)):
            raise InputError(
                f"Worker {rank} has other data than worker 0 ({difference}). "
                "Give every node the same copy."
            )
        if difference := _difference(first["environment"], own["environment"]):
            report(Warned(f"Worker {rank} is unlike worker 0 ({difference}). {_NO_PROMISE}"))


def check_checkpoint(manifest: Manifest, config: Config, here: Facts, report: Report) -> None:
    step, stored = manifest.step, manifest.details
    changes = config.changes_from(stored["settings"])
    if foreign := [c for c in changes if not config.is_free(c.key) and c.key != "max_steps"]:
        raise InputError(f"The checkpoint of step {step} belongs to another run ({foreign[0]}).")
    if stored["train_size"] != here["train_size"]:
        raise InputError(
            f"The run was trained on {stored['train_size']} examples, and the data now has "
            f"{here['train_size']}. Restore the data, or start a new run."
        )
    for role, old in stored.get("fingerprints", {}).items():
        if (new := here["fingerprints"].get(role, old)) != old:
            raise InputError(
                f"The {role} data has changed since step {step} was saved (fingerprint {old} -> "
                f"{new}). Restore the data, or start a new run."
            )
    if difference := _difference(stored["environment"], here["environment"]):
        report(Warned(f"Step {step} was saved elsewhere ({difference}). {_NO_PROMISE}"))


def differences_from(manifest: Manifest, config: Config, here: Mapping[str, Any]) -> list[str]:
    """All that could set this run apart from the one that saved `manifest`, bar its code."""
    stored, old = manifest.details, manifest.details["settings"]
    changes = [Change(key, old.get(key, new), new) for key, new in config.values().items()]
    ignored = ("max_steps",) if config.settings.lr_schedule == "constant" else ()
    shaping = (c for c in changes if not config.is_free(c.key) and c.key not in ignored)
    differences = [
        *(str(change) for change in shaping if change.old != change.new),
        _difference(_data_of(stored), _data_of(here)),
        _difference(stored["environment"], here["environment"]),
    ]
    return list(filter(None, differences))


def _data_of(facts: Mapping[str, Any]) -> dict[str, Any]:
    marks = facts.get("fingerprints", {})
    prints = {f"fingerprint of {role}": value for role, value in marks.items()}
    return {"training examples": facts["train_size"], **prints}


def _difference(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    keys = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    return ", ".join(f"{key}: {old.get(key)} -> {new.get(key)}" for key in keys)
