"""A sweep over the rate, the warmup, the EMA's half-life and guidance, ranked by a sample score."""

import dataclasses
import functools

import torch
from torch import Tensor, nn

import unbroken
from benchmarks.recipe import Autoencoder, settings_for
from benchmarks.steps import LONG
from benchmarks.sweeps import (
    AXES,
    TRIAL_SECONDS,
    on_tune,
    ours,
    race,
    require_same_losses,
    steps_in,
)
from benchmarks.work import DEVICE, EXAMPLES, FEATURES, Work
from unbroken.datasets.order import DataOrder

SAMPLES, SAMPLER_STEPS = 512, 8
METRIC = "val_frechet_pixels_ema"


def as_images(rows: Tensor) -> Tensor:
    return (128 + 32 * rows).round().clamp(0, 255).to(torch.uint8).view(-1, 1, 8, 8)


@torch.no_grad()
def draw(model: nn.Module, guidance: float) -> Tensor:
    """Every contender starts from the same noise, so that their scores can be compared."""
    rows = torch.randn(SAMPLES, FEATURES, generator=torch.Generator().manual_seed(2)).to(DEVICE)
    for _ in range(SAMPLER_STEPS):
        rows = rows + (model(rows) * (1 + guidance) - rows) / SAMPLER_STEPS
    return as_images(rows)


class Guided(Autoencoder):
    defaults = {  # noqa: RUF012
        "eval_features": "pixels",
        "eval_samples": SAMPLES,
        "sample_batch_size": SAMPLES,
        "sample_every_updates": None,
    }

    class Options(Autoencoder.Options):
        guidance: unbroken.Free[float] = 0.0

    def sample(self, model: nn.Module, count: int, labels: Tensor | None) -> Tensor:
        return draw(model, self.options.guidance)[:count]

    def images(self, batch: list[Tensor]) -> Tensor:
        return as_images(batch[0])


def frechet_distance(work: Work, ema: nn.Module, guidance: float) -> float:
    """The peer's score, in plain PyTorch, against the same real images."""
    chosen = DataOrder(EXAMPLES, work.batch_size, seed=0).sample(SAMPLES, 0)
    sets = draw(ema.eval(), guidance).cpu(), as_images(work.examples()[chosen])
    first, second = (images.flatten(1).double() / 255 for images in sets)
    one, other = first.T.cov(), second.T.cov()
    shared = torch.linalg.eigvals(one @ other).real.clamp(min=0).sqrt().sum()
    gap = (first.mean(0) - second.mean(0)).square().sum()
    return (gap + one.trace() + other.trace() - 2 * shared).item()


def sweeping(rounds: int = 1) -> None:
    work = dataclasses.replace(LONG, max_steps=steps_in(TRIAL_SECONDS))
    axes = AXES | {"guidance": [0.0, 0.25, 0.5, 1.0]}
    field = {
        "Unbroken": functools.partial(ours, Guided, settings_for(work), axes, metric=METRIC),
        "Tune, reused actors": functools.partial(
            on_tune, work, axes, False, score=frechet_distance
        ),
    }
    title = f"A 3 × 3 × 4 × 4 sweep, {work.max_steps} steps a trial"
    require_same_losses(race(title, field, rounds)[1], axes)
