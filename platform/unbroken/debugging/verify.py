"""`unbroken verify`: check every checkpoint against its manifest, and the records and logs."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from unbroken.checkpointing.reader import CHECKPOINTS, CheckpointReader
from unbroken.debugging.text import numbered, say
from unbroken.errors import DamageError, InputError, NewerFormatError
from unbroken.monitoring.events import EventSink
from unbroken.run.damage import examine_config, examine_logs
from unbroken.run.layout import DAMAGED, RECORD
from unbroken.run.run import Kind, RunReader, checkpoints_in, kind_of
from unbroken.run.stored_code import damage_to_code
from unbroken.storage import open_folder
from unbroken.storage.folder import Folder, read_errors_as_input
from unbroken.storage.location import LocationLike
from unbroken.sweeps.damage import examine_sweep
from unbroken.sweeps.records import holds_a_sweep
from unbroken.wording import counted, listed

_MAX_DEPTH = 4  # in a folder of runs, the trials of a sweep are three levels down


@dataclass
class _Findings:
    whole: list[str] = field(default_factory=list)
    damage: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_checked: bool = True
    is_sweep: bool = False  # then this is about the sweep's own files, and not its trials

    def describe(self) -> list[str]:
        """A verdict, and then the details."""
        whole = "; ".join(self.whole)
        if self.is_sweep or not self.is_checked:
            return ["DAMAGED" if self.damage else "cannot be checked", *self.damage, *self.notes]
        if self.damage:
            rest = f"Whole: {whole}." if whole else "No checkpoint is whole."
            return ["DAMAGED", *self.damage, rest, *self.notes]
        return [f"whole, {whole}" if whole else "no checkpoint", *self.notes]


def verify(location: LocationLike, report: EventSink) -> bool:
    """Whether a run, a checkpoint, or all runs below a folder are free of damage."""
    top, results = open_folder(location), []
    with read_errors_as_input(top):
        for folder, found in _examine(top):
            say(report, f"{folder.show_relative()}: " + "\n  ".join(found.describe()))
            results.append(found)
    if not results:
        raise InputError(f"There is no run and no checkpoint in {top}.")
    sweeps = sum(found.is_sweep and bool(found.damage) for found in results)
    results = [found for found in results if not (found.is_sweep and found.damage)]
    damaged = sum(bool(found.damage) for found in results)
    unchecked = sum(not (found.is_checked or found.damage) for found in results)
    if len(results) > max(unchecked, 1):
        checked = counted(len(results) - unchecked, "run")
        which = " that could be checked" if unchecked else ""
        in_sweeps = f"the files of {counted(sweeps, 'sweep')}, and in " if sweeps else ""
        say(report, f"Damage in {in_sweeps}{damaged or 'none'} of {checked}{which}.")
    if unchecked and not (damaged or sweeps):
        raise InputError(f"This release cannot check {counted(unchecked, 'run')}.")
    return not (damaged or sweeps)


def _examine(folder: Folder, depth: int = 0) -> Iterator[tuple[Folder, _Findings]]:
    kind, found = kind_of(folder), _Findings()
    # Further down, a folder of copied checkpoints may hold runs too.
    if kind is Kind.OTHER or (kind is Kind.CHECKPOINTS and depth):
        if holds_a_sweep(folder):
            yield from _examine_sweep(folder)
        for name, entry in sorted(folder.list().items()):
            if entry.is_folder and not name.startswith((".", "lost+found")) and depth < _MAX_DEPTH:
                yield from _examine(folder.child(name), depth + 1)
        return
    try:
        if kind is Kind.RUN:
            _examine_run(RunReader(folder), found)
        else:
            _examine_checkpoints(checkpoints_in(folder, kind), "checkpoint", found)
    except DamageError as error:
        found.damage.append(str(error))
    except NewerFormatError as error:  # not damage, so go on to the other runs
        found.is_checked = False
        found.notes.append(str(error))
    yield folder, found


def _examine_sweep(folder: Folder) -> Iterator[tuple[Folder, _Findings]]:
    try:
        if damage := examine_sweep(folder):
            yield folder, _Findings(damage=damage, is_sweep=True)
    except NewerFormatError as error:
        yield folder, _Findings(notes=[str(error)], is_checked=False, is_sweep=True)


def _examine_run(run: RunReader, found: _Findings) -> None:
    folder, is_of_train = run.folder, True  # a Checkpointer's folder has only checkpoints
    try:
        if record := run.read_record():
            found.damage, found.notes = examine_config(run, record)
            found.damage += damage_to_code(folder, record.code)
        elif is_of_train := run.has_lost_its_record():
            found.damage.append(f"{folder.show(RECORD)} is missing. Restore it from a copy.")
    except NewerFormatError:
        raise
    except InputError as error:
        found.damage.append(str(error))
    if is_of_train:
        found.damage += itertools.chain(*examine_logs(run))
    attempt = run.last_attempt()
    _examine_checkpoints(run.checkpoints, "checkpoint", found)
    _examine_checkpoints(run.snapshots, "snapshot", found)
    aside = sorted(name for name in folder.list(CHECKPOINTS) if name.startswith("damaged-"))
    aside += sorted(f"{DAMAGED}/{name}" for name in folder.list(DAMAGED))
    if aside:
        found.notes.append(f"Set aside by a resume, and not read: {listed(aside)}.")
    # The newest checkpoint is never pruned. If a resume sets it aside, it soon records another.
    last_saved, newest = attempt.checkpoint, max(run.checkpoints.steps(), default=-1)
    if last_saved is not None and last_saved > newest:
        path = folder.show(run.checkpoints.path(last_saved))
        found.damage.append(f"{path} was saved, and is gone")
    elif not attempt.ended and (step := run.logged_step()) > max(newest, 0):
        found.notes.append(
            f"It is live or was killed, and its log goes on to step {step}. "
            "Nothing records whether it had a newer checkpoint."
        )


def _examine_checkpoints(reader: CheckpointReader, noun: str, found: _Findings) -> None:
    whole: list[int] = []
    damage: list[str] = []
    # List the steps again if a live run has pruned all of them in the meantime.
    while not (whole or damage) and (steps := reader.steps()):
        for step in steps:
            try:
                if reader.unless_pruned(reader.verify, step):
                    whole.append(step)
            except DamageError as error:
                damage += error.args
    found.damage = list(dict.fromkeys(found.damage + damage))  # all share the frozen weights
    if whole:
        span = numbered("step", whole) if len(whole) <= 5 else f"steps {whole[0]} to {whole[-1]}"
        found.whole.append(f"{counted(len(whole), noun)} ({span})")
