"""Which checkpoint of a run a sweep's results cite. This needs nothing else of the sweep."""

import re
from typing import Any, NamedTuple

from unbroken.errors import InputError
from unbroken.run.layout import ROLLED_BACK, TRIALS
from unbroken.run.run import RunReader
from unbroken.run.sealed import DamagedRecordError, unseal
from unbroken.storage import open_folder
from unbroken.storage.disk import DiskFolder
from unbroken.storage.folder import Folder
from unbroken.storage.location import Location

LEDGER = "ledger"  # in the folder of a sweep, with a record for each trial
LEDGER_MEND = "The sweep's command writes it again, and that trial goes on from its checkpoint."


class _Citation(NamedTuple):
    step: int
    metrics: dict[str, Any]  # of that step's validation
    has_ended: bool


def sweep_of(run: Folder) -> Folder | None:
    """The folder of the sweep, if the run lies where a trial does."""
    trials, number = _real(run).split()
    is_trial = trials.name == TRIALS and re.fullmatch(r"\d{4,}", number)
    return open_folder(trials.split()[0]) if is_trial else None


def trial_number(run: Folder) -> int:
    return int(_real(run).name)


def cited_steps(run: Folder) -> tuple[int, ...]:
    """The step that the trial's scores come from, or nothing if the run is not a trial."""
    citation = _citation(run)
    return (citation.step,) if citation and citation.step else ()


def loses_cited_step(run: Folder, back_to: int) -> bool:
    """Whether a roll-back moves the step with which the trial has ended."""
    citation = _citation(run)
    return bool(citation and citation.has_ended and back_to < citation.step)


def cited_run(trial: Folder) -> RunReader:
    """The trial, or the part in its rolled-back/ that has the checkpoint which the sweep scored.

    A run that has gone back, as one does to grow under wsd, has other weights at the same step.
    """
    run = RunReader(trial)
    steps = [each.from_step or 0 for each in run.attempts() if each.is_roll_back]
    if not (steps and (citation := _citation(trial)) and min(steps) < citation.step):
        return run
    parts = sorted(filter(str.isdecimal, trial.list(ROLLED_BACK)), key=int)
    for each in (run, *(RunReader(trial.child(f"{ROLLED_BACK}/{name}")) for name in parts)):
        manifest = each.checkpoints.manifests().get(citation.step)
        metrics = manifest.run_details.metrics if manifest else {}
        shared = metrics.keys() & citation.metrics.keys()
        if shared and all(metrics[name] == citation.metrics[name] for name in shared):
            return each
    raise InputError(
        f"{trial} has gone back behind step {citation.step}, and the checkpoint that its sweep "
        "scored is gone. Name that run itself for the weights that it has now."
    )


def without_part(run: Folder) -> Folder:
    """For a part in rolled-back/, the run that it was rolled back from."""
    parts, _ = _real(run).split()
    return open_folder(parts.split()[0]) if parts.name == ROLLED_BACK else run


def _citation(run: Folder) -> _Citation | None:
    if not (sweep := sweep_of(run)):
        return None
    path = f"{LEDGER}/{_real(run).name}.json"
    if (data := sweep.read_if_present(path)) is None:
        return None
    try:
        trial = unseal(data, sweep.show(path))
        has_ended = trial.get("status") != "unfinished"
        return _Citation(int(trial["step"]), trial.get("metrics") or {}, has_ended)
    except (ValueError, TypeError, KeyError):
        raise DamagedRecordError(f"{sweep.show(path)} is damaged. {LEDGER_MEND}") from None


def _real(run: Folder) -> Location:
    """A link such as `winner` may lead to the trial."""
    return Location(str(run.path.resolve())) if isinstance(run, DiskFolder) else run.location
