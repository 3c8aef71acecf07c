"""A consistency model (Song et al. 2023) that draws the bundled digits in one or two steps.

unbroken train examples/consistency.py --local --run-dir runs/consistency
unbroken sample runs/consistency sampling_steps=1 --out one-step.png
"""

from typing import Literal

import torch
from torch import nn

import unbroken
from train_fns import digits
from train_fns.networks import ResidualMlp

SIGMA_MIN, SIGMA_MAX, SIGMA_DATA, RHO = 0.002, 80.0, 0.75, 7


class ConsistencyFunction(nn.Module):
    """From a noisy image to the clean end of its trajectory. At SIGMA_MIN it is the identity."""

    def __init__(self):
        super().__init__()
        self.net = ResidualMlp(digits.SHAPE, digits.CLASSES, width=256, blocks=3, dropout=0.0)

    def forward(self, noisy, sigma, labels):
        above, spread = sigma - SIGMA_MIN, (sigma**2 + SIGMA_DATA**2).sqrt()
        guess = self.net(noisy / spread, sigma.flatten().log() / 4, labels)
        return (
            SIGMA_DATA**2 * noisy / (above**2 + SIGMA_DATA**2)
        ) + SIGMA_DATA * above / spread * guess


class Consistency(unbroken.Recipe):
    class Options(unbroken.Options):
        levels: unbroken.Changeable[int] = 18  # of noise, in training
        sampling_steps: unbroken.Free[Literal[1, 2]] = 2

    uses_ema_teacher = True
    num_classes = digits.CLASSES
    defaults = {"duration": "750kimg", "batch_size": 128, "lr": 2e-3, "lr_schedule": "cosine"}
    defaults |= {"warmup_steps": 100, "ema_rate": 0.9}

    def datasets(self):
        return digits.load_digits()

    def build_model(self):
        return ConsistencyFunction()

    def sigma(self, level):
        low, high = SIGMA_MIN ** (1 / RHO), SIGMA_MAX ** (1 / RHO)
        return (low + level / (self.options.levels - 1) * (high - low)) ** RHO

    def loss(self, model, batch):
        """The model agrees with its teacher, who sees the same image and noise, one level lower."""
        images, labels = batch[0] / 127.5 - 1, batch[1]
        noise = torch.randn_like(images)
        level = torch.randint(self.options.levels - 1, (len(images), 1, 1, 1), device=self.device)
        lower, higher = self.sigma(level), self.sigma(level + 1)
        target = self.ema_teacher()(images + lower * noise, lower, labels)
        error = model(images + higher * noise, higher, labels) - target
        # The pseudo-Huber distance and the weights are those of Song and Dhariwal 2023.
        distance = (error.square().sum((1, 2, 3), keepdim=True) + 0.03**2).sqrt() - 0.03
        return (distance / (higher - lower)).mean()

    def sample(self, model, count, labels):
        images = torch.zeros(count, *digits.SHAPE, device=self.device)
        for noise_level in (SIGMA_MAX, 0.8)[: self.options.sampling_steps]:
            sigma = torch.full((count, 1, 1, 1), noise_level, device=self.device)
            images = model(images + sigma * torch.randn_like(images), sigma, labels).clamp(-1, 1)
        return (images + 1) / 2
