"""`export --layout pretrained`: a run's model, written by its own `save_pretrained`."""

import math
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

from unbroken.checkpointing.weight_sets import check_weights_name
from unbroken.determinism.randomness import CPU
from unbroken.errors import InputError, os_errors_as_input
from unbroken.evaluation.trained import ModelLoader
from unbroken.interop.files import FILE_SUFFIXES
from unbroken.interop.output import check_overwrites, entries_beside, write_files
from unbroken.monitoring.events import EventSink, Info, Warned
from unbroken.run.choosing_code import Given, recipe_to_read
from unbroken.run.layout import RECORD, require_fit_for_output
from unbroken.run.run import RunReader
from unbroken.storage import open_folder
from unbroken.storage.folder import Content, Folder, Sink, read_errors_as_input
from unbroken.storage.location import LocationLike
from unbroken.wording import listed

# `from_pretrained` starts from one of these. They are written last, so a partial export fails.
_CONFIGS = ("config.json", "adapter_config.json", "model_index.json")
_WEIGHTS = re.compile(r".*model[^/]*\.(safetensors|bin|index\.json)")
_ADVICE = "Give the model a method save_pretrained(self, folder)"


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
    check_weights_name(weights)
    folder = open_folder(out)
    if (name := folder.location.name).endswith(FILE_SUFFIXES):
        raise InputError(f"--layout pretrained writes several files, so give a folder, not {name}.")
    require_fit_for_output(folder, _CONFIGS[0])
    run = _open_run(location)
    loader = ModelLoader(run, recipe_to_read(run, recipe, new_code, report), changes or {})
    if weights is None or weights == "ema":
        weights = loader.default_weights(report)
    checkpoint = loader.read_checkpoint(step or "last", [weights], report)
    with (
        loader.build(checkpoint, weights, CPU, report) as setup,
        tempfile.TemporaryDirectory() as scratch,
    ):
        del checkpoint  # the model has its own copy
        _save(_uncompiled(setup.model.eval()), Path(scratch), report)
        with os_errors_as_input(f"Cannot write {folder}"):
            names = _publish(Path(scratch), folder, overwrite)
    source = f"the {weights} weights of step {setup.recipe.step}"
    report(Info(f"Wrote {source} to {folder}: {listed(reversed(names))}"))


def _open_run(location: LocationLike) -> RunReader:
    run = RunReader(location)
    with read_errors_as_input(run.folder):
        if not run.folder.stamp(RECORD):
            raise InputError(
                f"--layout pretrained builds the model from a run's recipe, and {run.folder} is "
                "not a run. Give the run's folder, and choose a checkpoint with --step. Other "
                "weights become a run with `unbroken train RECIPE --init-from SOURCE --stop-at 0`."
            )
    return run


def _uncompiled(module: nn.Module) -> nn.Module:
    """Remove torch.compile's wrappers, whose names would end up in those of the saved weights."""
    for name, child in module.named_children():
        if name == "_orig_mod":
            return _uncompiled(child)
        setattr(module, name, _uncompiled(child))
    return module


def _save(model: nn.Module, scratch: Path, report: EventSink) -> None:
    """A wrapper's one trained part goes into `scratch` itself, and several into sub-folders."""
    parts = _trained_parts(model)
    for part in parts.values():
        _require_loadable(part)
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
    _warn_of_lost_weights(model, scratch, report)


def _trained_parts(model: nn.Module) -> dict[str, Any]:
    """The outermost modules that can save themselves and are trained. "" is the whole model."""
    parts = {name: part for name, part in _parts(model) if _trained(part)}
    if not parts:
        raise InputError(
            f"The model, a {type(model).__name__}, has no save_pretrained(), and nor has a trained "
            f"part of it. {_ADVICE}, or export a .safetensors file without --layout."
        )
    saved = {id(weight) for part in parts.values() for weight in part.parameters()}
    if lost := [name for name, weight in _trained(model).items() if id(weight) not in saved]:
        raise InputError(
            f"The model has no save_pretrained(), and that of its {listed(parts)} would leave out "
            f"the trained {listed(lost)}. {_ADVICE} that writes what you need."
        )
    return parts


def _parts(module: nn.Module, *path: str) -> Iterator[tuple[str, nn.Module]]:
    if callable(getattr(module, "save_pretrained", None)):
        yield ".".join(path), module
    else:
        for name, child in module.named_children():
            yield from _parts(child, *path, name)


def _trained(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


def _require_loadable(part: Any) -> None:
    """After add_adapter(), diffusers saves names that its own from_pretrained does not know."""
    if part.save_pretrained.__module__.startswith("diffusers.") and hasattr(part, "peft_config"):
        raise InputError(
            f"diffusers cannot load what save_pretrained() writes for a {type(part).__name__} "
            f"with an adapter. {_ADVICE} that calls save_lora_adapter(folder)."
        )


def _warn_of_lost_weights(model: nn.Module, scratch: Path, report: EventSink) -> None:
    """peft, for one, saves only its adapter, whatever else was unfrozen."""
    saved = 0
    for path in scratch.rglob("*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            saved += sum(math.prod(file.get_slice(key).get_shape()) for key in file.keys())  # noqa: SIM118
    if 0 < saved < (trained := sum(weight.numel() for weight in _trained(model).values())):
        report(
            Warned(
                f"The run trained {trained:,} values, but the export's safetensors files hold "
                f"only {saved:,}. With peft, name the other trained layers in modules_to_save."
            )
        )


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
