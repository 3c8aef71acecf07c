"""Making DistributedDataParallel add gradients in the same order after a resume.

It regroups its buckets after its first step, and an all-reduce's order depends on where in a
bucket a number lies. So with three or more workers, the first step after a resume differs from the
same step of an unbroken run. Adding by rank, in a fixed tree, does not depend on the buckets.
"""

import weakref

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from unbroken.events import Report, Warned
from unbroken.reduction.team import Team

_already_fixed: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def fix_reduction_order(model: nn.Module, report: Report) -> None:
    for wrapper in model.modules():
        if not isinstance(wrapper, DistributedDataParallel) or wrapper in _already_fixed:
            continue
        group = wrapper.process_group
        if group.size() <= 2:  # two numbers add alike in either order
            continue
        try:
            team = Team(group.rank(), group.size(), wrapper.device, group)
            wrapper.register_comm_hook(team, _average_in_tree_order)
        except RuntimeError:
            report(Warned("The model has its own communication hook, so resumes may not be exact."))
        _already_fixed.add(wrapper)


def _average_in_tree_order(team: Team, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    gradients = bucket.buffer()
    padded = nn.functional.pad(gradients / team.size, (0, -len(gradients) % team.size))
    team.finish_tree([[range(rank, rank + 1)] for rank in range(team.size)], [padded], padded)
    devices = [gradients.device] if gradients.is_cuda else None
    result: torch.futures.Future[Tensor] = torch.futures.Future(devices=devices)  # type: ignore[arg-type]
    result.set_result(gradients.copy_(padded[: len(gradients)]))
    return result
