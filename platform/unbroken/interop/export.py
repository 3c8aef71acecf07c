"""Writing a source's weights as one clean file, or in another trainer's layout."""

import io
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from unbroken.checkpointing.staging import Staging
from unbroken.checkpointing.state_dicts import trainable_names
from unbroken.checkpointing.unread import read_tensors
from unbroken.checkpointing.weight_sets import (
    RAW,
    is_tracked,
    weights_part,
)
from unbroken.credentials import redacted
from unbroken.determinism.numerics import numerics
from unbroken.determinism.randomness import CPU
from unbroken.errors import InputError, os_errors_as_input
from unbroken.evaluation.trained import ModelLoader
from unbroken.interop.files import FILE_SUFFIXES
from unbroken.interop.layouts import SPLIT
from unbroken.interop.names import Weights
from unbroken.interop.opening import open_source
from unbroken.interop.output import Encoder, check_overwrites, write_files
from unbroken.interop.prefixes import Rename
from unbroken.interop.source import NATIVE, Source
from unbroken.interop.unnamed import (
    named_weights,
)
from unbroken.monitoring.events import EventSink, Info
from unbroken.recipes.reference import RecipeReference
from unbroken.recipes.setup import Setup
from unbroken.run.layout import RECORD, require_fit_for_output
from unbroken.run.run import Kind, RunReader, kind_of
from unbroken.run.winner import best_step, open_best, winner_of
from unbroken.settings.bounds import check_counts
from unbroken.settings.config import resolve
from unbroken.storage import open_folder, open_parent
from unbroken.storage.folder import Folder
from unbroken.storage.location import Location, LocationLike
from unbroken.wording import listed, printable

# In the order of writing. The model comes last, so that its presence marks a complete set.
_FIVE_FILES = ("log.jsonl", "scaler.th", "sched.th", "opt.th", "model-ema.th", "model.th")


def export(
    location: LocationLike,
    out: LocationLike,
    report: EventSink,
    *,
    weights: str | None = None,
    step: str | None = None,
    layout: str | None = None,
    overwrite: bool = False,
    trainable: list[str] | None = None,
    key: str | None = None,
    prefix: str | None = None,
    open_loader: Callable[[], ModelLoader] | None = None,
) -> None:
    """`weights` chooses what goes in the single file, or in the EMA file of a `layout`.

    `open_loader` is called for weights that are in no checkpoint, and only those need the recipe.
    """
    with os_errors_as_input(f"Cannot write {Location.parse(out)}"):
        folder, names = _targets(out, layout)
        for name in names:
            require_fit_for_output(folder, name)
        weights_only = layout != "five-file"
        run, won_step = open_best(location, report)
        is_run = run.folder.stamp(RECORD) and kind_of(run.folder) is Kind.RUN
        if is_run:
            location, step = run.folder.location, _step_of(run, step, won_step)
            if not weights and (winner := winner_of(run.folder)):
                report(Info(winner.announcement()))
                weights = None if layout and winner.weights == RAW else winner.weights
        read = partial(open_source, report=report, weights_only=weights_only, lazily=True, key=key)
        if not weights or is_tracked(weights):
            source = read(location, step=step)
        elif is_run and open_loader:
            source = _with_weights(open_loader(), weights, step, read, bool(layout), report)
        else:
            raise InputError(
                f"Weights are called raw, ema, ema2, ..., not {redacted(weights)!r}. "
                "A post-hoc EMA or a file needs a run's own folder as the source."
            )
        source = source if prefix is None else source.renamed(Rename.parse(prefix))
        source = source.in_order(trainable) if trainable else source
        if layout == "five-file" and source.optimizer and not source.is_in_order:
            raise InputError(
                f"The optimizer of {source} goes by the order of the weights, which safetensors "
                "has not kept. Give --recipe, whose model has it."
            )
        check_overwrites(folder, names, overwrite, source.files)

        # A run without an EMA has only raw weights. Another trainer's may have gone unrecognised.
        is_plain = source.layout == "bare" or (source.native and "ema" not in source.weights)
        default = source.named_by_path or ("raw" if is_plain else "ema")
        if layout:
            # Raw weights go into the EMA's file only if they are asked for.
            chosen = weights or ("ema" if "ema" in source.weight_names else None)
            state = named_weights(source, source.choose_weights(chosen, "raw", report), trainable)
            raw = named_weights(source, source.choose_weights(None, "raw", report), trainable)
            others = _training_files(source) if layout == "five-file" else []
            encoders = [*others, partial(_torch_file, state) if chosen else None]
            encoders.append(partial(_torch_file, raw))
        else:
            chosen = source.choose_weights(weights, default, report)
            state = named_weights(source, chosen, trainable)
            encode = _safetensors_file if names[0].endswith(".safetensors") else _torch_file
            encoders = [partial(encode, state)]
        files = {name: encoder for name, encoder in zip(names, encoders, strict=True) if encoder}
        write_files(folder, files, names)
    for sentence in source.account():
        report(Info(sentence))
    if layout:
        report(Info(f"Wrote {source} to {folder}: {listed(reversed(files))}"))
    else:
        report(Info(f"Wrote the {chosen} weights of {source} to {folder.show(names[0])}"))


def _step_of(run: RunReader, given: str | None, won: int | None) -> str | None:
    found = best_step(run) if given == "best" else won if given is None else None
    return given if found is None else str(found)


def _with_weights(
    loader: ModelLoader,
    name: str,
    step: str | None,
    read: Callable[..., Source],
    needs_raw: bool,
    report: EventSink,
) -> Source:
    """The run's checkpoint with a post-hoc EMA, or a file's weights, among its own."""
    checkpoint, run = loader.read_checkpoint(step, [name], report), loader.run
    weights, at = {name: checkpoint.parts[weights_part(name)]}, checkpoint.manifest.step
    if not needs_raw and at not in run.checkpoints.steps():  # only a snapshot is left
        return Source(NATIVE, weights, step=at, location=run.folder.uri(run.snapshots.path(at)))
    source = read(run.folder.location, step=str(at))
    return replace(source, weights={**source.weights, **weights})


def _targets(out: LocationLike, layout: str | None) -> tuple[Folder, list[str]]:
    folder, name = open_parent(out)
    is_file_name = name.endswith(FILE_SUFFIXES)
    if layout is None:
        if not is_file_name:
            raise InputError(
                f"{name or out} must end in .safetensors or .pt. For several files, give "
                "--layout pretrained, five-file or split."
            )
        return folder, [name]
    if layout not in ("five-file", "split"):
        raise InputError(f"--layout takes pretrained, five-file or split, not {layout!r}.")
    if is_file_name:
        kind = "a folder" if layout == "split" else "a prefix such as out/latest"
        raise InputError(f"--layout {layout} writes several files, so give {kind}, not {name}.")
    if layout == "split":
        return open_folder(out), [SPLIT["ema"], SPLIT["raw"]]
    entry = folder.list().get(name)
    if not name or Location.parse(out).names_a_folder or (entry and entry.is_folder):
        folder, name = open_folder(out), "latest"
    return folder, [f"{name}-{file}" for file in _FIVE_FILES]


def _training_files(source: Source) -> list[Encoder | None]:
    """The log, the scaler, the schedule and the optimizer, as far as the source has them."""
    schedule = None if source.step is None else {"last_epoch": source.step}
    states = (source.scaler, source.scheduler or schedule, source.optimizer)
    row = {"type": "train_loss", "epoch": (source.epoch or 1) - 1, "step": source.step}
    if source.layout == "five-file" and source.best_score is not None:
        row["best_fid"] = source.best_score
    log = None if source.step is None else f"{json.dumps(row)}\n".encode
    return [log, *(None if state is None else partial(_torch_file, state) for state in states)]


def _torch_file(state: Any) -> bytes:
    file = io.BytesIO()
    # Copy first, or a view would be saved with its whole storage. The copy keeps tied weights.
    torch.save(Staging().copy({"the export": read_tensors(state)})["the export"], file)
    return file.getvalue()


def _safetensors_file(weights: Weights) -> bytes:
    """safetensors has no views or tied weights, so each name gets its own copy of the values."""
    tensors, storages = {}, set()
    for name, value in read_tensors(weights).items():
        if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_quantized:
            raise InputError(f"safetensors cannot hold {printable(name)}. Export a .pt instead.")
        storage = value.untyped_storage()
        owns_storage = storage.nbytes() == value.nbytes and storage.data_ptr() not in storages
        storages.add(storage.data_ptr())
        tensors[name] = (value.detach() if owns_storage else value.detach().clone()).contiguous()
    try:
        return safetensors.torch.save(tensors, {"format": "pt"})
    except (KeyError, safetensors.SafetensorError) as error:
        raise InputError(f"safetensors cannot hold {error}. Export a .pt instead.") from None


def trainable_names_of(recipe: RecipeReference, given: Mapping[str, Any]) -> list[str]:
    """For `--recipe`: the names of the parameters that it trains, in their order."""
    recipe_type = recipe.load()
    config = resolve(recipe_type.Options, recipe_type.defaults, given)
    check_counts(config.settings, {})
    with numerics(config.settings, CPU):
        return trainable_names(Setup(recipe_type, config, CPU).model)
