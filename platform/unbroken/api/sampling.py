"""`unbroken sample` as a function. Its keyword arguments are the command's flags."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from unbroken.checkpointing.reader import Checkpoint
from unbroken.checkpointing.weight_sets import describe_weights, weights_name
from unbroken.errors import InputError, UnbrokenError
from unbroken.evaluation.sample_output import sample_writer
from unbroken.evaluation.sampling import Sampler, class_numbers, of_one_form, require_repeatable
from unbroken.evaluation.trained import ModelLoader
from unbroken.launch.display import Display
from unbroken.launch.launcher import pool_launcher
from unbroken.launch.options import Hardware
from unbroken.launch.tasks import DoTask
from unbroken.monitoring.events import EventSink, Info, Warned
from unbroken.monitoring.progress_bar import progress_bar
from unbroken.recipes.importer import own_imports
from unbroken.recipes.prompts import check_prompts
from unbroken.recipes.recipe import Recipe, require_sample
from unbroken.samples import Samples
from unbroken.settings import limits
from unbroken.storage.location import LocationLike
from unbroken.wording import counted

_DEFAULT_COUNT = 100


@own_imports()
def sample(
    run_dir: LocationLike,
    settings: Mapping[str, Any] | None = None,
    *,
    out: LocationLike | None = None,
    count: int | None = None,
    prompts: str | Sequence[str] = (),
    labels: str | Sequence[int | str] | None = None,
    seed: int = 0,
    weights: LocationLike | None = None,
    step: int | str | None = None,
    recipe: str | Path | type[Recipe] | None = None,
    new_code: bool = False,
    adm: bool = False,
    workers: int | str | tuple[int, int] | None = None,
    address: str | None = None,
    gpus_per_worker: float | None = None,
    cpus_per_worker: float | None = None,
    accelerator_type: str | None = None,
) -> Samples | None:
    """Generate with a run's model, and write to `out`. Without `out`, return the samples.

    They have `items` (uint8 arrays of H×W×C, texts, or int16 arrays of frames × channels),
    `labels` and `captions`. The run may be live. `recipe` is for a class that the run cannot find
    itself, such as one from a notebook's cell.
    """
    if count is not None and count < 1:
        raise InputError(f"count must be at least 1, not {count}.")
    if adm and out is None:
        raise InputError("adm=True is a form of file, so it needs out=FILE.npz.")
    hardware = Hardware(gpus_per_worker, cpus_per_worker, accelerator_type)
    launcher = pool_launcher(workers, address, hardware)
    changes, report = settings or {}, Display()
    prompts = [prompts] if isinstance(prompts, str) else list(prompts)
    subject = "The number of prompts" if prompts and not count else "--count"
    count = count or len(prompts) or _DEFAULT_COUNT
    if out is None:
        limits.SHOWN_SAMPLES.check(count, subject)
    write = None if out is None else sample_writer(os.fspath(out), count, subject, adm)
    loader = ModelLoader.open(run_dir, changes, recipe=recipe, new_code=new_code, report=report)
    check_prompts(loader.recipe_type, "sample", bool(prompts), "--prompt or --prompts")
    if "preview_prompts" in changes.keys() - loader.recipe_type.Options.model_fields.keys():
        raise InputError("preview_prompts is for training. Here, give --prompt or --prompts.")
    if count < len(prompts):
        report(Warned(f"With --count {count}, not all of the {len(prompts):,} prompts are used."))
    weights = weights_name(weights) if weights else loader.default_weights(report)
    checkpoint = loader.read_checkpoint(step, [weights], report)
    source = describe_weights(weights, checkpoint.manifest.step)
    is_shared = launcher.options.shares_tasks
    start = _Sampling(loader, checkpoint, weights, count, seed, labels, prompts, is_shared).start
    del checkpoint

    stored = loader.config.settings
    with contextlib.closing(launcher), launcher.pool(start, report, stored.threads) as map_tasks:
        starts = range(0, count, stored.sample_batch_size)
        batches = _with_progress(of_one_form(map_tasks(starts), "sample"), count)
        if write is None:
            return Samples.join(batches)
        where = write(batches)
    report(Info(f"Wrote {counted(count, 'sample')} from {source} to {where}"))
    return None


@dataclass
class _Sampling:
    """A task is the position of a batch's first sample."""

    loader: ModelLoader
    checkpoint: Checkpoint
    weights: str
    count: int
    seed: int
    labels: str | Sequence[int | str] | None
    prompts: Sequence[str]
    is_shared: bool  # among several workers

    @contextlib.contextmanager
    def start(self, device: torch.device, report: EventSink) -> Iterator[DoTask]:
        with self.loader.build(self.checkpoint, self.weights, device, report) as setup:
            del self.checkpoint  # to free its memory, since the model has its own copy
            require_sample(setup.recipe)
            classes = () if self.labels is None else class_numbers(self.labels, setup)
            model = setup.model.eval()
            sampler = Sampler(setup, model, self.count, self.seed, classes, self.prompts)
            if self.is_shared:
                require_repeatable(lambda n: replace(sampler, count=n).batch_at(0), setup.settings)
            yield sampler.batch_at


def _with_progress(batches: Iterable[Samples], count: int) -> Iterator[Samples]:
    with progress_bar("Drawing samples", count) as advance:
        for batch in batches:
            if not batch.were_finite:
                raise UnbrokenError(
                    "sample() returned values that are not finite. Is the guidance too high, or "
                    "has the run diverged? An earlier --step may do."
                )
            yield batch
            advance(len(batch.items))
