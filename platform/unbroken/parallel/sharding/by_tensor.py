"""`sharding=optimizer`: each weight has an owner, who updates it and sends it to the others.

No tensor is cut, so the owner's kernels are those of an unsharded run, and so are the bits.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from unbroken import torch_private
from unbroken.determinism.digests import is_plain
from unbroken.parallel.group import WorkerGroup
from unbroken.parallel.sharding.layout import Layout
from unbroken.runtime import heap

_SMALL_BYTES = 2**18  # tensors below this share a message, and the others are sent in place


class ByTensor(Layout):
    def __init__(self, model: nn.Module, group: WorkerGroup) -> None:
        super().__init__()
        self._group = group
        weights = [w for w in model.parameters() if w.requires_grad and w.ndim and is_plain(w)]
        weights = [weight for weight in weights if weight.numel()]
        self._owners: dict[Tensor, int] = {}
        loads = [0] * group.size
        for weight in sorted(weights, key=lambda weight: -weight.numel()):
            self._owners[weight] = owner = loads.index(min(loads))
            loads[owner] += weight.numel()
            self.rows[weight] = range(len(weight) if owner == group.rank else 0)
            self.shapes[weight] = tuple(weight.shape)

    def cut_state(self, optimizer: Optimizer) -> None:
        for weight, rows in self.rows.items():
            if not rows:
                optimizer.state.pop(weight, None)

    @contextlib.contextmanager
    def updating(self, optimizer: Optimizer) -> Iterator[None]:
        held = (weight for group in optimizer.param_groups for weight in group["params"])
        changing = [weight for weight in held if weight in self.rows and weight.grad is not None]
        for weight in changing:
            if not self.rows[weight]:
                weight.grad = None  # so the optimizer skips it, and makes no state for it
        yield
        self._send_from_owners({weight: weight for weight in changing})

    @contextlib.contextmanager
    def whole(self, model: nn.Module, copies: Mapping[Tensor, Tensor]) -> Iterator[None]:
        heap.trim()  # the copy would not fit into the holes that the gradients have left
        for weight, copy in copies.items():
            whole = torch.empty_like(weight)
            copy.data = whole.copy_(copy.data) if self.rows[weight] else whole
        self._send_from_owners(copies)
        yield

    def _send_from_owners(self, tensors: Mapping[Tensor, Tensor]) -> None:
        """Overwrite each tensor with that of the worker who owns its key."""
        messages: list[tuple[int, Tensor]] = []
        small: dict[tuple[int, torch.dtype], list[Tensor]] = {}
        for weight, tensor in tensors.items():
            if tensor.nbytes >= _SMALL_BYTES and tensor.is_contiguous():
                messages.append((self._owners[weight], tensor.detach()))
            else:
                small.setdefault((self._owners[weight], tensor.dtype), []).append(tensor.detach())
        packed = [(owner, _flattened(alike)) for (owner, _), alike in small.items()]
        with self._group.exchanging():
            sends = [dist.broadcast(t, owner, async_op=True) for owner, t in messages + packed]
            for send in sends:
                send.wait()
        for (owner, flat), alike in zip(packed, small.values(), strict=True):
            if owner != self._group.rank:
                torch_private.foreach_copy_(alike, torch_private.unflatten(flat, alike))


def _flattened(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])
