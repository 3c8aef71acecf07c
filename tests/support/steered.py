"""A small recipe that can be made to refuse a command, in ways that only a worker finds."""

import os

import torch
from torch import nn
from torch.utils.data import TensorDataset

import unbroken

MORE_DATA = "STEERED_HAS_MORE_DATA"  # a variable of the environment


class Steered(unbroken.Recipe):
    class Options(unbroken.Options):
        noise: unbroken.Changeable[float] = 0.1

    defaults = {
        "max_steps": 10,
        "batch_size": 6,
        "microbatches": 2,
        "lr": 0.05,
        "log_every_updates": 1,
        "val_every_updates": 2,
    }

    def datasets(self):
        size = 20 + (MORE_DATA in os.environ)
        return TensorDataset(torch.randn(size, 3)), TensorDataset(torch.randn(4, 3))

    def build_model(self):
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        model[0].requires_grad_(False)
        return model

    def loss(self, model, batch):
        if self.options.noise < 0:
            raise unbroken.InputError("noise must not be negative.")
        (x,) = batch
        return (model(x + self.options.noise * torch.randn_like(x)) - x).square().mean()

    def metrics(self, model):
        """It goes up and down, so that the best checkpoint is seldom the last."""
        return {"grade": float(model[1].weight.sum().mul(1000).sin())}

    def sample(self, model, count, labels):
        return model(torch.randn(count, 3)).sigmoid().view(count, 1, 1, 3)
