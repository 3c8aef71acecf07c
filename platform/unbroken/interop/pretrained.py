"""`export --layout pretrained`: a run's model, written by its own `save_pretrained`."""

import posixpath
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
from torch import nn

from unbroken.checkpointing.weight_sets import describe_weights
from unbroken.datasets.order.arrangement import text_in
from unbroken.determinism.digests import digest
from unbroken.determinism.randomness import CPU
from unbroken.errors import InputError, os_errors_as_input
from unbroken.evaluation.trained import ModelLoader
from unbroken.interop.files import FILE_SUFFIXES
from unbroken.interop.output import check_overwrites, entries_beside, write_files
from unbroken.interop.round_trip import ADVICE, Place, checked_saving, placed_tensors
from unbroken.monitoring.events import EventSink, Info, ignore
from unbroken.recipes.setup import Setup
from unbroken.run.choosing_code import Given
from unbroken.run.layout import RECORD, require_fit_for_output
from unbroken.run.run import RunReader
from unbroken.run.winner import open_best
from unbroken.storage import open_folder
from unbroken.storage.folder import Content, Folder, Sink, read_errors_as_input
from unbroken.storage.location import LocationLike
from unbroken.wording import listed

# `from_pretrained` starts from one of these. They are written last, so a partial export fails.
_CONFIGS = ("config.json", "adapter_config.json", "model_index.json")
_WEIGHTS = re.compile(r".*model[^/]*\.(safetensors|bin|index\.json)")


def export_pretrained(
    location: LocationLike,
    out: LocationLike,
    report: EventSink,
    *,
    weights: str | None = None,
    step: str | None = None,
    overwrite: bool = False,
    changes: Mapping[str, Any] | None = None,
    recipe: Given | None = None,
    new_code: bool = False,
) -> None:
    folder = open_folder(out)
    if (name := folder.location.name).endswith(FILE_SUFFIXES):
        raise InputError(f"--layout pretrained writes several files, so give a folder, not {name}.")
    require_fit_for_output(folder, _CONFIGS[0])
    _require_run(open_best(location, ignore)[0])
    loader = ModelLoader.open(
        location, changes or {}, recipe=recipe, new_code=new_code, report=report
    )
    weights = weights or loader.default_weights(report)
    checkpoint = loader.read_checkpoint(step, [weights], report)
    as_built: dict[Place, str] = {}

    def note_values(model: nn.Module) -> None:
        as_built.update((place, digest(tensor)) for _, place, tensor in placed_tensors(model))

    with (
        loader.build(checkpoint, weights, CPU, report, note_values) as setup,
        tempfile.TemporaryDirectory() as scratch,
    ):
        del checkpoint  # the model has its own copy
        trained, changed = _changes(setup, as_built, has_source=bool(loader.run.record.lineage))
        with checked_saving(model := _uncompiled(setup.model.eval()), changed, Path(scratch)):
            _save(model, trained, Path(scratch), report)
        _save_tokenizer(setup, Path(scratch))
        with os_errors_as_input(f"Cannot write {folder}"):
            names = _publish(Path(scratch), folder, overwrite)
    source = describe_weights(weights, setup.recipe.step)
    report(Info(f"Wrote {source} to {folder}: {listed(reversed(names))}"))


def _require_run(run: RunReader) -> None:
    with read_errors_as_input(run.folder):
        if not run.folder.stamp(RECORD):
            raise InputError(
                f"--layout pretrained builds the model from a run's recipe, and {run.folder} is "
                "not a run. Give the run's folder, and choose a checkpoint with --step. Other "
                "weights become a run with `unbroken train RECIPE --init-from SOURCE --stop-at 0`."
            )


def _uncompiled(module: nn.Module) -> nn.Module:
    """Remove torch.compile's wrappers, whose names would end up in those of the saved weights."""
    for name, child in module.named_children():
        if name == "_orig_mod":
            return _uncompiled(child)
        setattr(module, name, _uncompiled(child))
    return module


def _changes(
    setup: Setup, as_built: Mapping[Place, str], has_source: bool
) -> tuple[set[Place], set[Place]]:
    """What the run has trained, and that with all else that build_model() does not give."""
    trained, changed = set[Place](), set[Place]()
    for _, place, tensor in placed_tensors(setup.model):
        if tensor.requires_grad or digest(tensor) != as_built.get(place):
            # After --init-from, what is frozen differs because it is the source's.
            is_frozen = isinstance(tensor, nn.Parameter) or not place[0].training
            if tensor.requires_grad or not (has_source and is_frozen):
                trained.add(place)
            elif not setup.meta_init.was_on_meta:  # or else the source is the only base there is
                changed.add(place)
    return trained, trained | changed


def _save(model: nn.Module, trained: set[Place], scratch: Path, report: EventSink) -> None:
    """A wrapper's one trained part goes into `scratch` itself, and several into sub-folders."""
    parts = _trained_parts(model, trained)
    if "" not in parts:
        report(Info(f"The model has no save_pretrained(). Using that of its {listed(parts)}."))
    try:
        for name, part in parts.items():
            part.save_pretrained(str(scratch / name if len(parts) > 1 else scratch))
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(
            f"save_pretrained() failed in {scratch.parent}: {str(error).rstrip('.')}. If that "
            "folder has too little room, set TMPDIR to another."
        ) from None


def _save_tokenizer(setup: Setup, scratch: Path) -> None:
    """That of `load_text`, whose template or added tokens the base model's may lack."""
    found = text_in(setup.data.train.dataset) if setup.has_read_data else ()
    tokenizers = [own.tokenizer for own in found if hasattr(own.tokenizer, "save_pretrained")]
    if (
        len({own.vocabulary for own in found}) == 1
        and tokenizers
        and not any(scratch.rglob("tokenizer_config.json"))
    ):
        tokenizers[0].save_pretrained(str(scratch))


def _trained_parts(model: nn.Module, trained: set[Place]) -> dict[str, Any]:
    """The outermost modules that can save themselves and are trained. "" is the whole model."""

    def trained_in(module: nn.Module) -> dict[str, int]:
        return {name: id(t) for name, place, t in placed_tensors(module) if place in trained}

    parts = {name: part for name, part in _parts(model) if trained_in(part)}
    if not parts:
        raise InputError(
            f"The model, a {type(model).__name__}, has no save_pretrained(), and nor has a trained "
            f"part of it. {ADVICE}, or export a .safetensors file without --layout."
        )
    saved = {tensor for part in parts.values() for tensor in trained_in(part).values()}
    if lost := [name for name, tensor in trained_in(model).items() if tensor not in saved]:
        raise InputError(
            f"The model has no save_pretrained(), and that of its {listed(parts)} would leave out "
            f"the trained {listed(lost)}. {ADVICE} that writes what you need."
        )
    return parts


def _parts(module: nn.Module, *path: str) -> Iterator[tuple[str, nn.Module]]:
    if callable(getattr(module, "save_pretrained", None)):
        yield ".".join(path), module
    else:
        for name, child in module.named_children():
            yield from _parts(child, *path, name)


def _publish(scratch: Path, folder: Folder, overwrite: bool) -> list[str]:
    """Copy the files, and return their names in the order of writing."""
    names = sorted(
        (path.relative_to(scratch).as_posix() for path in scratch.rglob("*") if path.is_file()),
        key=lambda name: (_is_config(name), -name.count("/"), name),
    )
    if not names:
        raise InputError("save_pretrained(folder) wrote nothing into the folder that it was given.")
    others = sorted(entries_beside(folder, names).keys() - set(names))
    if stale := [name for name in others if _is_config(name) or _WEIGHTS.fullmatch(name)]:
        raise InputError(
            f"{folder} holds another model's {listed(stale)}, which could be loaded in place of "
            "this one. Remove that, or choose another OUT."
        )
    check_overwrites(folder, names, overwrite)
    write_files(folder, {name: partial(_streamed, scratch / name) for name in names}, names)
    return names


def _is_config(name: str) -> bool:
    return posixpath.basename(name) in _CONFIGS


def _streamed(path: Path) -> Content:
    def copy(sink: Sink) -> None:
        with path.open("rb") as file:
            shutil.copyfileobj(file, sink, 2**24)

    return copy
