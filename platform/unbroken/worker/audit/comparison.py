"""Comparing checksums that should be equal, and telling afterwards which worker had it wrong."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from unbroken.determinism.digests import joint_digest
from unbroken.parallel.group import WorkerGroup

Checksums = Mapping[str, object]  # by the name of what was summed
_CLEARLY = 4  # times as far from the truth as another worker, and a worker is blamed alone


@dataclass(frozen=True)
class Difference:
    """Every worker gets the same one."""

    name: str  # of the first checksum that differs
    suspects: tuple[int, ...]  # the ranks in the minority, or all that took part if there is none
    clues: tuple[tuple[int, object], ...]  # ranks with what they had, to hold against a second try
    element: int | None = None  # if the clues are values of the tensor, and not its checksums

    def with_values(self, element: int, values: Sequence[float]) -> "Difference":
        return dataclasses.replace(self, element=element, clues=tuple(enumerate(values)))

    def culprits(self, truth: object) -> tuple[int, ...]:
        """The `truth` of a second try overrules the vote, in which a worker may have had several.

        A fault spreads through the gradients, so even a sound worker may be a little off.
        """
        errors = [(rank, _error(clue, truth)) for rank, clue in self.clues]
        least = min(error for _, error in errors)
        far = {rank for rank, error in errors if error > _CLEARLY * least}
        return tuple(sorted(far)) or self.suspects


def _error(value: object, truth: object) -> float:
    if isinstance(value, float) and isinstance(truth, float):
        return math.inf if math.isnan(error := abs(value - truth)) else error
    return float(value != truth)


def compare(group: WorkerGroup, mine: Sequence[Checksums]) -> Difference | None:
    """Each worker brings any number of versions. Only their digests travel, unless they differ."""
    digests = [joint_digest(sorted(version.items())) for version in mine]
    everyone = [(rank, d) for rank, theirs in enumerate(group.gather(digests)) for d in theirs]
    counts = collections.Counter(digest for _, digest in everyone)
    if len(counts) < 2:
        return None

    first_holders = {digest: rank for rank, digest in reversed(everyone)}
    to_send = {d: v for d, v in zip(digests, mine, strict=True) if first_holders[d] == group.rank}
    versions = {d: v for sent in group.gather(to_send) for d, v in sent.items()}
    names = (name for version in versions.values() for name in version)
    name = next(n for n in names if len({version.get(n) for version in versions.values()}) > 1)
    usual, count = counts.most_common(1)[0]
    suspects = {rank for rank, digest in everyone if digest != usual or 2 * count <= len(everyone)}
    clues = tuple((rank, versions[digest].get(name)) for rank, digest in everyone)
    return Difference(name, tuple(sorted(suspects)), clues)
