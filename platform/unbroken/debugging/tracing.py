"""One worker of a check: the real training function, with a record of all that it computes."""

import dataclasses
import itertools
import os
import pickle
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import IterableDataset, Subset

from unbroken.checkpointing.shelf import Shelf
from unbroken.debugging import bits
from unbroken.errors import InputError, WorkerLostError, explain
from unbroken.events import Event, Saved, Warned
from unbroken.recipes.recipe import Recipe
from unbroken.storage import open_folder
from unbroken.training.arithmetic import local_device
from unbroken.training.function import run_job
from unbroken.training.job import Job, Worker
from unbroken.training.losses import as_floats, named_losses

_VALIDATION_PASSES = 3
# Attributes only give hints, so a data set that one of them holds need not be read through.
_MOST_LEAVES = 200
_MOST_ELEMENTS = 100_000


class Piece(NamedTuple):
    batch: str  # a digest
    losses: dict[str, float]
    attributes: dict[str, str]  # digests of what the recipe could see as its loss began


@dataclass
class Trace:
    pieces: dict[int, list[Piece]] = field(default_factory=dict)  # by step
    states: dict[int, dict[str, str]] = field(default_factory=dict)  # digests of each checkpoint
    generators: set[str] = field(default_factory=set)  # the attributes that are
    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    is_bad_input: bool = False

    def extend(self, other: "Trace") -> None:
        """By that of the next worker, or of a later resume."""
        for step, pieces in other.pieces.items():
            self.pieces.setdefault(step, []).extend(pieces)
        self.states |= other.states
        self.generators |= other.generators
        self.warnings += [text for text in other.warnings if text not in self.warnings]
        if other.error and not self.error:
            self.error, self.is_bad_input = other.error, other.is_bad_input


def trace_worker(job: Job, rank: int, size: int, out: Path) -> None:
    """In a process of its own. Leaves its Trace in `out`, whose folder the group shares."""
    trace, shelf = Trace(), Shelf(open_folder(job.location))

    def report(event: Event) -> None:
        if isinstance(event, Warned):
            trace.warnings.append(event.text)
        elif isinstance(event, Saved):  # the next save waits for this, and only that prunes it
            trace.states[event.step] = _digests(shelf.load(event.step).parts)

    try:
        if size > 1:
            _join(rank, size, out.with_name("meeting"))
        recipe = dataclasses.replace(job.recipe, loaded=_traced(job.recipe.load(), trace))
        worker = Worker(rank, size, local_device(), report, lambda: None)
        run_job(dataclasses.replace(job, recipe=recipe), worker)
        if size > 1:
            dist.barrier()  # gloo may still be sending for us
    except (Exception, SystemExit) as error:  # noqa: BLE001 (told by the check)
        trace.error, trace.is_bad_input = explain(error), isinstance(error, InputError)
        if isinstance(error, WorkerLostError):
            out = out.with_name(f"lost-{out.name}")  # the cause lies with another worker
    draft = out.with_name(f"draft-{rank}")
    draft.write_bytes(pickle.dumps(trace))
    draft.rename(out)
    if trace.error:
        os._exit(1)


def _join(rank: int, size: int, meeting: Path) -> None:
    # As Ray Train sets them, for a recipe that asks the environment who it is.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = dist.FileStore(str(meeting), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)


def _digests(parts: dict[str, Any]) -> dict[str, str]:
    return {
        bits.name_of(part, path): bits.digest(leaf)
        for part in sorted(parts, key=bits.in_reading_order)
        for path, leaf in bits.promised(part, parts[part]).items()
    }


def _traced(base: Any, trace: Trace) -> type[Recipe]:
    training_sets = []

    class Traced(base):  # type: ignore[misc]
        def datasets(self) -> Any:
            found = super().datasets()
            if not isinstance(found, tuple | list) or len(found) != 2:
                return found  # the training function says what is wrong with it
            training_sets.append(found[0])
            one_pass = self.settings.val_batch_size or -(
                -self.settings.batch_size // self.settings.microbatches
            )
            return found[0], _shortened(found[1], _VALIDATION_PASSES * one_pass)

        def loss(self, model: nn.Module, batch: Any) -> Any:
            if not torch.is_grad_enabled():  # a validation, which the log records
                return super().loss(model, batch)
            seen = {name: value for name, value in _attributes(self, base, model, training_sets)}
            trace.generators |= {
                n for n, value in seen.items() if isinstance(value, bits.GENERATORS)
            }
            before = bits.joint_digest(batch), {name: _glance(v) for name, v in seen.items()}
            returned = super().loss(model, batch)
            piece = Piece(before[0], as_floats(named_losses(returned)), before[1])
            trace.pieces.setdefault(self.step + 1, []).append(piece)
            return returned

    Traced.__name__ = base.__name__
    return Traced


def _shortened(dataset: Any, size: int) -> Any:
    can_cut = hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)
    return Subset(dataset, range(size)) if can_cut and len(dataset) > size else dataset


def _attributes(
    recipe: Recipe, base: Any, model: nn.Module, training_sets: list[Any]
) -> Iterator[tuple[str, Any]]:
    """The usual hiding places of state, under the names that a user would look for."""
    places = [(f"{owner.__name__}.", vars(owner)) for owner in reversed(type(recipe).__mro__)]
    places += [("self.", vars(recipe)), ("global ", getattr(base.loss, "__globals__", {}))]
    places += [(f"{type(data).__name__}.", getattr(data, "__dict__", {})) for data in training_sets]
    for path, module in model.named_modules(prefix="model"):
        own = {name: value for name, value in vars(module).items() if name not in _IN_ANY_MODULE}
        unsaved = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
        places.append((f"{path}.", own | unsaved))
    for prefix, values in places:
        yield from ((prefix + name, v) for name, v in values.items() if not name.startswith("__"))


def _glance(value: Any) -> str:
    some = (leaf for _, leaf in itertools.islice(bits.leaves(value), _MOST_LEAVES))
    return bits.joint_digest([leaf for leaf in some if _elements(leaf) <= _MOST_ELEMENTS])


def _elements(leaf: Any) -> int:
    if isinstance(leaf, torch.Tensor):
        return leaf.numel()
    return (
        leaf.size
        if isinstance(leaf, np.ndarray)
        else len(leaf)
        if isinstance(leaf, set | frozenset | str | bytes)
        else 1
    )


_IN_ANY_MODULE = set(vars(nn.Module()))
