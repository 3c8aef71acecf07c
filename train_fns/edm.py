"""Diffusion on any set of images, after Karras et al. 2022, "Elucidating the Design Space of
Diffusion-Based Generative Models". Images lie in [-1, 1].
"""

import itertools
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

import unbroken
from train_fns.guidance import Guidance, Guided, GuidedRecipe, LabelDropout
from train_fns.image_recipe import SamplerSteps
from train_fns.network_choice import DenoiserOptions

SIGMA_DATA = 0.5
LOG_SIGMA_MEAN, LOG_SIGMA_STD = -1.2, 1.2
SIGMA_MAX, SIGMA_MIN, RHO = 80.0, 0.002, 7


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


def heun(denoise: Guided, noise: Tensor, steps: int) -> Tensor:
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


class EDM(GuidedRecipe):
    class Options(DenoiserOptions):
        label_dropout: LabelDropout = 0.1
        guidance: Guidance = 0.5
        sampler_steps: unbroken.Free[SamplerSteps] = Field(
            18, ge=2, description="Noise levels to sample."
        )

    load_data_summary = GuidedRecipe.load_data_summary  # nothing else of the data is needed
    options: Options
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

    def build_model(self) -> nn.Module:
        return Denoiser(self.options.build_network(self.shape, self.num_classes))

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        """v/(σ·σd)² · (D(y + σε; σ) - y)², with ln σ normal."""
        clean, labels = self.augment(model, batch[0]) / 127.5 - 1, self.drop_labels(batch[1])
        sigma = (
            LOG_SIGMA_MEAN + LOG_SIGMA_STD * torch.randn(len(labels), device=self.device)
        ).exp()
        spread = sigma.view(-1, 1, 1, 1)
        denoised = model(clean + spread * torch.randn_like(clean), sigma, labels)
        weight = (spread**2 + SIGMA_DATA**2) / (spread * SIGMA_DATA) ** 2
        return (weight * (denoised - clean) ** 2).mean()

    def sample(self, model: nn.Module, count: int, labels: Tensor | None) -> Tensor:
        denoise = self.guided(model, count, labels, self.options.guidance)
        noise = torch.randn(count, *self.shape, device=self.device)
        return (heun(denoise, noise, self.options.sampler_steps) + 1) / 2
