"""Two layers that share a weight, and a buffer."""

import torch
from torch import nn

import unbroken


class Tied(unbroken.Recipe):
    defaults = {"max_steps": 4, "batch_size": 4, "microbatches": 2, "ema_rate": 0.5}

    def build_model(self):
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        model[1].weight = model[0].weight
        model.register_buffer("marks", torch.tensor([1, 2]))
        return model

    def datasets(self):
        return torch.randn(8, 3), None

    def loss(self, model, batch):
        return (model(batch) - batch).square().mean()
