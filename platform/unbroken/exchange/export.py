"""Writing a source's weights as one clean file, or in another trainer's layout."""

import io
import json
import os
import secrets
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from unbroken.checkpointing.staging import Staging
from unbroken.errors import InputError
from unbroken.events import Report, Said
from unbroken.exchange.files import ENDINGS
from unbroken.exchange.layouts import SPLIT
from unbroken.exchange.names import Weights
from unbroken.exchange.opening import open_source
from unbroken.exchange.source import Source, check_weights
from unbroken.rundir.directory import require_fit_for_output
from unbroken.storage import Location, open_folder, open_parent
from unbroken.storage.disk import DiskFolder
from unbroken.storage.folder import UNFINISHED, Folder
from unbroken.wording import listed, printable

Encoder = Callable[[], bytes]

# In each layout, the file that makes the rest count comes last.
_FIVE_FILES = ("log.jsonl", "scaler.th", "sched.th", "opt.th", "model-ema.th", "model.th")


def export(
    location: Location,
    out: Location,
    report: Report,
    *,
    weights: str | None = None,
    step: str | None = None,
    layout: str | None = None,
    overwrite: bool = False,
    trainable: list[str] | None = None,
) -> None:
    """`weights` go in the one file, or in the layout's EMA file."""
    check_weights(weights)
    try:
        folder, names = _targets(out, layout)
        for name in names:
            require_fit_for_output(folder, name)
        source = open_source(location, report, step, weights_only=layout != "five-file")
        _require_room(folder, names, source, overwrite)

        default = source.pointed_at or ("raw" if source.layout == "bare" else "ema")
        chosen = source.resolve(weights, "ema" if layout else default, report)
        state = source.named_weights(chosen, trainable)
        if layout:
            raw = source.named_weights(source.resolve(None, "raw", report), trainable)
            others = _training_files(source) if layout == "five-file" else []
            encoders = [*others, partial(_torch_file, state), partial(_torch_file, raw)]
        else:
            encode = _safetensors_file if names[0].endswith(".safetensors") else _torch_file
            encoders = [partial(encode, state)]
        files = {name: encoder for name, encoder in zip(names, encoders, strict=True) if encoder}
        _write(folder, files, names)
    except OSError as error:
        shown = open_folder(out)
        raise InputError(f"Cannot write {shown}: {error.strerror or error}.") from None
    if layout:
        report(Said(f"Wrote {source} to {folder}: {listed(reversed(files))}"))
    else:
        report(Said(f"Wrote the {chosen} weights of {source} to {folder.show(names[0])}"))


def _targets(out: Location, layout: str | None) -> tuple[Folder, list[str]]:
    folder, name = open_parent(out)
    is_file_name = name.endswith(ENDINGS)
    if layout is None:
        if not is_file_name:
            raise InputError(
                f"{name or out} must end in .safetensors or .pt. For several files, give "
                "--layout five-file or --layout split."
            )
        return folder, [name]
    if layout not in ("five-file", "split"):
        raise InputError(f"--layout takes five-file or split, not {layout!r}.")
    if is_file_name:
        kind = "a folder" if layout == "split" else "a prefix such as out/latest"
        raise InputError(f"--layout {layout} writes several files, so give {kind}, not {name}.")
    if layout == "split":
        return open_folder(out), [SPLIT["ema"], SPLIT["raw"]]
    entry = folder.list().get(name)
    if not name or os.fspath(out).partition("?")[0].endswith("/") or (entry and entry.is_folder):
        folder, name = open_folder(out), "latest"
    return folder, [f"{name}-{file}" for file in _FIVE_FILES]


def _require_room(folder: Folder, names: list[str], source: Source, overwrite: bool) -> None:
    def real(path: str) -> str:
        return os.path.realpath(path) if isinstance(folder, DiskFolder) else path

    entries, read = folder.list(), set(map(real, source.files))
    taken = [name for name in reversed(names) if name in entries]
    for name in taken:
        if real(folder.show(name)) in read:
            raise InputError(f"{folder.show(name)} is part of the source. Choose another OUT.")
        if entries[name].is_folder:
            raise InputError(f"{folder.show(name)} is a folder. Choose another OUT.")
    if taken and not overwrite:
        raise InputError(f"{folder.show(taken[0])} exists. Choose another OUT, or add --overwrite.")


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
    # The copy keeps ties, and cuts each view loose from what may be a far larger storage.
    torch.save(Staging().copy({"the export": state})["the export"], file)
    return file.getvalue()


def _safetensors_file(weights: Weights) -> bytes:
    """The format has no views or ties, so each name gets its own values."""
    tensors, storages = {}, set()
    for name, value in weights.items():
        if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_quantized:
            raise InputError(f"safetensors cannot hold {printable(name)}. Export a .pt instead.")
        storage = value.untyped_storage()
        is_alone = storage.nbytes() == value.nbytes and storage.data_ptr() not in storages
        storages.add(storage.data_ptr())
        tensors[name] = (value.detach() if is_alone else value.detach().clone()).contiguous()
    try:
        return safetensors.torch.save(tensors, {"format": "pt"})
    except (KeyError, safetensors.SafetensorError) as error:
        raise InputError(f"safetensors cannot hold {error}. Export a .pt instead.") from None


def _write(folder: Folder, files: Mapping[str, Encoder], replaced: list[str]) -> None:
    """A kill never leaves half a file, nor old files beside new ones."""
    if len(replaced) == 1 or not isinstance(folder, DiskFolder):
        contents = {name: encode() for name, encode in files.items()}
        for name in reversed(replaced) if len(replaced) > 1 else ():
            folder.delete(name)
        for name, content in contents.items():
            folder.write(name, content)
        return
    # A new folder appears whole. In one that exists, only renames are left once the old files go.
    is_new = not os.path.lexists(folder.path)
    home = DiskFolder(folder.path.parent) if is_new else folder
    draft = f"{UNFINISHED}-{secrets.token_hex(4)}"
    try:
        for name, encode in files.items():
            home.write(f"{draft}/{name}", encode())
        if is_new:
            home.move(draft, folder.path.name)
            return
        for name in reversed(replaced):
            folder.delete(name)
        for name in files:
            folder.move(f"{draft}/{name}", name)
    finally:
        home.delete_folder(draft)
