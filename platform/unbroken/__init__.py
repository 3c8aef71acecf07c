"""Train PyTorch models on Ray. Kill a run, resume it on any number of workers, get the same bits.

The names in `__all__` are the whole public API. Every submodule is private.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from unbroken.adapter.checkpointer import Checkpointer
    from unbroken.adapter.loader import SeekableLoader
    from unbroken.api import resume, sweep, train
    from unbroken.debugging.check import check
    from unbroken.errors import DivergedError, InputError, UnbrokenError
    from unbroken.image_sets.image_set import ImageSet
    from unbroken.image_sets.loading import load_images
    from unbroken.inspection.trained import TrainedModel, load_model
    from unbroken.launching.launch import Result
    from unbroken.recipes.recipe import Recipe
    from unbroken.settings.fields import Free, Options
    from unbroken.sweeps.results import SweepResult

__version__ = "0.1.0"

__all__ = [
    "Checkpointer",
    "DivergedError",
    "Free",
    "ImageSet",
    "InputError",
    "Options",
    "Recipe",
    "Result",
    "SeekableLoader",
    "SweepResult",
    "TrainedModel",
    "UnbrokenError",
    "check",
    "load_images",
    "load_model",
    "resume",
    "sweep",
    "train",
]

# Imported on first use, so that `unbroken --help` does not wait for torch.
_HOMES = {
    "Checkpointer": "adapter.checkpointer",
    "DivergedError": "errors",
    "Free": "settings.fields",
    "ImageSet": "image_sets.image_set",
    "InputError": "errors",
    "Options": "settings.fields",
    "Recipe": "recipes.recipe",
    "Result": "launching.launch",
    "SeekableLoader": "adapter.loader",
    "SweepResult": "sweeps.results",
    "TrainedModel": "inspection.trained",
    "UnbrokenError": "errors",
    "check": "debugging.check",
    "load_images": "image_sets.loading",
    "load_model": "inspection.trained",
    "resume": "api",
    "sweep": "api",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'unbroken' has no attribute {name!r}")
    from unbroken.imports import import_quickly

    return getattr(import_quickly(f"unbroken.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
