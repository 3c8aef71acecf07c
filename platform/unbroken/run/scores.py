"""scores/: a small file for each result of `unbroken eval`, named by all that it depends on.

Each file is written once, atomically, and by no one who trains. So a writer needs no ownership of
the run, and any number may work beside it.
"""

import contextlib
import dataclasses
import re
from dataclasses import dataclass
from typing import Any

from unbroken.checkpointing.metrics import Metric, Mode, is_sample_score, plain_mode
from unbroken.run.attempts import attempt_numbers, read_attempts
from unbroken.run.layout import RECORD, SCORE_FILE, SCORES
from unbroken.run.run import RunReader
from unbroken.run.sealed import seal, unseal
from unbroken.storage.folder import Folder

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class KeptScore:
    step: int
    weights: str  # as --weights takes them
    ema: dict[str, float]  # the setting that defines them, if they are an EMA
    options: dict[str, Any]  # the recipe's free options
    settings: dict[str, Any]  # those, and the settings that decide a score
    sources: dict[str, str]  # digests of the weights, the code, the data and the features
    method: dict[str, Any]  # how samples were scored, for a reader
    scores: dict[str, float | None]  # None where one is not finite
    attempt: int  # the run's newest when the weights were read
    time: float


def keep_score(folder: Folder, key: str, score: KeptScore) -> None:
    """May raise OSError."""
    if folder.stamp(RECORD):  # or else the run has been moved or deleted meanwhile
        content = {"format_version": _FORMAT_VERSION, **dataclasses.asdict(score)}
        folder.write(f"{SCORES}/{key}.json", seal(content))


def read_score(folder: Folder, key: str) -> KeptScore | None:
    """A damaged one counts as missing, since it can be computed again."""
    path = f"{SCORES}/{key}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):
        content = unseal(folder.read(path), folder.show(path), _FORMAT_VERSION)
        del content["format_version"]
        return KeptScore(**content)
    return None


def kept_scores(run: RunReader) -> list[KeptScore]:
    """Oldest first, and without those of steps that the run has since gone back behind."""
    folder = run.folder
    names = (name for name in folder.list(SCORES) if re.fullmatch(SCORE_FILE, name))
    keys = [name.removesuffix(".json") for name in names]
    scores = list(filter(None, folder.each(lambda key: read_score(folder, key), keys)))
    numbers = attempt_numbers(folder) if scores else []
    attempts = dict(zip(numbers, read_attempts(folder, numbers), strict=True))

    def is_outdated(score: KeptScore) -> bool:
        for number, attempt in attempts.items():
            is_behind = attempt.from_step is not None and attempt.from_step < score.step
            has_taken_over = attempt.is_move and not attempt.is_roll_back  # another run's steps
            if number > score.attempt and (is_behind or has_taken_over):
                return True
            # A roll-back is recorded before it removes the later checkpoints.
            if number == score.attempt and attempt.is_roll_back and is_behind:
                return True
        return False

    return sorted((s for s in scores if not is_outdated(s)), key=lambda score: score.time)


def main_metric(scores: dict[str, Any], settings: dict[str, Any]) -> tuple[str, Mode]:
    """What ranks results: the first score of samples, or what ranks the checkpoints, or a loss."""
    own = Metric.parse(settings.get("keep_best_metric") or "val_loss").quantity
    name = next(filter(is_sample_score, scores), own if own in scores else next(iter(scores)))
    return name, plain_mode(name) or (
        settings.get("keep_best_mode") if name == own else None
    ) or "min"


def best_of(results: list[KeptScore], metric: str, mode: Mode) -> KeptScore | None:
    scored = [(value, r) for r in results if (value := r.scores.get(metric)) is not None]
    choose = min if mode == "min" else max
    return choose(scored, key=lambda pair: pair[0])[1] if scored else None
