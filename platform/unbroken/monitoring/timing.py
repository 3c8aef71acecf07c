"""Where a worker's time has gone. These figures differ between runs, so they are in no log."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

PARTS = ("data", "compute", "exchange", "validation", "saves")

_DATA_BOUND_SHARE = 0.25
_SECONDS_TO_JUDGE = 30.0


@dataclass(frozen=True)
class Timing:
    """Rank 0's, in one attempt. It leaves out the first step, which loads and compiles."""

    examples: int = 0
    seconds: dict[str, float] = field(default_factory=dict)  # by part
    peak_memory: int = 0  # bytes of the process
    peak_gpu_memory: int = 0
    tokens: float = 0  # where targets are counted

    @classmethod
    def total(cls, timings: Sequence[Self]) -> Self:
        return cls(
            sum(each.examples for each in timings),
            {part: sum(each.seconds.get(part, 0) for each in timings) for part in PARTS},
            max(each.peak_memory for each in timings),
            max(each.peak_gpu_memory for each in timings),
            sum(each.tokens for each in timings),
        )

    def since(self, earlier: Self) -> Self:
        seconds = {part: own - earlier.seconds.get(part, 0) for part, own in self.seconds.items()}
        examples, tokens = self.examples - earlier.examples, self.tokens - earlier.tokens
        return replace(self, examples=examples, seconds=seconds, tokens=tokens)

    @property
    def duration(self) -> float:
        return sum(self.seconds.values())

    @property
    def examples_per_s(self) -> float:
        return self.examples / (self.duration or 1)

    @property
    def tokens_per_s(self) -> float:
        return self.tokens / (self.duration or 1)

    @property
    def shares(self) -> dict[str, float]:
        return {part: self.seconds.get(part, 0) / (self.duration or 1) for part in PARTS}

    def figures(self) -> dict[str, float]:
        """By the names that `status --json` and the trackers have."""
        shares = {f"{part}_share": share for part, share in self.shares.items()}
        peaks = {"peak_memory": self.peak_memory, "peak_gpu_memory": self.peak_gpu_memory}
        tokens = {"tokens_per_s": self.tokens_per_s} if self.tokens else {}
        return {"examples_per_s": self.examples_per_s, **tokens, **shares, **peaks}

    @property
    def speed_in_words(self) -> str:
        speed, unit = (
            (self.tokens_per_s, "tokens") if self.tokens else (self.examples_per_s, "examples")
        )
        return f"{speed:,.0f} {unit}/s" if speed >= 10 else f"{speed:.2g} {unit}/s"

    @property
    def shares_in_words(self) -> str:
        """The largest first."""
        ranked = sorted(self.shares.items(), key=lambda pair: -pair[1])
        return ", ".join(f"{part} {share:.0%}" for part, share in ranked if share >= 0.005)

    @property
    def memory_in_words(self) -> str:
        host = f"{self.peak_memory / 1e9:.1f} GB"
        gpu = f"{self.peak_gpu_memory / 1e9:.1f} GB on the GPU"
        return f"{gpu}, {host} on the host" if self.peak_gpu_memory else host

    def advice(self, loader_workers: int) -> str | None:
        """What to change, if the run spends much of its time waiting for data."""
        if self.duration < _SECONDS_TO_JUDGE or (share := self.shares["data"]) < _DATA_BOUND_SHARE:
            return None
        cure = (
            f"Resume with loader_workers={2 * loader_workers or 4}, which changes no bit, and give "
            "each worker that many more CPUs."
        )
        if loader_workers:
            cure += " If that does not help, precompute the examples, or use faster storage."
        return f"The run waits for data {share:.0%} of the time. {cure}"
