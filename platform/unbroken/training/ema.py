"""Exponential moving averages of a model's weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from unbroken import torch_private
from unbroken.checkpointing.state_dicts import plain_state_dict
from unbroken.parallel.sharding.layout import Layout
from unbroken.settings.schedules import EmaProfile


class Ema:
    """Averages the trainable parameters. Buffers and frozen parameters are always the model's."""

    def __init__(self, model: nn.Module, profile: EmaProfile, layout: Layout) -> None:
        self.profile = profile
        self._model, self._layout = model, layout
        self._of_weight: dict[nn.Parameter, torch.Tensor] = {}
        self.cover_trainable()

    def cover_trainable(self) -> None:
        """The average of a weight that has been frozen so far begins at its present value."""
        # Averages are at least fp32. In 16 bits, (1 - β) times a small difference rounds to 0.
        own = self._layout.own
        self._of_weight |= {
            w: own(w).detach().to(torch.promote_types(w.dtype, torch.float32), copy=True)
            for w in self._model.parameters()
            if w.requires_grad and w not in self._of_weight
        }
        self._weights = [w for w, average in self._of_weight.items() if average.numel()]
        self._averages = [self._of_weight[weight] for weight in self._weights]
        self._widened = any(weight.dtype.itemsize < 4 for weight in self._weights)

    def update(self, beta: float) -> None:
        weights: list[torch.Tensor] = list(self._weights)
        with torch.set_grad_enabled(False):  # which is quicker than no_grad
            if self._widened:
                weights = [w.to(a.dtype) for w, a in zip(weights, self._averages, strict=True)]
            if weights:
                torch_private.foreach_lerp_(self._averages, weights, 1 - beta)

    def state_dict(self) -> dict[str, Any]:
        """A whole state dict of the model, with the averages in place of its weights."""
        state = plain_state_dict(self._model)
        state.update(self._averages_by_name())
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, average in self._averages_by_name().items():
            average.copy_(state[name])

    def _averages_by_name(self) -> dict[str, torch.Tensor]:
        averages = {id(weight): average for weight, average in self._of_weight.items()}
        named = plain_state_dict(self._model, keep_vars=True)
        return {name: averages[id(value)] for name, value in named.items() if id(value) in averages}
