"""Recipes outside a run, and a small set of images."""

import numpy as np

from unbroken.randomness import CPU
from unbroken.recipes.recipe import instantiate
from unbroken.settings.config import resolve


def recipe_with(recipe_type, **settings):
    config = resolve(recipe_type.Options, recipe_type.defaults, settings)
    recipe = instantiate(recipe_type, config, CPU)
    recipe.datasets()
    return recipe


def save_images(path, seed=0):
    """30 in colour, with odd sides and three classes. Too large for the MLP."""
    images = np.random.RandomState(seed).randint(0, 256, (30, 9, 11, 3), np.uint8)
    np.savez(path, images=images, labels=np.arange(30) % 3)
