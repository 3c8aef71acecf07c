"""fp32 copies of trainable 16-bit weights, in which small updates add up instead of rounding away.

bf16 has 8 bits of precision, so adding 1e-4 to a weight of 0.1 leaves it as it was.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from unbroken.checkpointing.state_dicts import names_of
from unbroken.parallel.sharding.layout import Layout
from unbroken.training.optimizers import weights_of


def _is_16_bit(weight: Tensor) -> bool:
    return weight.requires_grad and weight.dtype in (torch.bfloat16, torch.float16)


class MasterWeights:
    def __init__(self, model: nn.Module, optimizers: Iterable[Optimizer], layout: Layout) -> None:
        self._model, self._optimizers, self._layout = model, list(optimizers), layout
        self._masters: dict[Tensor, Tensor] = {}
        self.cover_trainable()

    def __bool__(self) -> bool:
        return bool(self._masters)

    def cover_trainable(self) -> None:
        known, own = self._masters, self._layout.own
        held = filter(_is_16_bit, weights_of(self._optimizers))
        self._masters = {w: known[w] if w in known else own(w).detach().float() for w in held}

    def update(self, optimizer: Optimizer, step: Callable[[], Any]) -> None:
        """Call `step` with the masters in the place of the weights, then round them into those."""
        if not self._masters:
            step()
            return
        weights = weights_of([optimizer])
        masters = {
            w: self._masters[w] for w in weights if w in self._masters and w.grad is not None
        }
        with _in_place(masters, optimizer):
            step()

    def switch_mode(self, optimizer: Optimizer, switch: Callable[[], Any]) -> None:
        """Call an optimizer's `train` or `eval`, which may move the weights but not the masters."""
        held = (w for w in weights_of([optimizer]) if w in self._masters)
        copies = {w: self._masters[w].clone() for w in held if self._masters[w].shape == w.shape}
        gradients = {weight: weight.grad for weight in copies}
        with _in_place(copies, optimizer):
            switch()
        for weight, gradient in gradients.items():
            weight.grad = gradient

    def state_dict(self) -> dict[str, Tensor]:
        return dict(zip(names_of(self._model, self._masters), self._masters.values(), strict=True))

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """A missing one starts from its weight. Earlier releases kept only some."""
        for name, (weight, master) in zip(self.state_dict(), self._masters.items(), strict=True):
            if name in state:
                master.copy_(self._layout.own(weight, state[name]))


@contextlib.contextmanager
def _in_place(masters: Mapping[nn.Parameter, Tensor], optimizer: Optimizer) -> Iterator[None]:
    rounded = {weight: weight.data for weight in masters}
    for weight, values in rounded.items():
        master, gradient = masters[weight], weight.grad
        # Where something else has changed the weight, such as before_step, that wins.
        torch.where(master.to(values.dtype) == values, master, values, out=master)
        weight.grad, weight.data = None, master
        weight.grad = None if gradient is None else gradient.float()
        for key, moment in optimizer.state.get(weight, {}).items():
            if isinstance(moment, Tensor) and moment.dtype == values.dtype:
                optimizer.state[weight][key] = moment.float()  # made before the first step
    try:
        yield
    finally:
        for weight, values in rounded.items():
            weight.grad, weight.data = None, values.copy_(weight.data)
