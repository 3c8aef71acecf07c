"""`unbroken.precompute`: running a function over a data set, into Parquet shards.

Which examples make up a batch and a shard, and each batch's seeds, are fixed before any work is
shared out. A shard is written whole or not at all. So the files do not depend on the workers, and
a second call has only to write those that are missing.
"""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from unbroken.datasets.batches import Batches, BatchRequest, Collate, to_device
from unbroken.datasets.order.arrangement import arrangement_of
from unbroken.datasets.sources import precomputed
from unbroken.datasets.sources.formats.parquet_writing import Row, encoded, rows_of, table_of
from unbroken.datasets.sources.formats.shard_format import block_bytes_for
from unbroken.datasets.sources.listing import is_ignored
from unbroken.datasets.sources.precomputed import PrecomputeRecord, SplitPlan, read_record
from unbroken.determinism.digests import joint_digest
from unbroken.determinism.numerics import numerics
from unbroken.determinism.randomness import seed_generators
from unbroken.errors import InputError, os_errors_as_input
from unbroken.launch.display import Display
from unbroken.launch.launcher import launcher_for
from unbroken.launch.options import Hardware, LaunchOptions, parse_workers
from unbroken.launch.tasks import DoTask, MapTasks
from unbroken.monitoring.events import EventSink, Info, Warned
from unbroken.monitoring.progress_bar import progress_bar
from unbroken.recipes.reference import refuse_while_importing_a_recipe
from unbroken.run.outputs import sole_writer
from unbroken.settings.config import resolve
from unbroken.settings.schema import Options, Settings
from unbroken.storage import open_folder
from unbroken.storage.folder import Folder
from unbroken.storage.location import Location, LocationLike
from unbroken.wording import counted, listed

# Begins the file names of a single data set. It names no split, so `out` may be called train.
_FORMER_HOLD_OUT = " If unbroken 0.2 made them from images, try load_images(..., data_rules=1)."
_ONE_SET = "part"
_MOST_SHARD_BYTES = 2**27
_LEAST_SHARDS = 64  # where there are as many batches, so that many workers can help


def precompute(
    dataset: Any,
    function: Callable[..., Any],
    out: LocationLike,
    *,
    batch_size: int = 64,
    collate: Collate | None = None,
    seed: int = 0,
    skip_damaged: bool = False,
    loader_workers: int = 0,
    workers: int | None = None,
    local: bool = False,
    address: str | None = None,
    gpus_per_worker: float | None = None,
    cpus_per_worker: float | None = None,
    accelerator_type: str | None = None,
) -> None:
    """Store `function` of every batch in the folder `out`, as shards that `load_shards` reads.

    `dataset` is a map-style data set, or a pair (train, validation or None). `function` takes a
    batch on the worker's device, and returns a dict with a tensor or a list for each column. It may
    be an nn.Module, which is moved to the device, or a class, which each worker builds once.
    After a kill, the same call goes on. The files are the same on any number of workers.
    """
    refuse_while_importing_a_recipe()
    hardware = Hardware(gpus_per_worker, cpus_per_worker, accelerator_type)
    options = LaunchOptions(parse_workers(workers), local, address=address, hardware=hardware)
    given = {"batch_size": batch_size, "seed": seed, "loader_workers": loader_workers}
    settings = resolve(Options, {"precision": "fp32"}, given).settings
    if not callable(function):
        raise InputError(f"precompute takes a function of a batch, not {function!r:.60}.")
    is_pair = isinstance(dataset, tuple) and len(dataset) == 2
    sets = zip(("train", "validation"), dataset, strict=True) if is_pair else [(_ONE_SET, dataset)]
    splits = {
        name: Batches(own, collate, "given", skip_damaged)
        for name, own in sets
        if own is not None or name != "validation"
    }
    folder = open_folder(out)
    _stored_record(folder)  # so that a wrong folder is refused before any worker starts
    start = _Work(splits, function, settings, folder.location).start
    with (
        contextlib.closing(Display()) as report,
        launcher_for(options).pool(start, report, settings.threads) as run,
    ):
        plans = dict(run([_Task(name) for name in splits]))
        planned = PrecomputeRecord(batch_size=batch_size, seed=seed, splits=plans)
        record = _agreed(folder, planned)
        if _missing(folder, record):
            with sole_writer(folder):
                record = _agreed(folder, planned)  # another call may have come in between
                _write_missing(folder, record, run, report)
        shards = counted(record.shard_count, "shard")
        report(Info(f"{folder.show_relative()} has all its {shards}."))


class _Task(NamedTuple):
    """Write the shard of this `number`. With no plan, make one from the split's first batch."""

    split: str
    plan: SplitPlan | None = None
    number: int = 0


@dataclass
class _Work:
    splits: dict[str, Batches]
    function: Callable[..., Any]
    settings: Settings
    out: Location

    @contextlib.contextmanager
    def start(self, device: torch.device, _report: EventSink) -> Iterator[DoTask]:
        with numerics(self.settings, device), torch.no_grad():
            if inspect.isclass(self.function):
                seed_generators(self.settings.seed, "init")
                build: Any = self.function
                self.function = build()
            if isinstance(self.function, nn.Module):
                self.function.to(device).eval()
            yield functools.partial(self._do, device)

    def _do(self, device: torch.device, task: _Task) -> Any:
        if task.plan is None:
            return task.split, self._plan(task.split, device)
        size, folder = task.plan.shard_size, open_folder(self.out)
        examples = range(task.plan.examples)[task.number * size : (task.number + 1) * size]
        rows, damaged = self._rows(task.split, examples, device)
        content = encoded(table_of(rows), task.plan.row_group_size)
        name = task.plan.shard_name(task.split, task.number)
        with os_errors_as_input(f"Cannot write {folder.show(name)}"):
            folder.write(name, content)
        return damaged

    def _plan(self, split: str, device: torch.device) -> SplitPlan:
        arrangement = arrangement_of(self.splits[split].dataset, split, is_part=True)
        batch_size = self.settings.batch_size
        rows: list[Row] = []
        for start in range(0, arrangement.size, batch_size):  # past batches that are all damaged
            if rows := self._rows(split, range(arrangement.size)[start:][:batch_size], device)[0]:
                break
        table = table_of(rows)
        row_bytes = max(table.nbytes / max(len(rows), 1), 1)
        most = min(_MOST_SHARD_BYTES / row_bytes, arrangement.size / _LEAST_SHARDS)
        return SplitPlan(
            examples=arrangement.size,
            fingerprint=arrangement.fingerprint,
            first_results=joint_digest(rows),
            shard_size=math.ceil(most / batch_size) * batch_size,
            row_group_size=math.ceil(block_bytes_for(row_bytes * arrangement.size) / row_bytes),
        )

    def _rows(
        self, split: str, examples: range, device: torch.device
    ) -> tuple[list[Row], list[str]]:
        """The results in the examples' order, and the examples that were left out."""
        batches, settings, function = self.splits[split], self.settings, self.function
        passes = batches.passes(np.arange(examples.start, examples.stop), settings.batch_size)
        requests = [BatchRequest((settings.seed, split, int(own[0])), own) for own in passes]
        rows: dict[int, Row] = {}
        left_out: list[str] = []
        stream = batches.stream(requests, settings.loader_workers, pin=device.type == "cuda")
        with contextlib.closing(stream):
            for (key, indices), (batch, damaged) in zip(requests, stream, strict=True):
                left_out += (example.text for example in damaged)
                if kept := sorted({*indices.tolist()} - {example.position for example in damaged}):
                    seed_generators(*key, "function")
                    results = rows_of(function(to_device(batch, device)), len(kept))
                    rows.update(zip(kept, results, strict=True))
        return [rows[index] for index in sorted(rows)], left_out


def _stored_record(folder: Folder) -> PrecomputeRecord | None:
    if stored := read_record(folder):
        return stored
    with os_errors_as_input(f"Cannot use {folder}"):
        if others := [name for name in folder.list() if not is_ignored(name)]:
            raise InputError(f"{folder} holds {listed(sorted(others))}. Give a new folder as out.")
    return None


def _agreed(folder: Folder, planned: PrecomputeRecord) -> PrecomputeRecord:
    """The record to follow. Shards of two different computations must never mix."""
    stored = _stored_record(folder)
    with os_errors_as_input(f"Cannot use {folder}"):
        if stored is None or all(map(is_ignored, folder.list())):
            return planned
    for what, read in (
        ("another batch_size or seed", lambda r: (r.batch_size, r.seed)),
        ("other data", lambda r: {n: (p.examples, p.fingerprint) for n, p in r.splits.items()}),
        (
            "another function or machine, which gave other bits for the first batch",
            lambda r: {name: plan.first_results for name, plan in r.splits.items()},
        ),
    ):
        if read(stored) != read(planned):
            hint = _FORMER_HOLD_OUT if what == "other data" else ""
            raise InputError(
                f"The shards in {folder} were made with {what}. Give a new folder.{hint}"
            )
    return stored


def _missing(folder: Folder, record: PrecomputeRecord) -> list[_Task]:
    with os_errors_as_input(f"Cannot use {folder}"):
        present = folder.list()
    return [
        _Task(split, plan, number)
        for split, plan in record.splits.items()
        for number in range(plan.shard_count)
        if plan.shard_name(split, number) not in present
    ]


def _write_missing(
    folder: Folder, record: PrecomputeRecord, run: MapTasks, report: EventSink
) -> None:
    missing = _missing(folder, record)
    with os_errors_as_input(f"Cannot write to {folder}"):
        folder.clear_unfinished()
        if present := record.shard_count - len(missing):
            report(Info(f"{present:,} of {record.shard_count:,} shards are there already."))
        else:
            folder.write(precomputed.NAME, record.as_stored())
    left_out: list[str] = []
    with progress_bar("Writing shards", len(missing)) as advance:
        for damaged in run(missing):
            left_out += damaged
            advance(1)
    if left_out:
        count = counted(len(left_out), "damaged example")
        report(Warned(f"This call left out {count}: {listed(sorted(left_out))}."))
