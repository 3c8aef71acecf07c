"""Working inside the caller's own torch.distributed group and DistributedDataParallel models."""

import weakref
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from unbroken.determinism.randomness import CPU
from unbroken.monitoring.events import EventSink, Warned
from unbroken.parallel.group import WorkerGroup

_already_fixed: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def fix_reduction_order(model: nn.Module, report: EventSink) -> None:
    """Make DistributedDataParallel (DDP) add gradients in the same order after a resume.

    DDP regroups its buckets after its first step, and an all-reduce's order depends on where in a
    bucket a number lies. So on three or more workers, the first step after a resume would differ
    from an uninterrupted run's. Adding by rank, in a fixed tree, does not depend on the buckets.
    """
    for wrapper in model.modules():
        if not isinstance(wrapper, DistributedDataParallel) or wrapper in _already_fixed:
            continue
        process_group = wrapper.process_group
        if process_group.size() <= 2:  # a + b equals b + a to the bit
            continue
        try:
            group = WorkerGroup(
                process_group.rank(), process_group.size(), wrapper.device, process_group
            )
            wrapper.register_comm_hook(group, _average_in_tree_order)
        except RuntimeError:
            report(Warned("The model has its own communication hook, so resumes may not be exact."))
        _already_fixed.add(wrapper)


def _average_in_tree_order(
    group: WorkerGroup, bucket: dist.GradBucket
) -> torch.futures.Future[Tensor]:
    gradients = bucket.buffer()
    padded = nn.functional.pad(gradients / group.size, (0, -len(gradients) % group.size))
    group.finish_tree([[range(rank, rank + 1)] for rank in range(group.size)], [padded], padded)
    devices = [gradients.device] if gradients.is_cuda else None
    result: torch.futures.Future[Tensor] = torch.futures.Future(devices=devices)  # type: ignore[arg-type]
    result.set_result(gradients.copy_(padded[: len(gradients)]))
    return result


def current_group(models: Iterable[nn.Module] = ()) -> WorkerGroup:
    """The caller's group. `models` show this rank's GPU, which need not be the current device."""
    if not (dist.is_available() and dist.is_initialized()):
        return WorkerGroup(0, 1, CPU)
    return WorkerGroup(dist.get_rank(), dist.get_world_size(), _message_device(models))


def _message_device(models: Iterable[nn.Module]) -> torch.device:
    # `get_backend` would return "undefined" after a plain `init_process_group()`.
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
    if "cpu" in kinds:
        return CPU
    used = (weight.device for model in models for weight in model.parameters())
    return next((device for device in used if device.type in kinds), torch.device(kinds[0]))
