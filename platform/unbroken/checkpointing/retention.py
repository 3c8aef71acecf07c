"""Which checkpoints to keep."""

from collections.abc import Mapping
from dataclasses import dataclass

FORMER_BEST = "former_best"  # in a manifest's details, it is never pruned


@dataclass(frozen=True)
class Retention:
    keep_last: int | None = 2
    keep_best: int | None = 1
    keep_every: int | None = None

    def expired(self, scores: Mapping[int, float | None]) -> list[int]:
        """The steps to delete, given every checkpoint's score by step. Lower scores are better."""
        if self.keep_last is None:
            return []
        steps = sorted(scores)
        kept = {*steps[-self.keep_last :], *ranked(scores)[: self.keep_best or 0]}
        if self.keep_every:
            kept.update(step for step in steps if step % self.keep_every == 0)
        return [step for step in steps if step not in kept]


def ranked(scores: Mapping[int, float | None]) -> list[int]:
    """The steps that have a score, best first. The earlier step wins a tie."""
    return [step for _, step in sorted((s, step) for step, s in scores.items() if s is not None)]
