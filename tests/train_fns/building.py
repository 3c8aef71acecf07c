"""Recipes outside a run, and small sets of images and of text."""

import json
from pathlib import Path

import numpy as np

from unbroken.determinism.randomness import CPU
from unbroken.recipes.setup import instantiate
from unbroken.settings.config import resolve

# A few steps of each built-in's convolutional network, on what `save_images` writes.
SHORT = {
    "data": "set.npz",
    "max_steps": 4,
    "batch_size": 12,
    "microbatches": 3,
    "warmup_steps": 1,
    "preview_count": 3,
}
SMALL = {
    "edm": {"unet_width": 8, "unet_attention": [5], "sampler_steps": 2, "flip": True},
    "reflected": {"unet_width": 8, "unet_multipliers": [1, 1], "sampler_steps": 2, "flip": True},
    "imle": {"conv_width": 8, "match_every_epochs": 1, "projection_size": 16},
    "vae": {"conv_width": 8, "flip": True},
    "seq": {"width": 8, "heads": 2, "flip": True, "guidance": 1, "vae": "vae"},
    "flow": {"width": 8, "heads": 2, "blocks": 1, "sampler_steps": 2, "flip": True},
    "gan": {"conv_width": 8, "r1_every": 3, "flip": True},
}
# A few steps of `lm`, on what `save_documents` writes.
TEXT = SHORT | {"data": "text.jsonl", "length": 9, "sample_tokens": 12, "dropout": 0.1}
TEXT |= {"width": 8, "heads": 2, "blocks": 2}


def recipe_with(recipe_type, **settings):
    config = resolve(recipe_type.Options, recipe_type.defaults, settings)
    recipe = instantiate(recipe_type, config, CPU)
    recipe.datasets()
    return recipe


def save_images(path, seed=0):
    """30 in colour, with odd sides and three classes. Too large for the MLP."""
    images = np.random.RandomState(seed).randint(0, 256, (30, 9, 11, 3), np.uint8)
    np.savez(path, images=images, labels=np.arange(30) % 3)


def save_documents(path):
    """200 short ones, of unequal lengths."""
    rows = (json.dumps({"text": f"{number} " * (number % 5 + 1)}) for number in range(200))
    Path(path).write_text("\n".join(rows))
