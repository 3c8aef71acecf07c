"""winner.json: the best result of a sweep, in its folder, and that of each trial, in the trial's.

The commands that use a run's weights take those that won, with the free options that did.
"""

import dataclasses
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from unbroken.checkpointing.manifest import Manifest, best_first
from unbroken.checkpointing.metrics import Metric, plain_mode
from unbroken.checkpointing.weight_sets import is_tracked
from unbroken.errors import InputError
from unbroken.migrations.winners import winners_in_results
from unbroken.monitoring.events import EventSink, Info
from unbroken.run.citation import LEDGER, cited_run, sweep_of, trial_number, without_part
from unbroken.run.claims import OWNER
from unbroken.run.layout import RECORD, SWEEP_RECORD, TRIALS
from unbroken.run.run import RunReader
from unbroken.run.sealed import DamagedRecordError, seal, unseal
from unbroken.settings.text import show_assignments
from unbroken.storage import open_folder
from unbroken.storage.folder import Folder, read_errors_as_input
from unbroken.storage.location import LocationLike
from unbroken.wording import printable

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

    @property
    def logged_metric(self) -> str:
        """A sweep names its metric as if each EMA were the first."""
        quantity = Metric.parse(self.metric).quantity
        return str(Metric(quantity, self.weights)) if is_tracked(self.weights) else quantity

    def announcement(self) -> str:
        score = f"{Metric.parse(self.metric).quantity} {self.score:.5g} at step {self.step}"
        return f"Using the {self.weights} weights, the run's best in its sweep: {score}."

    def __str__(self) -> str:
        return f"--weights {self.weights} {show_assignments(self.settings)}".strip()


def write_winners(sweep: Folder, winners: Sequence[Winner]) -> None:
    """`winners` has each trial's best result, and the sweep's best first."""
    sweep.each(lambda winner: write_trials_winner(sweep, winner), winners)
    if winners:
        _write(sweep, winners[0])
    else:
        sweep.delete(WINNER)


def write_trials_winner(sweep: Folder, winner: Winner) -> None:
    if (run := _trial(sweep, winner)).stamp(RECORD):  # the user may have deleted it
        _write(run, winner)


def winner_of(run: Folder) -> Winner | None:
    """None unless the run is a sweep's trial that has been scored."""
    with read_errors_as_input(run := without_part(run)):
        if (winner := _read(run)) or not (sweep := sweep_of(run)):
            return winner
        return next((w for w in _former_winners(sweep) if w.trial == trial_number(run)), None)


def open_best(location: LocationLike, report: EventSink) -> tuple[RunReader, int | None]:
    """The run that a command's RUN means. For a sweep, its best trial and the step that won."""
    folder = open_folder(location)
    with read_errors_as_input(folder):
        if not folder.stamp(SWEEP_RECORD) or not folder.list().keys() & {LEDGER, OWNER}:
            return RunReader(folder), None
        winner = _read(folder) or next(iter(_former_winners(folder)), None)
        if winner is None:
            trials = shlex.quote(folder.show_relative(TRIALS))
            raise InputError(
                f"The sweep in {folder} has no best result yet. Name a run in {trials}."
            )
        if not (run := _trial(folder, winner)).stamp(RECORD):
            raise InputError(f"The sweep's best run, {run}, is missing. best.yaml trains it again.")
        cited = cited_run(run)
    report(Info(f"The sweep's best run is {printable(cited.folder.show_relative())}."))
    return cited, winner.step


def best_checkpoint(
    winner: Winner | None, manifests: Collection[Manifest]
) -> tuple[str, float | None, int] | None:
    """The metric, value and step of a run's best checkpoint, by the weights that won."""
    # Validations lack such a result. So once the run has trained further, they alone can judge.
    is_unlogged = winner and (winner.settings or not is_tracked(winner.weights))
    if winner and is_unlogged and winner.step == max((m.step for m in manifests), default=None):
        return winner.logged_metric, winner.score, winner.step
    if winner and is_tracked(winner.weights):
        manifests = [_ranked_by(winner.weights, manifest) for manifest in manifests]
    best = next(iter(best_first(manifests)), None)
    return (*best.logged_score(), best.step) if best else None


def best_step(run: RunReader) -> int | None:
    """None if no winner decides it."""
    winner = winner_of(run.folder)
    best = winner and best_checkpoint(winner, run.checkpoints.manifests().values())
    return best[2] if best else None


def _ranked_by(weights: str, manifest: Manifest) -> Manifest:
    """As if `weights` were the first EMA, by which a run ranks its checkpoints."""
    (name, value), details = manifest.logged_score(), manifest.details
    metric = Metric.parse(name)
    if not details or value is None or metric.weights != "ema":
        return manifest
    own = str(Metric(metric.quantity, weights))
    is_maximised = (details.settings.get("keep_best_mode") or plain_mode(name)) == "max"
    if (score := details.metrics.get(own)) is not None and is_maximised:
        score = -score
    details = details.model_copy(update={"score_metric": own})
    return manifest.model_copy(update={"score": score, "details": details})


def _trial(sweep: Folder, winner: Winner) -> Folder:
    return sweep.child(f"{TRIALS}/{winner.trial:04d}")


def _write(folder: Folder, winner: Winner) -> None:
    if folder.read_if_present(WINNER) != (content := seal(dataclasses.asdict(winner))):
        folder.write(WINNER, content)


def _read(folder: Folder) -> Winner | None:
    if (data := folder.read_if_present(WINNER)) is None:
        return None
    try:
        return Winner(**unseal(data, folder.show(WINNER)))
    except (ValueError, TypeError):
        raise DamagedRecordError(
            f"{folder.show(WINNER)} is damaged. Run the sweep's command again, or delete it."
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
