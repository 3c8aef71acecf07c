"""Which checkpoint of a run a sweep's results cite. This needs nothing else of the sweep."""

import re

from unbroken.run.layout import TRIALS
from unbroken.run.sealed import DamagedRecordError, unseal
from unbroken.storage import open_folder
from unbroken.storage.disk import DiskFolder
from unbroken.storage.folder import Folder
from unbroken.storage.location import Location

LEDGER = "ledger"  # in the folder of a sweep, with a record for each trial
LEDGER_MEND = "The sweep's command writes it again, and that trial goes on from its checkpoint."


def sweep_of(run: Folder) -> Folder | None:
    """The folder of the sweep, if the run lies where a trial does."""
    trials, number = _real(run).split()
    is_trial = trials.name == TRIALS and re.fullmatch(r"\d{4,}", number)
    return open_folder(trials.split()[0]) if is_trial else None


def trial_number(run: Folder) -> int:
    return int(_real(run).name)


def cited_steps(run: Folder) -> tuple[int, ...]:
    """The step that the trial's scores come from, or nothing if the run is not a trial."""
    if not (sweep := sweep_of(run)):
        return ()
    path = f"{LEDGER}/{_real(run).name}.json"
    if (data := sweep.read_if_present(path)) is None:
        return ()
    try:
        step = int(unseal(data, sweep.show(path))["step"])
    except (ValueError, TypeError, KeyError):
        raise DamagedRecordError(f"{sweep.show(path)} is damaged. {LEDGER_MEND}") from None
    return (step,) if step else ()


def _real(run: Folder) -> Location:
    """A link such as `winner` may lead to the trial."""
    return Location(str(run.path.resolve())) if isinstance(run, DiskFolder) else run.location
