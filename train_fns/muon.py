"""Muon (Jordan et al. 2024): momentum, with each matrix's update made orthogonal.

torch's own computes in bf16 also on CPUs that only emulate it. This one does so on GPUs alone.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

# A quintic that, applied five times, takes the singular values in (0, 1] to about 1.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5


def orthogonalize(matrix: Tensor) -> Tensor:
    """About U·Vᵀ of the singular value decomposition, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    matrix = matrix / matrix.norm().clamp_min(1e-7)
    if matrix.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        matrix = matrix.bfloat16()
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(
            matrix, torch.addmm(gram, gram, gram, beta=_B, alpha=_C), matrix, beta=_A
        )
    return matrix


class Muon(torch.optim.Optimizer):
    """Updates are scaled to the size of AdamW's (Liu et al. 2025), so one rate serves both."""

    def __init__(
        self, matrices: Iterable[Tensor], lr: float, momentum: float, weight_decay: float
    ) -> None:
        super().__init__(matrices, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            lr, momentum = group["lr"], group["momentum"]
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(weight)
                average = state["momentum_buffer"].lerp_(weight.grad, 1 - momentum)
                update = orthogonalize(weight.grad.lerp(average, momentum))  # Nesterov's form
                weight.mul_(1 - lr * group["weight_decay"])
                weight.add_(update, alpha=-lr * 0.2 * max(weight.shape) ** 0.5)
