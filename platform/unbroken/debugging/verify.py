"""`unbroken verify`: every file of every checkpoint against its manifest."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from unbroken.checkpointing.parts import read_verified
from unbroken.checkpointing.shelf import FOLDER, Shelf
from unbroken.debugging.shelves import (
    LoneCheckpoint,
    is_checkpoint,
    is_run,
    parent_of,
    readable,
    was_pruned,
)
from unbroken.debugging.text import say
from unbroken.errors import DamageError, InputError
from unbroken.events import Report
from unbroken.launching.launch import shown
from unbroken.rundir.attempts import last_attempt
from unbroken.rundir.directory import SNAPSHOTS, RunRecord
from unbroken.storage import Location, open_folder
from unbroken.storage.folder import Folder
from unbroken.wording import counted, listed

_DEPTH = 4  # the trials of a sweep in a folder of runs lie three deep


@dataclass
class _Findings:
    whole: list[str] = field(default_factory=list)
    damage: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def verify(location: Location, report: Report) -> bool:
    """Whether all is whole in a run, a checkpoint, or any runs below a folder."""
    top, damaged = open_folder(location), []
    with readable(top):
        for folder, found in _examine(top):
            whole = "; ".join(found.whole)
            if found.damage:
                notes = [f"Whole: {whole}." if whole else "No checkpoint is whole.", *found.notes]
                heading, details = "DAMAGED", [*found.damage, *notes]
            else:
                heading, details = f"whole, {whole}" if whole else "no checkpoint yet", found.notes
            say(report, f"{shown(folder)}: {heading}", *(f"  {line}" for line in details))
            damaged.append(bool(found.damage))
    if not damaged:
        raise InputError(f"There is no run and no checkpoint in {top}.")
    if len(damaged) > 1:
        say(report, f"Damage in {sum(damaged) or 'none'} of {len(damaged)} runs.")
    return not any(damaged)


def _examine(folder: Folder, depth: int = 0) -> Iterator[tuple[Folder, _Findings]]:
    found = _Findings()
    if is_run(folder):
        _examine_run(folder, found)
    elif is_checkpoint(folder):
        try:
            _examine_shelf(LoneCheckpoint(folder), "checkpoint", found)
        except DamageError as error:
            found.damage.append(str(error))
    elif depth == 0 and (shelf := Shelf(*parent_of(folder))).folders():  # RUN/checkpoints
        _examine_shelf(shelf, "checkpoint", found)
    else:
        for name, entry in sorted(folder.list().items()):
            if entry.is_folder and not name.startswith((".", "lost+found")) and depth < _DEPTH:
                yield from _examine(folder.child(name), depth + 1)
        return
    yield folder, found


def _examine_run(folder: Folder, found: _Findings) -> None:
    try:
        RunRecord.read(folder)
    except InputError as error:
        found.damage.append(str(error))
    last_saved = last_attempt(folder).get("checkpoint")
    shelf = Shelf(folder)
    _examine_shelf(shelf, "checkpoint", found)
    _examine_shelf(Shelf(folder, SNAPSHOTS), "snapshot", found)
    aside = sorted(name for name in folder.list(FOLDER) if name.startswith("damaged-"))
    if aside:
        found.notes.append(f"Set aside by a resume, and not read: {listed(aside)}.")
    # The newest is never pruned. A resume that sets it aside records another soon after.
    if last_saved is not None and last_saved > max(shelf.folders(), default=-1):
        found.damage.append(f"{folder.show(shelf.path(last_saved))} was saved, and is gone")


def _examine_shelf(shelf: Shelf, kind: str, found: _Findings) -> None:
    whole: list[int] = []
    damage: list[str] = []
    while not (whole or damage) and (steps := shelf.steps()):  # again if all were pruned meanwhile
        for step in steps:
            # Twice, since a read from an object store can straddle a live run's new manifest.
            if not (problems := _damage(shelf, step) and _damage(shelf, step)):
                whole.append(step)
            elif not was_pruned(shelf, step):
                damage += problems
    found.damage += damage
    if whole:
        span = listed(whole) if len(whole) <= 5 else f"{whole[0]} to {whole[-1]}"
        found.whole.append(f"{counted(len(whole), kind)} (step{'s' * (len(whole) > 1)} {span})")


def _damage(shelf: Shelf, step: int) -> list[str]:
    try:
        files = shelf.manifest(step).files
    except DamageError as error:
        return [str(error)]
    damage = []
    for name, record in files.items():
        try:
            read_verified(shelf.folder, f"{shelf.path(step)}/{name}", record)
        except DamageError as error:
            damage.append(str(error))
    return damage
