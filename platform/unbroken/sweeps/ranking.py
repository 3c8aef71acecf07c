"""How a sweep's trials rank. Those that differ only in their seed are replicates of one setting."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from unbroken.storage.folder import Folder
from unbroken.sweeps.records import Trial, trial_path
from unbroken.sweeps.variants import Metrics, Values, Variant, identify

SEED = "seed"

_STATUS_ORDER = {"finished": 0, "pruned": 1, "unfinished": 2, "diverged": 3, "failed": 4}
# Student's t that chance exceeds in 5% of cases, either way, for 1 to 10 degrees of freedom.
_CRITICAL_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)


@dataclass(frozen=True)
class TrialResult:
    """One trial with one of its variants, which is one row of results.parquet."""

    trial: Trial
    variant: Variant
    metrics: Metrics
    score: float | None

    @property
    def weights(self) -> str:
        return self.variant.weights

    @property
    def values(self) -> Values:
        return self.trial.values | self.variant.values

    @property
    def has_final_score(self) -> bool:
        """Only such a result can be the best, as a pruned trial's score is from an earlier step."""
        return self.trial.status == "finished" and self.score is not None

    def row(self, folder: Folder | None) -> dict[str, Any]:
        own = {
            "step": self.trial.step,
            "status": self.trial.status,
            "weights": self.weights,
            "run_dir": folder and folder.uri(trial_path(self.trial.number)),
            "error": self.trial.error,
        }
        taken = {"trial", *own, *self.metrics}
        values = {f"{key}_setting" if key in taken else key: v for key, v in self.values.items()}
        return {"trial": self.trial.number, **values, **self.metrics, **own}


@dataclass(frozen=True)
class Candidate:
    """One setting with one variant, and its replicates. Without seeds, it has one result."""

    values: Values  # without the seed
    results: list[TrialResult]  # those with a final score, best first
    planned: int

    @property
    def scores(self) -> list[float]:
        return [result.score for result in self.results if result.score is not None]

    @property
    def score(self) -> float:
        return statistics.mean(self.scores)

    @property
    def spread(self) -> float | None:
        """The sample standard deviation."""
        return statistics.stdev(self.scores) if len(self.results) > 1 else None

    @property
    def count(self) -> str:
        done = len(self.results)
        return str(done) if done == self.planned else f"{done} of {self.planned}"

    def differs_from(self, other: "Candidate") -> bool:
        """Whether the means differ by more than the seeds explain: Welch's t-test at 5%."""
        if self.spread is None or other.spread is None:
            return False
        parts = [((each.spread or 0) ** 2 / len(each.results), each) for each in (self, other)]
        if not (variance := sum(part for part, _ in parts)):
            return self.score != other.score
        freedom = int(1e-9 + 1 / sum((v / variance) ** 2 / (len(c.results) - 1) for v, c in parts))
        limit = _CRITICAL_T[freedom - 1] if freedom <= len(_CRITICAL_T) else 1.96 + 2.6 / freedom
        return abs(self.score - other.score) > limit * math.sqrt(variance)


@dataclass(frozen=True)
class Ranking:
    results: list[TrialResult]  # one for each trial and variant, best first
    candidates: list[Candidate]  # those with a final score, best first
    has_replicates: bool

    @property
    def best(self) -> TrialResult | None:
        """The best run of the best setting."""
        return self.candidates[0].results[0] if self.candidates else None

    def doubt(self) -> str | None:
        """A sentence, if the best setting may owe its place to its seeds."""
        if not self.has_replicates or len(self.candidates) < 2:
            return None
        best, *others = self.candidates
        if best.spread is None:
            return "The best setting has one seed, so it cannot be told apart from a lucky one."
        complete = (other for other in others if len(other.results) == other.planned > 1)
        if not (count := sum(not best.differs_from(other) for other in complete)):
            return None
        rivals = "1 other" if count == 1 else f"{count} others"
        return (
            f"The best setting cannot be told apart from {rivals}: the gap is within the spread "
            "between seeds. More replicates may separate them."
        )


def rank(
    trials: Iterable[Trial],
    variants: Sequence[Variant],
    metric: str,
    mode: str,
    search: str = "grid",
) -> Ranking:
    """A setting that lacks a replicate comes last: without its failures, its mean is too good."""
    sign, results = 1 if mode == "min" else -1, []
    for trial in sorted(trials, key=lambda trial: trial.number):
        for variant in variants:
            metrics = {metric: None} | variant.metrics(trial.metrics, trial.scored)
            results.append(TrialResult(trial, variant, metrics, metrics[metric]))

    def order(result: TrialResult) -> tuple[float, ...]:
        trial, score = result.trial, result.score
        furthest_first = 0 if result.has_final_score or score is None else -trial.step
        return score is None, _STATUS_ORDER[trial.status], furthest_first, sign * (score or 0)

    has_replicates = search != "pbt" and any(SEED in result.values for result in results)
    groups: dict[object, tuple[Values, list[TrialResult]]] = {}
    for result in (results := sorted(results, key=order)):
        values = latest_values(result.values) if search == "pbt" else dict(result.values)
        if has_replicates:
            values.pop(SEED, None)
        key = identify(values) if has_replicates else result.trial.number, result.variant.name
        groups.setdefault(key, (values, []))[1].append(result)
    candidates = [
        Candidate(values, final, len(members))
        for values, members in groups.values()
        if (final := [result for result in members if result.has_final_score])
    ]
    candidates.sort(key=lambda each: (len(each.results) < each.planned, sign * each.score))
    ranked = [result for candidate in candidates for result in candidate.results]
    return Ranking(
        ranked + [r for r in results if not r.has_final_score], candidates, has_replicates
    )


def history_of(values: Values) -> dict[int, Values]:
    """The `changes` that PBT has given a trial."""
    changes: Values = next((value for key, value in values.items() if _is_history(key, value)), {})
    return {int(step): entry for step, entry in changes.items()}


def _is_history(key: str, value: Any) -> bool:
    return key in ("changes", "unbroken.changes") and isinstance(value, dict)


def latest_values(values: Values) -> Values:
    """The swept values that a trial of PBT ends with."""
    latest = {key: value for key, value in values.items() if not _is_history(key, value)}
    for _, entry in sorted(history_of(values).items()):
        latest |= {key: value for key, value in entry.items() if key in latest}
    return latest
