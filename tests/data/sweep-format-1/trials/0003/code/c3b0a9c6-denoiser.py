import torch
from torch import nn
from torch.utils.data import TensorDataset

import unbroken


class Denoiser(unbroken.Recipe):
    def build_model(self):
        return nn.Sequential(nn.Linear(2, 4), nn.SiLU(), nn.Linear(4, 2))

    def datasets(self):
        circle = nn.functional.normalize(torch.randn(1000, 2))
        return TensorDataset(circle[:900]), TensorDataset(circle[900:])

    def loss(self, model, batch):
        (points,) = batch
        return (model(points + 0.1 * torch.randn_like(points)) - points).square().mean()
