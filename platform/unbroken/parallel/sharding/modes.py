"""Giving a run's model to its workers, as the `sharding` setting asks."""

import torch

from unbroken.parallel.group import WorkerGroup
from unbroken.parallel.sharding.by_tensor import ByTensor
from unbroken.parallel.sharding.layout import Layout
from unbroken.recipes.setup import Setup


def lay_out(setup: Setup, group: WorkerGroup) -> Layout:
    """Call it before anything else uses `setup.model`."""
    if setup.settings.sharding == "model":
        from unbroken.parallel.sharding.by_rows import ByRows  # FSDP2 takes a second to import

        return ByRows(setup, group)
    # Copy rank 0's weights, in case build_model() used a generator that we do not seed.
    for tensor in (*setup.model.parameters(), *setup.model.buffers()):
        if tensor.layout == torch.strided:
            group.broadcast([tensor])
    if setup.settings.sharding == "optimizer" and group.size > 1:
        return ByTensor(setup.model, group)
    return Layout()
