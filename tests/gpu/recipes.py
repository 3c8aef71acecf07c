"""Recipes for the checks on a GPU."""

import random

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import unbroken
from tests.support.recipes import Awkward


class AugmentsOnTheDevice(Awkward):
    before_step = unbroken.Recipe.before_step  # so that its batches are read ahead

    def collate(self, examples):
        batch = super().collate(examples)
        points = batch["x"].to(self.device)
        return batch | {"x": points + torch.randn_like(points) / 10}


class Penalised(unbroken.Recipe):
    """The penalty and the score's own term both go back through one forward pass."""

    defaults = {"max_steps": 8, "batch_size": 8, "microbatches": 2, "audit_every_updates": 3}

    def datasets(self):
        return torch.randn(64, 16), None

    def build_model(self):
        return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(16, 16), nn.SiLU())))

    def loss(self, model, batch):
        with torch.enable_grad():
            real = batch.clone().requires_grad_()
            score = model(real).sum(1)
            (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)
            return nn.functional.softplus(-score).mean() + 100 * slope.square().sum(1).mean()


class Convolutions(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.recomputes = options.recomputes
        self.enter, self.leave = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 3, 1)
        norm = nn.BatchNorm2d(16) if options.batch_norm else nn.GroupNorm(4, 16)
        self.middle = nn.Sequential(
            norm, nn.SiLU(), nn.Dropout(options.dropout), nn.Conv2d(16, 16, 3, padding=1)
        )

    def forward(self, images):
        hidden = self.enter(images)
        if self.recomputes:
            return self.leave(checkpoint(self.middle, hidden, use_reentrant=False))
        return self.leave(self.middle(hidden))


class Denoising(unbroken.Recipe):
    """A loss that a CUDA graph can hold. Each option adds one thing that makes that harder."""

    class Options(unbroken.Options):
        examples: int = 64
        noise: unbroken.Changeable[float] = 0.5
        batch_norm: bool = False
        dropout: float = 0.0
        recomputes: bool = False
        buckets: bool = False

    defaults = {"max_steps": 16, "batch_size": 16, "lr": 0.01, "log_every_updates": 1}
    defaults |= {"val_every_updates": 8, "max_grad_norm": 1.0}

    def datasets(self):
        sides = [8 + 4 * (self.options.buckets and i % 2) for i in range(self.options.examples)]
        images = [torch.randn(3, side, side) for side in sides]
        train = unbroken.Buckets(images, sides) if self.options.buckets else images
        return train, torch.randn(4, 3, 8, 8)

    def build_model(self):
        return Convolutions(self.options)

    def loss(self, model, batch):
        error = model(batch + self.options.noise * torch.randn_like(batch)) - batch
        return {"loss": error.square().mean(), "l1": error.abs().mean()}


class DrawsWithPython(Denoising):
    def loss(self, model, batch):
        return super().loss(model, batch * random.random())


class DrawsOnTheCpu(Denoising):
    def loss(self, model, batch):
        return super().loss(model, batch + torch.randn(batch.shape).to(self.device))


class ReadsTheStep(Denoising):
    def loss(self, model, batch):
        return super().loss(model, batch / (1 + self.step))


class RebindsATensor(Denoising):
    def __init__(self):
        self.offset = torch.zeros((), device=self.device)

    def before_step(self, model):
        self.offset = torch.randn((), device=self.device)

    def loss(self, model, batch):
        return super().loss(model, batch + self.offset)


class LacksADeterministicKernel(Denoising):
    def loss(self, model, batch):
        if not batch.is_cuda:  # a CPU has one for the pooling, and none for this
            torch.zeros(1).put_(torch.tensor([0]), torch.ones(1))
        return nn.functional.adaptive_avg_pool2d(model(batch), 3).square().mean()
