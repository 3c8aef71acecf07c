"""The short runs of a check: how each is launched, and what its failure points to."""

import contextlib
import functools
import pickle
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from unbroken.checkpointing.shelf import FOLDER
from unbroken.debugging.nursery import Nursery
from unbroken.debugging.tracing import Trace, trace_worker
from unbroken.recipes.reference import RecipeReference
from unbroken.rundir.ownership import own
from unbroken.storage import open_folder
from unbroken.storage.folder import Folder
from unbroken.training.job import Job

WORKERS = 3


@dataclass(frozen=True)
class Experiment:
    """One way to run the same steps, which must not change them."""

    name: str
    cause: str = ""  # the likely one, if it does
    settings: Mapping[str, Any] = field(default_factory=dict)  # free ones
    stops: tuple[int, ...] = ()  # each is followed by a resume in a new process
    workers: int = 1
    other_hashes: bool = False


REFERENCE = Experiment("A first run")
REPEATED = Experiment(
    "Repeated",
    "Randomness that the platform does not seed: a private generator such as "
    "np.random.default_rng(), the clock, or a kernel that is not deterministic. "
    "Draw from the global generators of torch, NumPy or random.",
)
REHASHED = Experiment(
    "Repeated, with another hash seed",
    "Something depends on hash() or on the order of a set, which differ from process to process. "
    "Iterate over sorted(...).",
    other_hashes=True,
)
RESUMED = Experiment(
    "Resumed",
    "State that is kept outside the checkpoint: on the recipe, the model or the data set, or in a "
    "global. Return it from state_dict(), and take it back in load_state_dict().",
)
UNWATCHED = Experiment(
    "Without validation and previews",
    "loss(), sample() or metrics() leaves something behind that training then uses. "
    "Change state only in before_step().",
    {"val_extra_steps": None, "sample_every_updates": None},
)
PREFETCHED = Experiment(
    "With 2 loader workers",
    "The data set has state of its own, or reads the recipe's. Loader workers run ahead, on "
    "copies. Make an example depend only on its index and the global generators.",
    {"loader_workers": 2},
)
SPREAD = Experiment(
    f"On {WORKERS} workers",
    "loss() changes state, and each worker sees other microbatches; or something depends on the "
    "rank or the worker count. Change state only in before_step(), and never ask for the rank.",
    workers=WORKERS,
)


@dataclass(frozen=True)
class Lab:
    """Where experiments run: a temporary folder, and sources of processes with two hash seeds."""

    scratch: Path
    usual: Nursery
    other: Nursery

    def conduct(
        self,
        experiment: Experiment,
        recipe: RecipeReference,
        values: Mapping[str, Any],
        steps: int,
        seconds: float | None = None,
    ) -> tuple[Folder, Trace]:
        """Train to `steps`. Each launch may take `seconds`. The folder keeps only the logs."""
        place = Path(tempfile.mkdtemp(dir=self.scratch))
        folder, trace = open_folder(place / "run"), Trace()
        nursery = self.other if experiment.other_hashes else self.usual
        size, values = experiment.workers, {**values, **experiment.settings}
        with own(folder) as launch:
            for stop in (*experiment.stops, steps):
                (results := place / f"to-{stop}").mkdir()
                job = Job(folder.location, launch, recipe, values, stop)
                tasks = [
                    functools.partial(trace_worker, job, r, size, results) for r in range(size)
                ]
                trouble = nursery.run(tasks, seconds)
                for file in sorted(results.glob("*.trace")):
                    trace.extend(pickle.loads(file.read_bytes()))
                if trouble:
                    trace.error = trace.error or trouble
                    break
        shutil.rmtree(place / "run" / FOLDER, ignore_errors=True)
        return folder, trace


@contextlib.contextmanager
def open_lab() -> Iterator[Lab]:
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="unbroken-check-")))
        usual, other = (
            stack.enter_context(contextlib.closing(Nursery(scratch, seed))) for seed in (1, 2)
        )
        yield Lab(scratch, usual, other)
