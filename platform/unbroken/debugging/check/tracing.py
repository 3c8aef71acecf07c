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

from unbroken import torch_private
from unbroken.checkpointing.state_dicts import plain_state_dict
from unbroken.debugging import bits
from unbroken.determinism import digests
from unbroken.determinism.randomness import GENERATORS
from unbroken.errors import InputError, WorkerLostError, explain
from unbroken.monitoring.events import Event, Outcome, Saved, Started, Stepped, Warned
from unbroken.parallel.group import WorkerGroup
from unbroken.recipes.losses import as_floats
from unbroken.recipes.recipe import Recipe
from unbroken.run.run import RunReader
from unbroken.storage import open_folder
from unbroken.storage.location import Location
from unbroken.training.observer import Observer
from unbroken.training.state import State
from unbroken.worker.job import Job, Worker
from unbroken.worker.training_function import run_job

_VALIDATION_BATCHES = 3  # enough for every worker to get one
_MODULE_INTERNALS = set(vars(nn.Module()))
# Limits on how much of an attribute is hashed, since it may hold a whole data set.
_MAX_LEAVES = 200
_MAX_ELEMENTS = 100_000


class MicrobatchTrace(NamedTuple):
    batch: str  # a digest
    losses: dict[str, float]
    attributes: dict[str, str]  # digests of the recipe's `_attributes` when loss() was called


@dataclass
class Trace:
    # By step, phase and number.
    microbatches: dict[int, dict[str, dict[int, MicrobatchTrace]]] = field(default_factory=dict)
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
                known = self.microbatches.setdefault(step, {})
                known[phase] = microbatches | known.get(phase, {})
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
            observe = functools.partial(_TracingObserver, trace)
            outcome = run_job(job, dataclasses.replace(worker, report=report, observe=observe))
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


class _TracingObserver(Observer):
    def __init__(self, trace: Trace, state: State) -> None:
        self._trace, self._state, setup = trace, state, state.setup
        batch_size = setup.config.settings.val_batch_size or setup.config.settings.batch_size
        data = setup.data
        data.validation_size = min(data.validation_size, _VALIDATION_BATCHES * batch_size)
        if state.step == 0:
            with state.layout.editable():
                trace.states[0] = _digests({"model": plain_state_dict(state.model)})

    def before_forward(self, phase: str, microbatch: int, batch: Any) -> None:
        setup = self._state.setup
        seen = _attributes(setup.recipe, setup.model, setup.data.train.dataset)
        self._trace.generators.update(k for k, v in seen.items() if isinstance(v, GENERATORS))
        self._attributes = {name: _quick_digest(value) for name, value in seen.items()}
        self._batch = digests.joint_digest(batch)

    def after_backward(
        self, phase: str, microbatch: int, losses: Mapping[str, Any], weight: float
    ) -> None:
        phases = self._trace.microbatches.setdefault(self._state.step + 1, {})
        trace = MicrobatchTrace(self._batch, as_floats(losses), self._attributes)
        phases.setdefault(phase, {})[microbatch] = trace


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
        unsaved = {
            n: getattr(module, n, None) for n in torch_private.non_persistent_buffers(module)
        }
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
