"""A denoiser that is built on the meta device, so that no worker ever has to hold all of it.

unbroken train examples/large_model.py --workers 2
"""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import unbroken


class Network(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.enter, self.leave = nn.Linear(2, width), nn.Linear(width, 2)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU())
            for _ in range(depth)
        )

    def forward(self, points: Tensor) -> Tensor:
        hidden = self.enter(points)
        for block in self.blocks:
            hidden = hidden + checkpoint(block, hidden, use_reentrant=False)
        return self.leave(hidden)


class LargeModel(unbroken.Recipe):
    class Options(unbroken.Options):
        width: int = 256
        depth: int = 6

    defaults = {"sharding": "model", "max_steps": 100, "batch_size": 256, "microbatches": 4}

    def datasets(self) -> tuple[TensorDataset, None]:
        angles = torch.rand(4096) * 2 * torch.pi
        return TensorDataset(torch.stack([angles.cos(), angles.sin()], dim=1)), None

    def build_model(self) -> nn.Module:
        with torch.device("meta"):
            return Network(self.options.width, self.options.depth)

    def initialize_layer(self, path: str, layer: nn.Module) -> None:
        super().initialize_layer(path, layer)
        if path == "leave":
            nn.init.zeros_(layer.weight)

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        (points,) = batch
        return nn.functional.mse_loss(model(points + torch.randn_like(points) / 5), points)
