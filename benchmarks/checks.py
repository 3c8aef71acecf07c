"""The share of a ten-minute run that all of its checks take together."""

import contextlib
import dataclasses
import functools
import inspect
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import unbroken
from benchmarks.recipe import Autoencoder, settings_for
from benchmarks.timing import interleave, print_row, scratch, spread
from benchmarks.work import Work
from unbroken.training.first_step import FirstStepCheck
from unbroken.training.model_check import ModelCheck
from unbroken.worker.audit.auditor import Auditor
from unbroken.worker.audit.cut import CutCheck
from unbroken.worker.audit.microbatch import MicrobatchAudit
from unbroken.worker.audit.witness import Witnesses
from unbroken.worker.skips import Skips

SECONDS = 600
WORK = Work(width=512, depth=3, batch_size=256, max_steps=1000)
CHECKS = {
    "Audits": (Auditor, MicrobatchAudit),
    "The check of the cut": (CutCheck,),
    "Witnesses": (Witnesses,),
    "The first step, the model and skipped steps": (FirstStepCheck, ModelCheck, Skips),
}
RUN = "The run"


def checking(rounds: int = 1) -> None:
    with scratch() as folder:
        _seconds(dataclasses.replace(WORK, max_steps=1), folder / "imports")
        pace = WORK.max_steps / _seconds(WORK, folder / "pace")[RUN]
    work = dataclasses.replace(WORK, max_steps=round(SECONDS * pace))
    (runs,) = interleave({"": functools.partial(_seconds, work)}, rounds).values()
    print(f"\nChecks in {work.max_steps:,} steps, which took {spread([r[RUN] for r in runs])} s\n")
    print_row("", "% of the time")
    print_row("---", "---")
    for name in CHECKS:
        print_row(name, spread([run[name] / run[RUN] for run in runs], 100))
    print_row("All", spread([sum(run[n] for n in CHECKS) / run[RUN] for run in runs], 100))


def _seconds(work: Work, folder: Path) -> dict[str, float]:
    # The check of the cut is repeated only where there are several microbatches.
    settings = settings_for(work) | {"microbatches": 2}
    with _timed_checks() as seconds:
        start = time.perf_counter()
        unbroken.train(Autoencoder, settings, run_dir=folder / "run", local=True)
        seconds[RUN] = time.perf_counter() - start
    return seconds


@contextlib.contextmanager
def _timed_checks() -> Iterator[dict[str, float]]:
    """Adds up the time in the checks' methods. One that another calls counts for its caller."""
    seconds: dict[str, float] = defaultdict(float)
    is_inside = False

    def timed(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_inside
            if is_inside:
                return method(*args, **kwargs)
            is_inside, start = True, time.perf_counter()
            try:
                return method(*args, **kwargs)
            finally:
                seconds[name] += time.perf_counter() - start
                is_inside = False

        return call

    with contextlib.ExitStack() as patches:
        for name, owners in CHECKS.items():
            for owner in owners:
                for key, method in inspect.getmembers_static(owner, inspect.isfunction):
                    if not key.startswith("__"):
                        patches.enter_context(mock.patch.object(owner, key, timed(name, method)))
        yield seconds
