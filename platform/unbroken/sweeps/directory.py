"""Which sweep a folder holds, so that the same command goes on with it."""

import contextlib
import dataclasses
import inspect
import sys
from pathlib import Path
from typing import Any

from unbroken.errors import InputError
from unbroken.recipes.reference import source_digest
from unbroken.rundir import ownership
from unbroken.rundir.directory import require_lasting, require_vacant
from unbroken.settings.config import Change
from unbroken.storage import open_folder
from unbroken.storage.folder import Folder
from unbroken.sweeps.design import Design
from unbroken.sweeps.ledger import read_trials
from unbroken.sweeps.record import RECORD, RESULTS, SweepRecord
from unbroken.sweeps.tuning import planned_count, unsettled_numbers

_SHAPE_THE_METRIC = ("val_seed", "val_batch_size")


def identity(design: Design) -> dict[str, Any]:
    """All that decides the trials and their ranking. More samples or other hardware do not."""
    space, config = design.space, design.config(design.trainings[0])
    swept = {axis.key for axis in design.axes}
    settings = {
        k: v
        for k, v in config.values().items()
        if (k in _SHAPE_THE_METRIC or not config.is_free(k)) and k not in swept
    }
    return {
        "recipe": design.recipe.class_name,
        **space.model_dump(include={"metric", "mode", "search", "search_seed", "asha"}),
        "axes": [axis.key for axis in design.all_axes],
        **{f"space.{axis.key}": axis.describe() for axis in design.all_axes},
        **{f"settings.{key}": value for key, value in settings.items()},
    }


def _code(design: Design) -> str | None:
    """A digest of the file that defines the recipe."""
    try:
        source = design.recipe.source or inspect.getsource(
            sys.modules[design.recipe.load().__module__]
        )
    except (OSError, TypeError, KeyError):
        return None
    return source_digest(source)


def has_other_code(folder: Folder, design: Design) -> bool:
    record = SweepRecord.read(folder)
    return record is not None and record.code != _code(design)


def write_record(folder: Folder, design: Design) -> None:
    SweepRecord(identity(design), _code(design), planned_count(design)).write(folder)


def continued(folder: Folder, design: Design) -> Design | None:
    """The design as it goes on in `folder`, or None if that is vacant. Refuses another sweep."""
    require_lasting(folder)
    record = SweepRecord.read(folder)
    if record is None:
        require_vacant(folder, "sweep")
        return None
    stored = record.identity
    if "settings.microbatches" in stored:  # it came from the worker count, which may change
        fixed = {"microbatches": stored["settings.microbatches"]} | design.fixed
        design = dataclasses.replace(design, fixed=fixed)
    now = identity(design)
    # A setting that is newer than the record is checked by each trial's own run.
    if changes := [Change(k, old, now.get(k)) for k, old in stored.items() if now.get(k) != old]:
        lines = [f"{folder} holds another sweep:", *map(str, changes)]
        raise InputError("\n  ".join(lines) + "\nChoose another --run-dir.")
    return design


def find_unfinished(design: Design, name: str) -> Folder | None:
    """The newest `runs/NNN-name` that holds this sweep, of this code, with work left to do."""
    for path in sorted(Path("runs").glob(f"[0-9]*-{name}/{RECORD}"), reverse=True):
        folder = open_folder(path.parent)
        with contextlib.suppress(InputError):
            continued(folder, design)
            left = unsettled_numbers(design, read_trials(folder, lambda _: None))
            if (left or RESULTS not in folder.list()) and not has_other_code(folder, design):
                return folder
    return None


def discard(folder: Folder) -> None:
    """Undo a sweep that started no trial."""
    folder.delete(RECORD)
    folder.delete_folder(ownership.FOLDER)
    if not folder.list():
        folder.delete_folder("")
