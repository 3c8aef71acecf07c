"""Diffusion that stays inside the unit cube, after Lou and Ermon 2023, "Reflected Diffusion
Models". Images lie in [0, 1].
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

import unbroken
from train_fns.guidance import Guidance, Guided, GuidedRecipe, LabelDropout
from train_fns.image_recipe import SamplerSteps
from train_fns.network_choice import DenoiserOptions, Dropout

SIGMA_MIN, SIGMA_MAX = 0.01, 5.0
G_PER_SIGMA = math.sqrt(2 * math.log(SIGMA_MAX / SIGMA_MIN))
EARLIEST = 1e-5
MOST_PREVIEW_GUIDANCE = 4.0


def sigma_at(time: Tensor) -> Tensor:
    return SIGMA_MIN * (SIGMA_MAX / SIGMA_MIN) ** time


def reflect(x: Tensor) -> Tensor:
    x = x % 2
    return torch.where(x > 1, 2 - x, x)


def kernel_score(x: Tensor, origin: Tensor, sigma: Tensor) -> Tensor:
    """∂/∂x of the log density of x = reflect(origin + σz), for N images and N values of σ."""
    sigma = sigma.view(-1, 1, 1, 1)
    is_wide = sigma**2 / 2 > 0.01
    # In the tails the cosines cancel to 1e-10, which float32 cannot hold.
    terms = [part[..., None].double() for part in (x, origin, sigma)]
    # Both forms for every image, since sorting the images would make the host wait for a GPU.
    score = torch.where(is_wide, _score_from_cosines(*terms), _score_from_mirrors(*terms))
    return score.to(x.dtype)


def _score_from_cosines(x: Tensor, origin: Tensor, sigma: Tensor) -> Tensor:
    """The density is 1 + 2·Σ exp(-k²π²σ²/2)·cos(kπx)·cos(kπ·origin), for k = 1..20."""
    waves = math.pi * torch.arange(1, 21, dtype=x.dtype, device=x.device)
    weights = 2 * (-((waves * sigma) ** 2) / 2).exp() * (waves * origin).cos()
    angles = waves * x
    return -(weights * waves * angles.sin()).sum(-1) / (1 + (weights * angles.cos()).sum(-1))


def _score_from_mirrors(x: Tensor, origin: Tensor, sigma: Tensor) -> Tensor:
    """The density is a sum of Gaussians of width σ, at the origin's mirror images 2m ± origin.

    At these widths, those with |m| > 1 weigh less than e^-75 of the nearest.
    """
    shifts = torch.arange(-2, 3, 2, dtype=x.dtype, device=x.device)
    gaps = torch.cat([shifts + origin, shifts - origin], dim=-1) - x
    shares = (-((gaps / sigma) ** 2) / 2).softmax(-1)
    return (shares * gaps / sigma**2).sum(-1)


def euler_maruyama(score: Guided, x: Tensor, steps: int) -> Tensor:
    """x ← reflect(x + g²·score/N + g·z/√N), from t = 1 down."""
    for sigma in sigma_at(torch.arange(steps, 0, -1, dtype=torch.double) / steps).tolist():
        spread = G_PER_SIGMA * sigma / math.sqrt(steps)
        x = reflect(x + spread**2 * score(x, sigma) + spread * torch.randn_like(x))
    return x


class Score(nn.Module):
    """s(x; σ) = F(2x - 1, ¼ ln σ)/σ."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, noisy: Tensor, sigma: Tensor, labels: Tensor) -> Tensor:
        return self.network(2 * noisy - 1, sigma.log() / 4, labels) / sigma.view(-1, 1, 1, 1)


class Reflected(GuidedRecipe):
    class Options(DenoiserOptions):
        dropout: Dropout = 0.0
        likelihood_weighting: bool = Field(False, description="Weight the loss by g², not by σ².")
        loss_reduction: Literal["mean", "half_sum"] = Field(
            "mean", description="Over an image's values: their `mean`, or `half_sum`."
        )
        label_dropout: LabelDropout = 0.2
        guidance: Guidance = 0.5
        sampler_steps: unbroken.Free[SamplerSteps] = Field(
            1000, description="Steps of the sampler."
        )

    load_data_summary = GuidedRecipe.load_data_summary  # nothing else of the data is needed
    options: Options
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_steps": 3000,
        "batch_size": 128,
        "lr": 4e-3,
        "warmup_steps": 100,
        "lr_schedule": "cosine",
        "max_grad_norm": 1,
        "ema_rate": 0.9999,
        "ema_rate_warmup": True,
        "val_every_updates": 500,
        "sample_every_updates": 1500,
        "preview_count": 100,
    }

    def build_model(self) -> nn.Module:
        return Score(self.options.build_network(self.shape, self.num_classes))

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        """σ²·(s(x; σ) - kernel score)², at x = reflect(x0 + σz), with t uniform."""
        clean, labels = self.augment(model, batch[0]) / 255, self.drop_labels(batch[1])
        sigma = sigma_at(torch.empty(len(clean), device=self.device).uniform_(EARLIEST, 1))
        spread = sigma.view(-1, 1, 1, 1)
        noisy = reflect(clean + spread * torch.randn_like(clean))
        error = model(noisy, sigma, labels) - kernel_score(noisy, clean, sigma)
        scale = G_PER_SIGMA * spread if self.options.likelihood_weighting else spread
        mean = ((scale * error) ** 2).mean()
        return mean if self.options.loss_reduction == "mean" else mean * math.prod(self.shape) / 2

    def sample(self, model: nn.Module, count: int, labels: Tensor | None) -> Tensor:
        return self._draw(self.guided(model, count, labels, self.options.guidance), count)

    def preview(self, model: nn.Module, count: int, labels: Tensor | None) -> Tensor:
        """Each image has its own guidance weight, so that one grid shows their range."""
        weights = MOST_PREVIEW_GUIDANCE * torch.rand(count, 1, 1, 1, device=self.device)
        return self._draw(self.guided(model, count, labels, weights), count)

    def _draw(self, score: Guided, count: int) -> Tensor:
        prior = torch.rand(count, *self.shape, device=self.device)
        return euler_maruyama(score, prior, self.options.sampler_steps)
