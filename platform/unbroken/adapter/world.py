"""Where this process stands in the caller's torch.distributed group, if there is one."""

import torch
import torch.distributed as dist

from unbroken.reduction.team import Team


def current_team() -> Team:
    if not (dist.is_available() and dist.is_initialized()):
        return Team(0, 1, torch.device("cpu"))
    device = torch.device("cuda" if dist.get_backend() == "nccl" else "cpu")
    return Team(dist.get_rank(), dist.get_world_size(), device)
