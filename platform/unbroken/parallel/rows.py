"""Giving every worker the rows that all microbatches were encoded to."""

from collections.abc import Mapping

import torch
from torch import Tensor

from unbroken.parallel.group import WorkerGroup


def gather_rows(group: WorkerGroup, mine: Mapping[int, list[Tensor]]) -> dict[int, list[Tensor]]:
    """Each microbatch's contiguous tensors, in order. The host does not wait for its GPU."""
    if group.size == 1:
        return dict(sorted(mine.items()))
    layouts = group.gather({n: [(tuple(t.shape), t.dtype) for t in own] for n, own in mine.items()})
    sizes = [
        [
            torch.Size(shape).numel() * dtype.itemsize
            for own in each.values()
            for shape, dtype in own
        ]
        for each in layouts
    ]
    as_bytes = [tensor.view(-1).view(torch.uint8) for own in mine.values() for tensor in own]
    missing = max(map(sum, sizes)) - sum(sizes[group.rank])
    padding = torch.zeros(missing, dtype=torch.uint8, device=group.device)
    everyone = group.gather_on_device(torch.cat([*as_bytes, padding]))
    found = {}
    for layout, lengths, packed in zip(layouts, sizes, everyone, strict=True):
        parts = iter(packed[: sum(lengths)].split(lengths))
        for number, own in layout.items():  # a clone is aligned for any dtype
            found[number] = [next(parts).clone().view(dtype).view(shape) for shape, dtype in own]
    return dict(sorted(found.items()))
