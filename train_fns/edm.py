"""Class-conditional diffusion, after Karras et al. 2022, "Elucidating the Design Space of
Diffusion-Based Generative Models". Images lie in [-1, 1].
"""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.utils.data import Dataset

import unbroken
from train_fns import digits
from train_fns.networks import ResidualMlp

SIGMA_DATA = 0.5
LOG_SIGMA_MEAN, LOG_SIGMA_STD = -1.2, 1.2
SIGMA_MAX, SIGMA_MIN, RHO = 80.0, 0.002, 7

Denoise = Callable[[Tensor, float], Tensor]


class Denoiser(nn.Module):
    """D(x; σ) = (σd²/v)·x + (σ·σd/√v)·F(x/√v, ¼ ln σ), where v = σ² + σd²."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, noisy: Tensor, sigma: Tensor, labels: Tensor) -> Tensor:
        spread = sigma.view(-1, 1, 1, 1)
        variance = spread**2 + SIGMA_DATA**2
        output = self.network(noisy * variance.rsqrt(), sigma.log() / 4, labels)
        return SIGMA_DATA**2 / variance * noisy + spread * SIGMA_DATA * variance.rsqrt() * output


def guided(model: nn.Module, labels: Tensor, null_label: int, weight: float) -> Denoise:
    """(1 + w)·conditional - w·unconditional."""

    def denoise(noisy: Tensor, sigma: float) -> Tensor:
        sigmas = noisy.new_full((len(noisy),), sigma)
        conditional = model(noisy, sigmas, labels)
        if weight == 0:
            return conditional
        unconditional = model(noisy, sigmas, torch.full_like(labels, null_label))
        return (1 + weight) * conditional - weight * unconditional

    return denoise


def heun(denoise: Denoise, noise: Tensor, steps: int) -> Tensor:
    """Solve dx/dσ = (x - D)/σ down to σ = 0, at levels evenly spaced in σ^(1/ρ)."""
    roots = torch.linspace(
        SIGMA_MAX ** (1 / RHO), SIGMA_MIN ** (1 / RHO), steps, dtype=torch.double
    )
    x = noise * SIGMA_MAX
    for sigma, following in itertools.pairwise([*(roots**RHO).tolist(), 0.0]):
        slope = (x - denoise(x, sigma)) / sigma
        if following > 0:  # the last step is Euler's, as there is no slope at 0
            guess = x + (following - sigma) * slope
            slope = (slope + (guess - denoise(guess, following)) / following) / 2
        x = x + (following - sigma) * slope
    return x


class EDM(unbroken.Recipe):
    class Options(unbroken.Options):
        width: int = Field(192, gt=0, description="Width of the network.")
        blocks: int = Field(3, gt=0, description="Residual blocks.")
        dropout: float = Field(0.1, ge=0, lt=1, description="Dropout inside each block.")
        label_dropout: float = Field(
            0.1, ge=0, le=1, description="Share of examples trained without their label."
        )
        guidance: unbroken.Free[float] = Field(0.5, description="Guidance weight; 0 is plain.")
        sampler_steps: unbroken.Free[int] = Field(18, ge=2, description="Noise levels to sample.")

    options: Options
    num_classes = digits.CLASSES
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_steps": 2000,
        "batch_size": 128,
        "lr": 2e-3,
        "warmup_steps": 100,
        "ema_halflife_kimg": 10,
        "val_every_updates": 500,
        "sample_every_updates": 500,
        "preview_count": 100,
    }

    def datasets(self) -> tuple[Dataset[Any], Dataset[Any]]:
        if self.settings.data is not None:
            raise unbroken.InputError(
                "The edm recipe trains on the bundled digits and cannot read data=. "
                "For other data, subclass it and override datasets()."
            )
        return digits.load_digits()

    def build_model(self) -> nn.Module:
        width, blocks, dropout = self.options.width, self.options.blocks, self.options.dropout
        return Denoiser(ResidualMlp(digits.SHAPE, self.num_classes, width, blocks, dropout))

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        """v/(σ·σd)² · (D(y + σε; σ) - y)², with ln σ normal."""
        pixels, labels = batch
        clean = pixels / 127.5 - 1
        dropped = torch.rand(len(labels), device=self.device) < self.options.label_dropout
        labels = labels.masked_fill(dropped, self.num_classes)
        sigma = (
            LOG_SIGMA_MEAN + LOG_SIGMA_STD * torch.randn(len(labels), device=self.device)
        ).exp()
        spread = sigma.view(-1, 1, 1, 1)
        denoised = model(clean + spread * torch.randn_like(clean), sigma, labels)
        weight = (spread**2 + SIGMA_DATA**2) / (spread * SIGMA_DATA) ** 2
        return (weight * (denoised - clean) ** 2).mean()

    def sample(self, model: nn.Module, count: int, labels: Tensor | None) -> Tensor:
        assert labels is not None
        denoise = guided(model, labels, self.num_classes, self.options.guidance)
        noise = torch.randn(count, *digits.SHAPE, device=self.device)
        return (heun(denoise, noise, self.options.sampler_steps) + 1) / 2
