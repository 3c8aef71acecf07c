"""fp32 copies of trainable 16-bit weights, in which small updates add up instead of rounding away.

bf16 has 8 bits of precision, so adding 1e-4 to a weight of 0.1 leaves it as it was.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from unbroken.checkpointing.state_dicts import names_of
from unbroken.parallel.sharding.layout import Layout
from unbroken.training.optimizers import is_from_torch, weights_of


def is_16_bit(weight: Tensor) -> bool:
    return weight.requires_grad and weight.dtype in (torch.bfloat16, torch.float16)


class MasterWeights:
    """Only for torch's own optimizers. Others may have their own way, such as Kahan summation."""

    def __init__(self, model: nn.Module, optimizers: Iterable[Optimizer], layout: Layout) -> None:
        self._model = model
        held = weights_of(filter(is_from_torch, optimizers))
        self._masters = {w: layout.own(w).detach().float() for w in held if is_16_bit(w)}

    def __bool__(self) -> bool:
        return bool(self._masters)

    def __contains__(self, weight: Tensor) -> bool:
        return weight in self._masters

    def update(self, optimizer: Optimizer, step: Callable[[], Any]) -> None:
        """Call `step` with the masters in the place of the weights, then round them into those."""
        if not self._masters:
            step()
            return
        rounded = {w: w.data for w in weights_of([optimizer]) if w in self and w.grad is not None}
        for weight, values in rounded.items():
            master, gradient = self._masters[weight], weight.grad
            assert gradient is not None
            # Where something else has changed the weight, such as before_step, that wins.
            torch.where(master.to(values.dtype) == values, master, values, out=master)
            weight.grad, weight.data = None, master
            weight.grad = gradient.float()
            for key, moment in optimizer.state.get(weight, {}).items():
                if isinstance(moment, Tensor) and moment.dtype == values.dtype:
                    optimizer.state[weight][key] = moment.float()  # made before the first step
        try:
            step()
        finally:
            for weight, values in rounded.items():
                weight.grad, weight.data = None, values.copy_(weight.data)

    def state_dict(self) -> dict[str, Tensor]:
        return dict(zip(names_of(self._model, self._masters), self._masters.values(), strict=True))

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, master in self.state_dict().items():
            master.copy_(state[name])
