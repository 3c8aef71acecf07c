"""winner.json: the best result of a sweep, in its folder, and that of each trial, in the trial's.

The commands that use a run's weights take those that won.
"""

import dataclasses
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from unbroken.errors import InputError
from unbroken.migrations.winners import winners_in_results
from unbroken.run.citation import LEDGER, sweep_of, trial_number
from unbroken.run.layout import RECORD, SWEEP_RECORD, TRIALS
from unbroken.run.sealed import DamagedRecordError, seal, unseal
from unbroken.settings.text import show_assignments
from unbroken.storage.folder import Folder, read_errors_as_input

WINNER = "winner.json"
_RESULTS = "results.parquet"


@dataclass(frozen=True)
class Winner:
    trial: int
    step: int
    weights: str  # as --weights takes them
    settings: dict[str, Any]  # the free keys that were swept
    metric: str
    score: float

    def __str__(self) -> str:
        options = f" with {show_assignments(self.settings)}" if self.settings else ""
        score = f"{self.metric} {self.score:.5g} at step {self.step}"
        return f"the {self.weights} weights{options} ({score})"


def write_winners(sweep: Folder, winners: Sequence[Winner]) -> None:
    """`winners` has each trial's best result, and the sweep's best first."""

    def write(folder: Folder, winner: Winner) -> None:
        if folder.read_if_present(WINNER) != (content := seal(dataclasses.asdict(winner))):
            folder.write(WINNER, content)

    def write_in_trial(winner: Winner) -> None:
        if (run := _trial(sweep, winner)).stamp(RECORD):  # the user may have deleted it
            write(run, winner)

    sweep.each(write_in_trial, winners)
    if winners:
        write(sweep, winners[0])
    else:
        sweep.delete(WINNER)


def winner_of(run: Folder) -> Winner | None:
    """None unless the run is a sweep's trial that has been scored."""
    with read_errors_as_input(run):
        if (winner := _read(run)) or not (sweep := sweep_of(run)):
            return winner
        return next((w for w in _former_winners(sweep) if w.trial == trial_number(run)), None)


def best_run(folder: Folder) -> tuple[Folder, int] | None:
    """If the folder holds a sweep, its best trial and the step that won."""
    with read_errors_as_input(folder):
        if not folder.stamp(SWEEP_RECORD) or LEDGER not in folder.list():
            return None
        winner = _read(folder) or next(iter(_former_winners(folder)), None)
        if winner is None:
            trials = shlex.quote(folder.show_relative(TRIALS))
            raise InputError(
                f"The sweep in {folder} has no best result yet. Name a run in {trials}."
            )
        if not (run := _trial(folder, winner)).stamp(RECORD):
            raise InputError(f"The sweep's best run, {run}, is missing. best.yaml trains it again.")
        return run, winner.step


def _trial(sweep: Folder, winner: Winner) -> Folder:
    return sweep.child(f"{TRIALS}/{winner.trial:04d}")


def _read(folder: Folder) -> Winner | None:
    if (data := folder.read_if_present(WINNER)) is None:
        return None
    try:
        return Winner(**unseal(data, folder.show(WINNER)))
    except (ValueError, TypeError):
        raise DamagedRecordError(
            f"{folder.show(WINNER)} is damaged. The sweep's command writes it again."
        ) from None


def _former_winners(sweep: Folder) -> list[Winner]:
    if sweep.stamp(WINNER) or not (sweep.stamp(_RESULTS) and sweep.stamp(SWEEP_RECORD)):
        return []
    try:
        found = winners_in_results(sweep.read(_RESULTS), sweep.read(SWEEP_RECORD))
    except (ValueError, TypeError, KeyError):
        raise DamagedRecordError(
            f"The results in {sweep} are damaged. The sweep's command writes them again."
        ) from None
    return [Winner(**each) for each in found]
