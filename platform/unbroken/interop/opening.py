"""Opening the SOURCE of `export`, `status` or `--init-from` as one checkpoint."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from unbroken.checkpointing.manifest import INDEX, SHARD, Details, best_first
from unbroken.checkpointing.reader import Checkpoint, CheckpointReader
from unbroken.checkpointing.weight_sets import weights_in
from unbroken.datasets.order import DataOrder
from unbroken.errors import InputError, os_errors_as_input
from unbroken.interop.candidates import (
    LATEST,
    NATIVE_KINDS,
    Candidate,
    NoCheckpointError,
    ambiguity_error,
    find_series,
    tagged_latest,
)
from unbroken.interop.contents import read_contents
from unbroken.interop.files import CheckpointFiles
from unbroken.interop.folders import SAVED_STEP, is_one_checkpoint, saved_parts
from unbroken.interop.layouts import FIVE_FILE, SPLIT, explaining, read_layout
from unbroken.interop.names import NameGroups, Weights
from unbroken.interop.prefixes import Rename
from unbroken.interop.source import NATIVE, Source
from unbroken.monitoring.events import EventSink, ignore
from unbroken.run.run import Kind, checkpoints_in, kind_of
from unbroken.settings.config import PREFIX
from unbroken.storage import open_folder, open_parent
from unbroken.storage.folder import Folder
from unbroken.storage.location import LocationLike
from unbroken.wording import listed


def open_source(
    location: LocationLike,
    report: EventSink,
    step: str | None = None,
    *,
    weights_only: bool = False,
    shapes_only: bool = False,
    runs_below: bool = True,
    lazily: bool = False,
    key: str | None = None,
    prefix: str | None = None,
    whole: bool = False,
) -> Source:
    """Open a file, a folder, a five-file prefix, or one of our runs or checkpoints.

    `step` is last, best or a step. None means the file that the layout marks best, or the last.
    With `shapes_only`, only shapes and counters are valid: large tensors are not downloaded.
    With `runs_below`, a folder stands for the one run of ours that lies further down in it.
    With `lazily`, the tensors in a sharded checkpoint are left to `read_tensors`.
    `key` says which state dict is the model, and `prefix` which of its names.
    With `whole`, the parts and adapters that one model has saved in sub-folders are one source,
    with the folders' names as prefixes, and their configurations are read too.
    """
    check_step(step)
    folder = open_folder(location)
    with os_errors_as_input(f"Cannot read {folder}"):
        opener = _SourceOpener(
            step, weights_only, shapes_only, runs_below, lazily, key, whole, report
        )
        source = opener.open(folder)
    if step and step.isdecimal() and source.step != int(step):
        raise InputError(f"{source} is not a checkpoint of step {step}.")
    if key is not None and source.native:
        raise InputError(f"{source} is a run's checkpoint, which has no keys. Choose its weights.")
    return source if prefix is None else source.renamed(Rename.parse(prefix))


def with_its_progress(final: Source, key: str | None, prefix: str | None) -> str:
    """Where the step and the optimizer are that belong to the weights of `final`.

    A Trainer's result has neither, and lies beside its checkpoints, one of which may be it.
    """
    folder = open_folder(final.location)
    if final.optimizer or final.layout not in ("bare", "folder") or folder.stamp(""):
        return final.location
    steps = {int(match[1]): match[0] for match in map(SAVED_STEP.fullmatch, folder.list()) if match}
    if not steps:
        return final.location

    def weights_at(location: str) -> Weights:
        options: Any = {"weights_only": True, "key": key, "prefix": prefix, "whole": True}
        return open_source(location, ignore, **options).first_weights

    ours = weights_at(final.location)
    for step in sorted(steps, reverse=True):
        theirs = weights_at(location := folder.uri(steps[step]))
        if ours.keys() == theirs.keys() and all(torch.equal(ours[n], theirs[n]) for n in ours):
            return location
    raise InputError(
        f"{final} has no optimizer, and none of the checkpoints in it has the same weights. To go "
        f"on from the last of them, add --init-step {max(steps)}. Or leave out --keep-progress."
    )


def check_step(step: str | None) -> None:
    if step not in (None, "last", "best") and not str(step).isdecimal():
        raise InputError(f"Expected last, best or a step, not {step!r}.")


@dataclass(frozen=True)
class _SourceOpener:
    step: str | None
    weights_only: bool
    shapes_only: bool
    runs_below: bool
    lazily: bool
    key: str | None
    whole: bool
    report: EventSink

    def open(self, place: Folder) -> Source:
        if place.stamp(""):
            return self._unless_best_asked(place, self._open_file(*open_parent(place.location)))
        if listing := place.list():
            if (kind := kind_of(place)) in NATIVE_KINDS:
                source = self._read_native(place, kind)
                is_single = kind is Kind.CHECKPOINT
                return self._unless_best_asked(place, source) if is_single else source
            if is_one_checkpoint(listing) or self._has_several_parts(place):
                if (saved := f"checkpoint-{self.step}") in listing:  # beside a Trainer's result
                    return self.open(place.child(saved))
                return self._unless_best_asked(place, self._read_foreign(place, ""))
            return self._read(place, self._choose(place, find_series(place, self.runs_below)))
        folder, prefix = open_parent(place.location)
        for name in (f"{prefix.removesuffix('-')}-{part}.th" for part in ("model", "model-ema")):
            if folder.stamp(name):
                return self._unless_best_asked(place, self._read(folder, name))
        raise NoCheckpointError(str(place), "it is empty or does not exist")

    def _has_several_parts(self, place: Folder) -> bool:
        return self.whole and self.key is None and len(saved_parts(place)) > 1

    def _unless_best_asked(self, place: Folder, source: Source) -> Source:
        """For a `place` that is a single checkpoint, and so has no best one to choose."""
        if self.step == "best" and not place.location.name.startswith("best"):
            raise InputError(f"{place} is one checkpoint. Leave out `best`, or give its run.")
        return source

    def _open_file(self, folder: Folder, name: str) -> Source:
        if name == LATEST and (path := tagged_latest(folder)):
            return self._read(folder, path)
        weights = weights_in(name.removesuffix(INDEX))
        if (weights or SHARD.fullmatch(name)) and kind_of(folder) is Kind.CHECKPOINT:
            source = self._read_native(folder, Kind.CHECKPOINT)
            return dataclasses.replace(source, location=folder.uri(name), named_by_path=weights)
        if match := FIVE_FILE.fullmatch(name):
            weights = weights_in(match[2])
        else:
            weights = next((kind for kind, file in SPLIT.items() if file == name), None)
        return dataclasses.replace(self._read(folder, name), named_by_path=weights)

    def _read_native(self, folder: Folder, kind: Kind) -> Source:
        """Read and verify one of our own checkpoints."""
        reader = checkpoints_in(folder, kind)
        which = reader.folders()[0] if kind is Kind.CHECKPOINT else self.step or "last"
        only = None
        if self.weights_only and (manifest := reader.choose(which, ignore, ()).manifest).details:
            only = list(filter(weights_in, manifest.parts))
        if self.lazily and kind is Kind.CHECKPOINT:  # with no other to choose, read nothing ahead
            return _native_source(reader, reader.load_lazily(int(which), only), self.key)
        lazily = self.lazily or self.shapes_only
        return _native_source(reader, reader.choose(which, self.report, only, lazily), self.key)

    def _read(self, root: Folder, path: str) -> Source:
        if not root.stamp(path):
            return self.open(root.child(path))
        return self._read_foreign(*open_parent(root.child(path).location))

    def _read_foreign(self, folder: Folder, name: str) -> Source:
        files = CheckpointFiles(folder, self.shapes_only, self.weights_only, self.report)
        source = read_layout(files, name, self.key, self.whole)
        fingerprints = {folder.show(file): digest for file, digest in files.fingerprints.items()}
        return dataclasses.replace(source, location=folder.uri(name), files=fingerprints)

    def _choose(self, folder: Folder, series: list[Candidate]) -> str:
        def tagged(tag: str) -> str | None:
            paths = [candidate.path for candidate in series if candidate.tag == tag]
            if len(paths) > 1:
                raise ambiguity_error(folder, paths)
            return next(iter(paths), None)

        if self.step in (None, "best") and (best := tagged("best")):
            return best
        if self.step == "best" and not series[0].is_native:
            raise InputError(f"{folder} marks no checkpoint as its best. Choose last, or a step.")
        if len(series) == 1:
            return series[0].path
        if self.step and self.step.isdecimal():
            return _at_step(folder, series, int(self.step), self.key)
        if last := tagged("last") or tagged_latest(folder, series[0].home):
            return last
        newest = max(series, key=lambda candidate: candidate.number or 0)
        # A file without a number, such as restart_latest.pt, may be newer than the numbered ones.
        paths = [c.path for c in series if c.number is None or c is newest]
        return max(paths, key=lambda path: _rank(folder, path, self.key))


def _rank(folder: Folder, path: str, key: str | None) -> tuple[int, bool]:
    """A sort key: the checkpoint's step, and then whether it has an optimizer."""
    source = open_source(folder.child(path).location, ignore, shapes_only=True, key=key)
    return source.step or 0, source.optimizer is not None


def _at_step(folder: Folder, series: list[Candidate], step: int, key: str | None) -> str:
    likely = [c.path for c in series if c.number in (None, step)]
    for paths in (likely, [candidate.path for candidate in series]):
        ranks = {path: _rank(folder, path, key) for path in paths}
        if matching := [path for path in paths if ranks[path][0] == step]:
            return max(matching, key=ranks.__getitem__)
    steps = listed(sorted({found for found, _ in ranks.values()}), 20)
    raise InputError(f"{folder} has no checkpoint of step {step}. It has {steps}.")


def _native_source(reader: CheckpointReader, checkpoint: Checkpoint, key: str | None) -> Source:
    manifest, parts, details = checkpoint.manifest, checkpoint.parts, checkpoint.manifest.details
    folder = reader.folder.child(reader.path(manifest.step))
    history = [older for older in reader.manifests().values() if older.step <= manifest.step]
    files = {folder.show(name): record.xxh3_128 for name, record in manifest.files.items()}
    if manifest.frozen:
        home, path = reader.frozen_file(manifest.frozen)
        files[home.show(path)] = manifest.frozen.xxh3_128
    if details:
        source = Source(
            NATIVE,
            {name: state for part, state in parts.items() if (name := weights_in(part))},
            epoch=_epoch(manifest.step, details),
            examples=details.examples,
            optimizer=_with_param_names(parts.get("opt"), details.optimized),
            more_optimizers={
                part: _with_param_names(parts.get(part), names)
                for part, names in details.also_optimized.items()
            },
            scaler=parts.get("scaler"),
            native=checkpoint,
        )
    else:  # a Checkpointer's objects have whatever names and forms its user gave them
        with explaining(CheckpointFiles(folder, shapes_only=False), ""):
            objects = {name: part for name, part in parts.items() if name != "rng"}
            source = read_contents(objects, key, ["model"])
    return dataclasses.replace(
        source,
        layout=NATIVE,
        step=manifest.step,
        best_score=next((best.logged_score()[1] for best in best_first(history)), None),
        scheduler=parts.get("sched"),
        location=folder.uri(""),
        files=files,
    )


def _epoch(step: int, details: Details) -> int:
    size, settings = details.train_size, details.settings
    order = DataOrder(size, settings["batch_size"], 0, drop_last=settings["drop_last"])
    if "batch_size" in str(settings.get(PREFIX + "changes", settings.get("changes"))):
        return max(details.examples - 1, 0) // order.epoch_size + 1
    return max(step - 1, 0) // order.steps_per_epoch + 1


def _with_param_names(optimizer: Any, names: NameGroups | None) -> Mapping[str, Any] | None:
    if optimizer is None or names is None:
        return optimizer
    groups = zip(optimizer["param_groups"], names, strict=True)
    return optimizer | {"param_groups": [group | {"param_names": each} for group, each in groups]}


def describe_source(location: LocationLike, report: EventSink) -> dict[str, Any]:
    """What `status` shows, as JSON values. Of a series, it shows the one that `export` takes."""
    source = open_source(location, report, shapes_only=True, runs_below=False)
    tensors = [value for value in source.first_weights.values() if isinstance(value, Tensor)]
    others = {
        "optimizer": source.optimizer,
        "scaler": source.scaler,
        "recipe": source.native and source.native.parts.get("recipe"),
    }
    return {
        "layout": source.layout,
        "path": source.location,
        "step": source.step,
        "epoch": source.epoch,
        "examples": source.examples,
        "best_score": source.best_score,
        "parts": [*source.weight_names, *(name for name, state in others.items() if state)],
        "keys": dict(source.keys),
        "not_read": source.not_read,
        "tensors": len(tensors),
        "elements": sum(tensor.numel() for tensor in tensors),
    }
