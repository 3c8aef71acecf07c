"""Making fused optimizers on a CPU round each element alike, wherever a shard ends.

Their kernels treat the elements after the last whole vector with other arithmetic. Which elements
those are depends on the worker count, so for the step each tensor is padded until there are none.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_VECTOR = 64  # elements. The widest vector of any CPU kernel divides this.


@contextlib.contextmanager
def in_whole_vectors(optimizer: Optimizer) -> Iterator[None]:
    """Wrap the optimizer's step."""
    fused = (w for group in optimizer.param_groups if group.get("fused") for w in group["params"])
    ragged = {
        weight: (weight.data, weight.grad)
        for weight in fused
        if weight.grad is not None and weight.is_cpu and weight.ndim and weight.numel() % _VECTOR
    }
    for weight, (values, gradient) in ragged.items():
        weight.grad, weight.data = None, _padded(values)
        weight.grad = _padded(gradient)
        _convert(optimizer.state.get(weight, {}), _padded)
    try:
        yield
    finally:
        for weight, (values, gradient) in ragged.items():

            def unpadded(tensor: Tensor, like: Tensor = values) -> Tensor:
                return tensor[: like.numel()].view(like.shape)

            weight.grad, weight.data = None, values.copy_(unpadded(weight.data))
            weight.grad = gradient
            _convert(optimizer.state.get(weight, {}), unpadded)


def _padded(tensor: Tensor) -> Tensor:
    return torch.nn.functional.pad(tensor.reshape(-1), (0, -tensor.numel() % _VECTOR))


def _convert(state: dict[str, Any], convert: Callable[[Tensor], Tensor]) -> None:
    state.update({k: convert(v) for k, v in state.items() if isinstance(v, Tensor) and v.ndim})
