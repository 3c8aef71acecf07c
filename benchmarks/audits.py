"""The share of a run's time that its audits take."""

import functools
import statistics
import time
from pathlib import Path

from torch import Tensor, nn

import unbroken
from benchmarks.recipe import Autoencoder, settings_for
from benchmarks.timing import interleave, print_row, spread
from benchmarks.work import Work, loss_of
from unbroken.settings.schema import Settings

EVERY = 10  # so that a short run has many audits
WORKS = {
    "short step": (Work(width=192, depth=3, batch_size=128, max_steps=800), None),
    "long step": (Work(width=512, depth=3, batch_size=256, max_steps=300), None),
    "two workers": (Work(width=512, depth=4, batch_size=256, max_steps=400), 2),
    "two workers, 25M weights": (Work(width=2048, depth=6, batch_size=256, max_steps=60), 2),
}


class Timed(Autoencoder):
    """Notes when each step's first forward pass begins."""

    class Options(Autoencoder.Options):
        times: Path

    def __init__(self) -> None:
        super().__init__()
        self._times: dict[int, float] = {}

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        if model.training:
            self._times.setdefault(self.step, time.perf_counter())
        return loss_of(model, batch[0])

    def metrics(self, model: nn.Module) -> dict[str, float]:  # at the end, on rank 0
        self.options.times.write_text(" ".join(map(repr, self._times.values())))
        return {}


def steps_per_audit(work: Work, workers: int | None, folder: Path) -> float:
    settings = settings_for(work) | {"audit_every_updates": EVERY, "times": folder / "times"}
    unbroken.train(Timed, settings, run_dir=folder / "run", workers=workers, local=not workers)
    times = list(map(float, (folder / "times").read_text().split()))
    audited = range(2 * EVERY, len(times) - EVERY, EVERY)
    # An audit begins before its step's forward pass, so it falls into two intervals.
    around, between = (
        [times[s + shift + 1] - times[s + shift - 1] for s in audited] for shift in (0, 4)
    )
    return 2 * (statistics.median(around) / statistics.median(between) - 1)


def auditing(rounds: int = 3) -> None:
    field = {name: functools.partial(steps_per_audit, *case) for name, case in WORKS.items()}
    results, default = interleave(field, rounds), Settings().audit_every_updates
    print(f"\nThe cost of audits ({rounds} rounds)\n")
    print_row("", "One audit, in steps", f"% of the time, at one in {default} steps")
    print_row(*["---"] * 3)
    for name, costs in results.items():
        print_row(name, spread(costs), spread(costs, 100 / default))
