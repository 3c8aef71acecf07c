"""What a command changes in a sweep's own records. It is committed as a run's changes are."""

import contextlib

from unbroken.errors import InputError
from unbroken.monitoring.events import ignore
from unbroken.run.layout import RECORD
from unbroken.run.revision import Revision
from unbroken.storage.folder import Folder
from unbroken.sweeps.damage import started_trials
from unbroken.sweeps.growth import grown_trials
from unbroken.sweeps.plan import SweepPlan
from unbroken.sweeps.records import SWEEP_RECORD, SweepRecord, ledger_path, read_trials, trial_path


def has_only_false_starts(folder: Folder) -> bool:
    """Whether trials began, and none left a run. A corrected sweep may then take the folder."""
    with contextlib.suppress(InputError):
        trials = read_trials(folder, ignore).values() if SweepRecord.read(folder) else ()
        are_untrained = bool(trials) and not any(t.is_settled or t.step for t in trials)
        runs = (f"{trial_path(number)}/{RECORD}" for number in started_trials(folder))
        return are_untrained and not any(map(folder.stamp, runs))
    return False


def revision_of_sweep(
    folder: Folder, plan: SweepPlan, record: SweepRecord, starts_over: bool
) -> Revision:
    """The caller owns the sweep."""
    trials = [] if starts_over else grown_trials(folder, plan)
    files = {ledger_path(trial.number): trial.encode() for trial in trials}
    if folder.read_if_present(SWEEP_RECORD) != (encoded := record.encode()):
        files[SWEEP_RECORD] = encoded
    obsolete = [*map(ledger_path, read_trials(folder, ignore))] if starts_over else []
    return Revision(files, obsolete=obsolete)
