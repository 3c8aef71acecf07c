"""One worker of a check. It runs the real training function, and records what that computes."""

import dataclasses
import functools
import itertools
import json
import os
import signal
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import nn
from torch.utils.data import IterableDataset, Subset

from unbroken.checkpointing.state_dicts import plain_state_dict
from unbroken.debugging import bits
from unbroken.determinism import digests
from unbroken.determinism.randomness import GENERATORS
from unbroken.errors import InputError, WorkerLostError, explain
from unbroken.monitoring.events import Event, Outcome, Saved, Started, Stepped, Warned
from unbroken.parallel.group import WorkerGroup
from unbroken.recipes.losses import as_floats, named_losses
from unbroken.recipes.phase import Loss, Phase, checked_phases
from unbroken.recipes.recipe import Recipe, overrides
from unbroken.run.run import RunReader
from unbroken.settings.schema import Settings
from unbroken.storage import open_folder
from unbroken.storage.location import Location
from unbroken.worker.job import Job, Worker
from unbroken.worker.training_function import run_job

_VALIDATION_BATCHES = 3  # enough for every worker to get one
_MODULE_INTERNALS = set(vars(nn.Module()))
# Limits on how much of an attribute is hashed, since it may hold a whole data set.
_MAX_LEAVES = 200
_MAX_ELEMENTS = 100_000


class MicrobatchTrace(NamedTuple):
    seed: int  # tells it from the step's other microbatches
    batch: str  # a digest
    losses: dict[str, float]
    attributes: dict[str, str]  # digests of the recipe's `_attributes` when loss() was called


@dataclass
class Trace:
    # By step, and then by phase.
    microbatches: dict[int, dict[str, list[MicrobatchTrace]]] = field(default_factory=dict)
    states: dict[int, dict[str, str]] = field(default_factory=dict)  # digests of each checkpoint
    generators: set[str] = field(default_factory=set)  # the attributes that are random generators
    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    is_bad_input: bool = False

    def record_error(self, error: BaseException) -> None:
        if not self.error:
            self.error, self.is_bad_input = explain(error), isinstance(error, InputError)

    def extend(self, other: "Trace") -> None:
        """Add the trace of the next worker, or of a later resume."""
        for step, phases in other.microbatches.items():
            for phase, microbatches in phases.items():
                known = self.microbatches.setdefault(step, {}).setdefault(phase, [])
                for microbatch in microbatches:
                    if all(microbatch.seed != each.seed for each in known):  # else a stand-in
                        known.append(microbatch)
        self.states |= other.states
        self.generators |= other.generators
        self.warnings += [text for text in other.warnings if text not in self.warnings]
        if other.error and not self.error:
            self.error, self.is_bad_input = other.error, other.is_bad_input


@dataclass(frozen=True)
class Tracer:
    """A training function. Each worker leaves its Trace in the folder `results`."""

    results: Location
    kill_in_step: int | None

    def __call__(self, job: Job, worker: Worker) -> Outcome:
        trace, checkpoints = Trace(), RunReader(job.location).checkpoints

        def report(event: Event) -> None:
            if isinstance(event, Warned):
                trace.warnings.append(event.text)
            elif isinstance(event, Saved) and event.step:  # the next save waits for this
                trace.states[event.step] = _digests(checkpoints.load(event.step).parts)
            elif isinstance(event, Started | Stepped):
                worker.report(event)
                if isinstance(event, Stepped) and event.step == self.kill_in_step:
                    self._die_once()

        try:
            recipe = dataclasses.replace(job.recipe, loaded=_traced(job.recipe.load(), trace))
            traced = dataclasses.replace(job, recipe=recipe)
            outcome = run_job(traced, dataclasses.replace(worker, report=report))
        except WorkerLostError:
            raise  # the cause lies with another worker
        except (Exception, SystemExit) as error:
            trace.record_error(error)
            self._save(trace, worker.rank)
            raise
        self._save(trace, worker.rank)
        # A barrier: a worker that left early would look dead to the others, and all traces must
        # be saved before rank 0 returns.
        WorkerGroup(worker.rank, worker.world_size, worker.device).gather(None)
        return outcome

    def traces(self) -> list[Trace]:
        """The workers' traces, in order of rank."""
        folder = open_folder(self.results)
        names = sorted(name for name in folder.list() if name.endswith(".json"))
        return [TypeAdapter(Trace).validate_python(json.loads(folder.read(name))) for name in names]

    def _save(self, trace: Trace, rank: int) -> None:
        content = json.dumps(dataclasses.asdict(trace), default=sorted)
        open_folder(self.results).write(f"{rank:06d}.json", content.encode())

    def _die_once(self) -> None:
        if "killed" not in (folder := open_folder(self.results)).list():
            folder.write("killed", b"")
            os.kill(os.getpid(), signal.SIGKILL)


def _digests(parts: dict[str, Any]) -> dict[str, str]:
    return {
        digests.name_of(part, path): digests.digest(leaf)
        for part in sorted(parts, key=bits.part_sort_key)
        for path, leaf in bits.comparable_leaves(part, parts[part]).items()
    }


def _traced(base: Any, trace: Trace) -> type[Recipe]:
    """A subclass of the recipe that fills in `trace`, and validates on only a few batches."""
    training_set = None
    trained: set[int] = set()  # the ids of the trainable weights, of which a validation has copies

    def traced_loss(recipe: Recipe, phase: str, loss: Loss, model: nn.Module, batch: Any) -> Any:
        if trained.isdisjoint(map(id, model.parameters())):  # a validation, which the log records
            return loss(model, batch)
        if recipe.step == 0 and 0 not in trace.states:
            trace.states[0] = _digests({"model": plain_state_dict(model)})
        seen = _attributes(recipe, model, training_set)
        trace.generators.update(k for k, v in seen.items() if isinstance(v, GENERATORS))
        seed, data = torch.initial_seed(), digests.joint_digest(batch)
        attributes = {name: _quick_digest(value) for name, value in seen.items()}
        returned = loss(model, batch)
        microbatch = MicrobatchTrace(seed, data, as_floats(named_losses(returned)), attributes)
        trace.microbatches.setdefault(recipe.step + 1, {}).setdefault(phase, []).append(microbatch)
        return returned

    class Traced(base):  # type: ignore[misc]
        def datasets(self) -> Any:
            nonlocal training_set
            found = super().datasets()
            if not isinstance(found, tuple | list) or len(found) != 2:
                return found  # the training function says what is wrong with it
            training_set = found[0]
            return training_set, _shortened(found[1], self.settings)

        def build_model(self) -> Any:
            model = super().build_model()
            if isinstance(model, nn.Module):
                trained.update(id(weight) for weight in model.parameters() if weight.requires_grad)
            return model

        if overrides(base, "build_phases"):

            def build_phases(self, model: nn.Module) -> dict[str, Phase]:
                return {
                    name: dataclasses.replace(
                        phase, loss=functools.partial(traced_loss, self, name, phase.loss)
                    )
                    for name, phase in checked_phases(super().build_phases(model)).items()
                }

        else:

            def loss(self, model: nn.Module, batch: Any) -> Any:
                return traced_loss(self, "", super().loss, model, batch)

    Traced.__name__ = base.__name__
    return Traced


def _shortened(validation: Any, settings: Settings) -> Any:
    size = _VALIDATION_BATCHES * (settings.val_batch_size or settings.batch_size)
    can_cut = hasattr(validation, "__len__") and not isinstance(validation, IterableDataset)
    return Subset(validation, range(size)) if can_cut and len(validation) > size else validation


def _attributes(recipe: Recipe, model: nn.Module, dataset: Any) -> dict[str, Any]:
    """Where a recipe may keep state. These give only hints, as a timer or a cache may differ."""
    places: list[tuple[str, Mapping[str, Any]]] = [("self.", vars(recipe))]
    for owner in type(recipe).__mro__:
        places.append((f"{owner.__name__}.", vars(owner)))
        if not owner.__module__.startswith("unbroken."):
            places += [("global ", getattr(v, "__globals__", {})) for v in vars(owner).values()]
    places.append((f"{type(dataset).__name__}.", getattr(dataset, "__dict__", {})))
    for path, module in model.named_modules(prefix="model"):
        own = {name: value for name, value in vars(module).items() if name not in _MODULE_INTERNALS}
        unsaved = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
        places.append((f"{path}.", own | unsaved))
    return {
        prefix + name: value
        for prefix, values in places
        for name, value in values.items()
        if not name.startswith("__")
    }


def _quick_digest(value: Any) -> str:
    """A digest of the value's first leaves, leaving out the large ones."""
    some = itertools.islice(digests.leaves(value), _MAX_LEAVES)
    return digests.joint_digest([leaf for _, leaf in some if _size(leaf) <= _MAX_ELEMENTS])


def _size(leaf: Any) -> int:
    match leaf:
        case torch.Tensor():
            return leaf.numel()
        case np.ndarray():
            return leaf.size
        case str() | bytes():
            return len(leaf)
        case set() | frozenset():
            return len(leaf) * _MAX_ELEMENTS // _MAX_LEAVES
    return 1
