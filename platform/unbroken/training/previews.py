"""Drawing images from a recipe."""

import numpy as np
import torch
from torch import nn

from unbroken.errors import InputError
from unbroken.images import Samples
from unbroken.randomness import seed_generators
from unbroken.recipes.recipe import Recipe
from unbroken.training.arithmetic import autocast

_BATCH = 128


@torch.no_grad()
def draw(recipe: Recipe, model: nn.Module, count: int, seed: int) -> Samples:
    """`count` images, in batches. A conditional recipe's classes take turns."""
    labels = torch.arange(count) % recipe.num_classes if recipe.num_classes else None
    batches = []
    for start in range(0, count, _BATCH):
        length = min(_BATCH, count - start)
        wanted = None if labels is None else labels[start : start + length].to(recipe.device)
        seed_generators(seed, "sample", start, device=recipe.device)
        with autocast(recipe.settings, recipe.device):
            images = recipe.sample(model, length, wanted)
        shape = tuple(getattr(images, "shape", ()))
        if len(shape) != 4 or shape[0] != length or shape[1] not in (1, 3, 4):
            raise InputError(
                f"sample() must return a tensor of shape ({length}, C, H, W) with 1, 3 or 4 "
                f"channels, but returned {shape or type(images).__name__}."
            )
        if images.dtype != torch.uint8:
            images = (images.float().nan_to_num().clamp(0, 1) * 255).round().to(torch.uint8)
        batches.append(images.permute(0, 2, 3, 1).cpu().numpy())
    return Samples(np.concatenate(batches), None if labels is None else labels.numpy())
