"""torch's GradScaler, for a step that decides by itself whether to update."""

import math

import torch
from torch import nn

from unbroken.errors import InputError


class LossScaler(torch.amp.GradScaler):
    """In each phase: `scale` each loss, `unscale` the summed gradients, and `adjust` the scale."""

    def __init__(self, model: nn.Module, device: torch.device, enabled: bool) -> None:
        super().__init__(device.type, enabled=enabled)
        self.require_scalable(model)
        # `unscale_` takes an optimizer, and the recipe's own may omit some parameters.
        self._all_weights = torch.optim.Optimizer(model.parameters(), {})
        self._one = torch.ones((), device=device)
        self._is_unscaled = False

    def require_scalable(self, model: nn.Module) -> None:
        trainable = (weight for weight in model.parameters() if weight.requires_grad)
        if self.is_enabled() and any(weight.dtype == torch.float16 for weight in trainable):
            raise InputError(
                "precision=fp16 cannot train weights that are stored in fp16. Call .float() on the "
                "trainable ones in build_model(). Frozen ones may stay as they are."
            )

    def unscale(self) -> None:
        if not self.is_enabled():
            return
        self.scale(self._one)  # the scale is made on first use, and a worker may have had no loss
        if self._is_unscaled:  # by a phase that was cut short. This forgets what it found.
            self.update(self.get_scale())
        self.unscale_(self._all_weights)
        self._is_unscaled = True

    def adjust(self, overflowed_elsewhere: bool) -> None:
        """Lower the scale after an overflow, and raise it after many phases without one."""
        if not self.is_enabled():
            return
        if overflowed_elsewhere:
            proxy = torch.zeros_like(self._one)
            proxy.grad = torch.full_like(proxy, math.inf)
            self.unscale_(torch.optim.Optimizer([proxy], {}))
        self.update()
        self._is_unscaled = False
