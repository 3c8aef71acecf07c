"""`unbroken verify`: every file of every checkpoint against its manifest."""

import contextlib
import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field

from unbroken.checkpointing.parts import read_verified
from unbroken.checkpointing.shelf import FOLDER, Shelf
from unbroken.debugging.shelves import (
    LoneCheckpoint,
    has_lost_its_record,
    is_checkpoint,
    is_run,
    parent_of,
)
from unbroken.debugging.text import say
from unbroken.errors import DamageError, InputError
from unbroken.events import Report
from unbroken.launching.launch import shown
from unbroken.rundir.attempts import last_attempt
from unbroken.rundir.directory import FORMAT_VERSION, RECORD, SNAPSHOTS, RunRecord
from unbroken.rundir.reading import logged_step, readable
from unbroken.storage import Location, open_folder
from unbroken.storage.folder import Folder
from unbroken.wording import counted, listed

_DEPTH = 4  # the trials of a sweep in a folder of runs lie three deep


@dataclass
class _Findings:
    whole: list[str] = field(default_factory=list)
    damage: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_checked: bool = True


def verify(location: Location, report: Report) -> bool:
    """Whether all is whole in a run, a checkpoint, or any runs below a folder."""
    top, every = open_folder(location), []
    with readable(top):
        for folder, found in _examine(top):
            heading, details = _told(found)
            say(report, f"{shown(folder)}: {heading}", *(f"  {line}" for line in details))
            every.append(found)
    if not every:
        raise InputError(f"There is no run and no checkpoint in {top}.")
    damaged = sum(bool(found.damage) for found in every)
    unchecked = sum(not (found.is_checked or found.damage) for found in every)
    if len(every) > 1 and len(every) > unchecked:
        checked = counted(len(every) - unchecked, "run") + " that could be checked" * bool(
            unchecked
        )
        say(report, f"Damage in {damaged or 'none'} of {checked}.")
    if unchecked and not damaged:
        raise InputError(f"This release cannot check {counted(unchecked, 'run')}.")
    return not damaged


def _told(found: _Findings) -> tuple[str, list[str]]:
    whole = "; ".join(found.whole)
    if not found.is_checked:
        return "DAMAGED" if found.damage else "cannot be checked", [*found.damage, *found.notes]
    if found.damage:
        rest = f"Whole: {whole}." if whole else "No checkpoint is whole."
        return "DAMAGED", [*found.damage, rest, *found.notes]
    return f"whole, {whole}" if whole else "no checkpoint", found.notes


@contextlib.contextmanager
def _unless_newer(found: _Findings) -> Iterator[None]:
    """A later release's format is no damage, and must not keep the other runs from their turn."""
    try:
        yield
    except InputError as error:
        found.is_checked = False
        found.notes.append(str(error))


def _examine(folder: Folder, depth: int = 0) -> Iterator[tuple[Folder, _Findings]]:
    found = _Findings()
    if is_run(folder):
        with _unless_newer(found):
            _examine_run(folder, found)
    elif is_checkpoint(folder):
        try:
            with _unless_newer(found):
                _examine_shelf(LoneCheckpoint(folder), "checkpoint", found)
        except DamageError as error:
            found.damage.append(str(error))
    elif depth == 0 and (shelf := Shelf(*parent_of(folder))).folders():  # RUN/checkpoints
        with _unless_newer(found):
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
        if _has_newer_record(folder):
            raise
        found.damage.append(str(error))
    if has_lost_its_record(folder):
        found.damage.append(f"{folder.show(RECORD)} is missing")
    attempt = last_attempt(folder)
    shelf = Shelf(folder)
    _examine_shelf(shelf, "checkpoint", found)
    _examine_shelf(Shelf(folder, SNAPSHOTS), "snapshot", found)
    aside = sorted(name for name in folder.list(FOLDER) if name.startswith("damaged-"))
    if aside:
        found.notes.append(f"Set aside by a resume, and not read: {listed(aside)}.")
    # The newest is never pruned. A resume that sets it aside records another soon after.
    last_saved, newest = attempt.get("checkpoint"), max(shelf.steps(), default=-1)
    if last_saved is not None and last_saved > newest:
        found.damage.append(f"{folder.show(shelf.path(last_saved))} was saved, and is gone")
    elif "ended" not in attempt and (step := logged_step(folder)) > max(newest, 0):
        found.notes.append(
            f"It is live or was killed, and its log goes on to step {step}. "
            "Nothing records whether it had a newer checkpoint."
        )


def _has_newer_record(folder: Folder) -> bool:
    try:
        return json.loads(folder.read(RECORD))["format_version"] > FORMAT_VERSION
    except (ValueError, TypeError, KeyError):
        return False


def _examine_shelf(shelf: Shelf, kind: str, found: _Findings) -> None:
    whole: list[int] = []
    damage: list[str] = []
    while not (whole or damage) and (steps := shelf.steps()):  # again if all were pruned meanwhile
        for step in steps:
            try:
                if shelf.unless_pruned(functools.partial(_read_every_file, shelf), step):
                    whole.append(step)
            except DamageError as error:
                damage += error.args
    found.damage += damage
    if whole:
        span = listed(whole) if len(whole) <= 5 else f"{whole[0]} to {whole[-1]}"
        found.whole.append(f"{counted(len(whole), kind)} (step{'s' * (len(whole) > 1)} {span})")


def _read_every_file(shelf: Shelf, step: int) -> bool:
    """True, or a DamageError with an argument for each bad file."""
    damage = []
    for name, record in shelf.manifest(step).files.items():
        try:
            read_verified(shelf.folder, f"{shelf.path(step)}/{name}", record)
        except DamageError as error:
            damage.append(str(error))
    if damage:
        raise DamageError(*damage)
    return True
