"""Damage to a sweep's own files: what is wrong, and how to mend it."""

import re
from collections.abc import Iterable

from unbroken.monitoring.events import Event, Warned
from unbroken.run.citation import LEDGER_MEND
from unbroken.run.layout import RECORD
from unbroken.run.run import RunReader
from unbroken.run.sealed import DamagedRecordError
from unbroken.storage.folder import Folder
from unbroken.sweeps.records import (
    TRIALS,
    SweepRecord,
    Trial,
    ledger_path,
    read_trials,
    trial_path,
)


def started_trials(folder: Folder) -> list[int]:
    """The numbers of the trials that have a folder."""
    return sorted(int(name) for name in folder.list(TRIALS) if re.fullmatch(r"\d{4,}", name))


def deleted_trials(folder: Folder, trials: Iterable[Trial]) -> list[str]:
    """A message for each trial that has trained, and whose run is gone."""
    found = []
    for trial in trials:
        path = trial_path(trial.number)
        if not trial.step or folder.stamp(f"{path}/{RECORD}"):
            continue
        if RunReader(folder.child(path)).checkpoints.steps():
            continue  # only its record is lost, and the run reports that itself
        mend = "The sweep's command trains it again from the start."
        if trial.is_settled:
            mend = (
                "Its scores still count. To run the trial again, delete "
                f"{folder.show(ledger_path(trial.number))} too, and repeat the sweep's command."
            )
        found.append(f"{folder.show(path)} is missing. {mend}")
    return found


def examine_sweep(folder: Folder) -> list[str]:
    """The trials' runs are not examined. The sweep may be live."""
    damage: list[str] = []
    try:
        SweepRecord.read(folder)
    except DamagedRecordError as error:
        damage.append(str(error))
    started = started_trials(folder)  # first, since a trial's record is written before its folder
    warnings: list[Event] = []
    trials = read_trials(folder, warnings.append)
    damage += [warning.text for warning in warnings if isinstance(warning, Warned)]
    for path in (ledger_path(number) for number in started if number not in trials):
        if folder.stamp(path) is None:
            damage.append(f"{folder.show(path)} is missing. {LEDGER_MEND}")
    return damage + deleted_trials(folder, trials.values())
