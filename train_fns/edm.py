"""Diffusion on any set of images, after Karras et al. 2022, "Elucidating the Design Space of
Diffusion-Based Generative Models". Images lie in [-1, 1].
"""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.utils.data import Dataset

import unbroken
from train_fns import digits
from train_fns.networks import ResidualMlp
from train_fns.unet import UNet, level_sides

SIGMA_DATA = 0.5
LOG_SIGMA_MEAN, LOG_SIGMA_STD = -1.2, 1.2
SIGMA_MAX, SIGMA_MIN, RHO = 80.0, 0.002, 7
MOST_VALUES_FOR_MLP = 192  # its default width, through which all the noise must pass
NETWORK_OPTIONS = {
    "mlp": ("width", "blocks"),
    "unet": ("unet_width", "unet_multipliers", "unet_blocks", "unet_attention"),
}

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
        image_size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = Field(
            None, description="Scale and crop `data` to this side, or to `[height,width]`."
        )
        channels: Literal[1, 3] | None = Field(
            None, description="1 for grey or 3 for colour. As in `data` if null."
        )
        labels: bool | str = Field(
            True, description="Condition on the labels, if any. Text names a Parquet column."
        )
        flip: bool = Field(False, description="Mirror half of the training images left to right.")
        network: Literal["auto", "mlp", "unet"] = Field(
            "auto", description="`mlp`, `unet`, or `auto`: the MLP up to 192 values an image."
        )
        width: int = Field(192, gt=0, description="Width of the MLP.")
        blocks: int = Field(3, gt=0, description="Residual blocks of the MLP.")
        unet_width: int = Field(32, gt=0, multiple_of=8, description="Base channels of the U-Net.")
        unet_multipliers: tuple[PositiveInt, ...] = Field(
            (1, 2, 2), min_length=1, description="Each level's channels, in `unet_width`s."
        )
        unet_blocks: int = Field(1, gt=0, description="Residual blocks at each level.")
        unet_attention: tuple[PositiveInt, ...] | None = Field(
            None, description="Also attend at the levels with these sides. The middle always does."
        )
        dropout: float = Field(0.1, ge=0, lt=1, description="Dropout inside each block.")
        label_dropout: float = Field(
            0.1, ge=0, le=1, description="Share of examples trained without their label."
        )
        guidance: unbroken.Free[float] = Field(0.5, description="Guidance weight; 0 is plain.")
        sampler_steps: unbroken.Free[int] = Field(18, ge=2, description="Noise levels to sample.")

    options: Options
    shape: tuple[int, int, int] = digits.SHAPE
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

    def datasets(self) -> tuple[Dataset[Any], Dataset[Any] | None]:
        options = self.options
        if self.settings.data is None:
            if options.image_size or options.channels or options.labels is not True:
                raise unbroken.InputError(
                    "These settings are for your own images: image_size, channels and labels do "
                    "not apply to the bundled digits. Add data=PATH."
                )
            return digits.load_digits()
        train, validation = unbroken.load_images(
            self.settings.data,
            image_size=options.image_size,
            channels=options.channels,
            labels=options.labels,
        )
        self.shape, self.num_classes = train.shape, len(train.classes)
        return train, validation

    def build_model(self) -> nn.Module:
        options, kind = self.options, self.options.network
        if kind == "auto":
            kind = "mlp" if math.prod(self.shape) <= MOST_VALUES_FOR_MLP else "unet"
        other = "unet" if kind == "mlp" else "mlp"
        for key in NETWORK_OPTIONS[other]:  # or a sweep over it would quietly change nothing
            if getattr(options, key) != type(options).model_fields[key].default:
                raise unbroken.InputError(
                    f"{key} is for network={other}, and this run uses {kind}. "
                    f"Set network={other}, or use {', '.join(NETWORK_OPTIONS[kind])}."
                )
        return Denoiser(self._mlp() if kind == "mlp" else self._unet())

    def _mlp(self) -> nn.Module:
        width, blocks, dropout = self.options.width, self.options.blocks, self.options.dropout
        return ResidualMlp(self.shape, self.num_classes, width, blocks, dropout)

    def _unet(self) -> nn.Module:
        options = self.options
        attention = options.unet_attention or ()
        sides = level_sides(self.shape, len(options.unet_multipliers))
        if not set(attention) <= set(sides):
            raise unbroken.InputError(
                f"unet_attention={list(attention)}: choose from the levels' sides, {sides}."
            )
        return UNet(
            self.shape,
            self.num_classes,
            options.unet_width,
            options.unet_multipliers,
            options.unet_blocks,
            attention,
            options.dropout,
        )

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        """v/(σ·σd)² · (D(y + σε; σ) - y)², with ln σ normal."""
        pixels, labels = batch
        clean = pixels / 127.5 - 1
        if self.options.flip and model.training:
            mirrored = torch.rand(len(clean), 1, 1, 1, device=self.device) < 0.5
            clean = torch.where(mirrored, clean.flip(3), clean)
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
        guidance = self.options.guidance
        if labels is None:  # with no classes, the null label is 0
            labels, guidance = torch.zeros(count, dtype=torch.long, device=self.device), 0
        denoise = guided(model, labels, self.num_classes, guidance)
        noise = torch.randn(count, *self.shape, device=self.device)
        return (heun(denoise, noise, self.options.sampler_steps) + 1) / 2
