"""Joining the workers' results of a phase, without making the host wait for its GPU.

What the host knows travels in one message between the hosts. Gradients, buffers and losses travel
between the devices.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unbroken.parallel.buffers import Buffers
from unbroken.parallel.group import WorkerGroup
from unbroken.recipes.losses import as_floats
from unbroken.training.phases import Gradients

Losses = dict[int, Mapping[str, Any]]  # what the loss returned for each microbatch, by its number
Floats = dict[int, dict[str, float]]
_Listing = dict[int, dict[str, float | None]]  # None stands for a value that is on the GPU


class _Message(NamedTuple):
    losses: _Listing
    unused: set[int]  # the indices of the parameters that got no gradient
    stale: set[int]  # the buckets that were sent before their gradients were final
    communicated: bool  # whether the recipe called a collective
    piggyback: Any


def exchange(
    group: WorkerGroup,
    shares: Sequence[range],
    gradients: Gradients,
    buffers: Buffers,
    losses: Losses,
    communicated: bool,
) -> tuple[list[Tensor], Callable[[], Floats]]:
    """The summed gradients, and a function that reads the losses of every worker's microbatches."""
    buffers.exchange(shares)
    gradients.send(shares)
    if group.size == 1 and not group.has_gpus:
        floats = {number: as_floats(values) for number, values in losses.items()}
        return gradients.finish(gradients.unused), lambda: floats

    listing, on_gpu = _listed(losses, group)
    rider = group.piggyback.write() if group.size > 1 else None
    mine = (listing, gradients.unused, gradients.stale, communicated, rider)
    everyone = [_Message(*theirs) for theirs in group.gather(mine)]
    if group.size > 1:
        group.piggyback.delivered = [message.piggyback for message in everyone]
    group.recipe_communicates |= any(message.communicated for message in everyone)
    summed = gradients.finish(
        unused=set.intersection(*(message.unused for message in everyone)),
        stale=set.union(*(message.stale for message in everyone)),
    )
    return summed, _gather_losses([message.losses for message in everyone], on_gpu, group)


def _listed(losses: Losses, group: WorkerGroup) -> tuple[_Listing, list[Tensor]]:
    listing: _Listing = {number: {} for number in losses}
    on_gpu = []
    for number, values in losses.items():
        for name, value in values.items():
            if group.has_gpus and isinstance(value, Tensor) and value.device == group.device:
                on_gpu.append(value.reshape(1).double())
                listing[number][name] = None
            else:
                listing[number][name] = float(value)
    return listing, on_gpu


def _gather_losses(
    listings: list[_Listing], on_gpu: list[Tensor], group: WorkerGroup
) -> Callable[[], Floats]:
    counts = (sum(v is None for own in each.values() for v in own.values()) for each in listings)
    rows = torch.empty(group.size, 0, device="cpu")
    if width := max(counts):
        padding = torch.zeros(width - len(on_gpu), dtype=torch.float64, device=group.device)
        rows = group.gather_on_device(torch.cat([*on_gpu, padding]))

    def read() -> Floats:
        return {
            number: {name: next(row) if value is None else value for name, value in own.items()}
            for listing, row in zip(listings, map(iter, rows.tolist()), strict=True)
            for number, own in listing.items()
        }

    return read
