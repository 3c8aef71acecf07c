"""The training function of a dry run: a few real steps that store nothing, and what they show."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from unbroken.checkpointing.frozen import frozen_parameters, without_weights
from unbroken.checkpointing.parts import record_of
from unbroken.checkpointing.staging import Staging
from unbroken.datasets.batches import Batches, BatchRequest
from unbroken.determinism.digests import is_plain, leaves
from unbroken.monitoring.events import Outcome
from unbroken.parallel.group import WorkerGroup
from unbroken.recipes.setup import Setup
from unbroken.storage.location import Location
from unbroken.training.state import State
from unbroken.wording import counted, listed, shortened
from unbroken.worker.job import Job, Worker
from unbroken.worker.meter import peak_memory
from unbroken.worker.training_function import run_job


@dataclass(frozen=True)
class Measured(Outcome):
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True)
class DryRun:
    run: Location | None  # a stored run to go on from. The job's own location is a scratch folder.

    def __call__(self, job: Job, worker: Worker) -> Outcome:
        states: dict[str, State] = {}  # an audit may start again with a new one
        job = dataclasses.replace(job, location=self.run or job.location)
        outcome = run_job(job, dataclasses.replace(worker, observe=lambda s: states.update(last=s)))
        if outcome.signal:
            return outcome
        state, group = states["last"], WorkerGroup(worker.rank, worker.world_size, worker.device)
        own = _checkpoint_bytes(state) if state.is_sharded or not group.rank else 0
        sizes, hosts, gpus = zip(*group.gather((own, *peak_memory(worker.device))), strict=True)
        facts = {
            "workers": group.size,
            "data": {} if group.rank else _data(state.setup),
            **_weights(state),
            "peak_memory": max(hosts),
            "peak_gpu_memory": max(gpus),
            "checkpoint_size": sum(sizes),
        }
        return Measured(**vars(outcome), facts=facts)


def _checkpoint_bytes(state: State) -> int:
    """This worker's share. The copy counts towards the peak memory, as that of a real save does."""
    once = frozen_parameters(state.model) if state.setup.settings.save_frozen == "once" else {}
    staged = Staging().copy(without_weights(state.own_parts(), once))
    return sum(record_of(part).size for part in staged.values())


def _weights(state: State) -> dict[str, int]:
    with state.layout.editable():  # where the weights have their whole shapes
        counts = [(each.numel(), each.requires_grad) for each in state.model.parameters()]
    trainable = sum(count for count, is_trainable in counts if is_trainable)
    return {"weights": sum(count for count, _ in counts), "trainable_weights": trainable}


def _data(setup: Setup) -> dict[str, str]:
    data = setup.data
    request = BatchRequest(("dry run",), data.order.microbatch(0, 0))
    parts = [_leaf(path, leaf) for path, leaf in leaves(data.train[request].batch)]
    epoch, _ = data.order.position(setup.config.settings.max_steps - 1)
    return {
        "training": _data_set(data.train),
        "validation": _data_set(data.validation) if data.validation else "none",
        "microbatch": listed(parts),
        "length": f"{counted(setup.config.settings.max_steps, 'step')}, into epoch {epoch + 1:,}",
    }


def _data_set(batches: Batches) -> str:
    dataset = batches.dataset
    if type(dataset).__module__.startswith("unbroken.") and "0x" not in (text := repr(dataset)):
        classes = getattr(dataset, "classes", ())
        return text.strip("<>") + (f" ({listed(classes)})" if classes else "")
    return f"{type(dataset).__name__} of {counted(batches.arrangement.size, 'example')}"


def _leaf(path: tuple[Any, ...], leaf: Any) -> str:
    name = "".join(f"[{key!r}]" for key in path)
    if not isinstance(leaf, torch.Tensor):
        return f"batch{name} {shortened(repr(leaf), 40)}"
    text = f"batch{name} {str(leaf.dtype).removeprefix('torch.')} {tuple(leaf.shape)}"
    if not (is_plain(leaf) and leaf.numel()) or leaf.is_complex():
        return text
    least, most = leaf.float().aminmax()
    return f"{text} from {least:.6g} to {most:.6g}"
