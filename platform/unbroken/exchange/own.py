"""Our own runs and checkpoints as a source."""

import contextlib
import re
from collections.abc import Collection, Mapping
from typing import Any

from unbroken.batches.order import DataOrder
from unbroken.checkpointing import manifest as manifests
from unbroken.checkpointing import shelf as shelves
from unbroken.checkpointing.manifest import Manifest
from unbroken.checkpointing.parts import SUFFIX
from unbroken.checkpointing.retention import ranked
from unbroken.checkpointing.shelf import Checkpoint, Shelf, load_parts, read_manifest
from unbroken.errors import DamageError, InputError
from unbroken.events import Report
from unbroken.exchange.names import Grouped
from unbroken.exchange.source import Source
from unbroken.rundir import ownership
from unbroken.rundir.directory import ATTEMPTS, RECORD
from unbroken.storage import open_parent
from unbroken.storage.folder import Folder
from unbroken.wording import listed

_WEIGHTS = re.compile(r"model(?:-(ema\d*))?")


def weights_in(file: str) -> str | None:
    """`raw` for model.th, `ema2` for model-ema2.th."""
    match = _WEIGHTS.fullmatch(file.removesuffix(SUFFIX))
    return (match[1] or "raw") if match else None


def is_checkpoint(names: Collection[str]) -> bool:
    return manifests.NAME in names and any(name.endswith(SUFFIX) for name in names)


def is_own(folder: Folder, names: Collection[str]) -> bool:
    return is_checkpoint(names) or _shelf(folder, names) is not None


def read_own(folder: Folder, which: str | None, weights_only: bool, report: Report) -> Source:
    """From a run, its `checkpoints/`, or one checkpoint wherever it lies. Files are verified."""

    def wanted(manifest: Manifest) -> list[str] | None:
        parts = [file.removesuffix(SUFFIX) for file in manifest.files if weights_in(file)]
        return parts if weights_only else None

    names = folder.list()
    if not is_checkpoint(names) and (shelf := _shelf(folder, names)):
        which = which or "last"
        only = wanted(shelf.choose(which, lambda _: None, ()).manifest)
        checkpoint = shelf.choose(which, report, only)
        step = checkpoint.manifest.step
        return _source(shelf.folder.child(shelf.path(step)), checkpoint, _manifests(shelf, step))
    parent, name = open_parent(folder.location)
    manifest = read_manifest(parent, name)
    checkpoint = load_parts(parent, name, manifest, wanted(manifest))
    return _source(folder, checkpoint, [manifest])


def _shelf(folder: Folder, names: Collection[str]) -> Shelf | None:
    """Other trainers have a run.json, or folders called step-N, too."""
    if RECORD in names and (ownership.FOLDER in names or ATTEMPTS in names):
        return Shelf(folder)
    if shelves.FOLDER in names:
        shelf = Shelf(folder)
    elif any(name.startswith("step-") for name in names):
        shelf = Shelf(*open_parent(folder.location))
    else:
        return None
    listings = (shelf.folder.list(shelf.path(step)) for step in shelf.folders())
    return shelf if any(manifests.NAME in listing for listing in listings) else None


def _manifests(shelf: Shelf, until: int) -> list[Manifest]:
    found = []
    for step in shelf.steps():
        with contextlib.suppress(DamageError):
            found += [shelf.manifest(step)] if step <= until else []
    return found


def _best_score(history: list[Manifest]) -> float | None:
    """As it was logged. A manifest's own score is negated where higher is better."""
    by_step = {manifest.step: manifest for manifest in history}
    for step in ranked({step: manifest.score for step, manifest in by_step.items()}):
        score, details = by_step[step].score, by_step[step].details
        return details.get("metrics", {}).get(details.get("score_metric"), score)
    return None


def _source(folder: Folder, checkpoint: Checkpoint, history: list[Manifest]) -> Source:
    manifest, parts, details = checkpoint.manifest, checkpoint.parts, checkpoint.manifest.details
    weights = {name: state for part, state in parts.items() if (name := weights_in(part))}
    if "raw" not in weights:
        raise InputError(
            f"{folder} has no model{SUFFIX}. Give one of its files: {listed(manifest.files)}."
        )
    return Source(
        "unbroken",
        weights,
        step=manifest.step,
        epoch=_epoch(manifest),
        examples=details.get("examples"),
        best_score=_best_score(history),
        optimizer=_with_names(parts.get("opt"), details.get("optimized")),
        scheduler=parts.get("sched"),
        scaler=parts.get("scaler"),
        own=checkpoint,
        location=folder.uri(""),
        files={folder.show(name): record.xxh3_128 for name, record in manifest.files.items()},
    )


def _epoch(manifest: Manifest) -> int | None:
    if not (settings := manifest.details.get("settings")):  # a Checkpointer wrote it
        return None
    size = manifest.details["train_size"]
    order = DataOrder(size, settings["batch_size"], 0, drop_last=settings["drop_last"])
    return max(manifest.step - 1, 0) // order.steps_per_epoch + 1


def _with_names(optimizer: Any, names: Grouped | None) -> Mapping[str, Any] | None:
    if optimizer is None or names is None:
        return optimizer
    groups = zip(optimizer["param_groups"], names, strict=True)
    return optimizer | {"param_groups": [group | {"param_names": own} for group, own in groups]}
