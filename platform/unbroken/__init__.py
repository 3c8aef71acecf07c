"""Train PyTorch models on Ray. Kill a run, resume it on any number of workers, get the same bits.

The names in `__all__` are the whole public API. Every submodule is private.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from unbroken.adapter.checkpointer import Checkpointer as Checkpointer
    from unbroken.adapter.loader import SeekableLoader as SeekableLoader
    from unbroken.api.exporting import export as export
    from unbroken.api.precomputing import precompute as precompute
    from unbroken.api.pruning import PruneResult as PruneResult
    from unbroken.api.pruning import prune as prune
    from unbroken.api.ray_session import ray_session as ray_session
    from unbroken.api.sampling import sample as sample
    from unbroken.api.scoring import evaluate as evaluate
    from unbroken.api.training import resume as resume
    from unbroken.api.training import sweep as sweep
    from unbroken.api.training import train as train
    from unbroken.datasets.order.buckets import Buckets as Buckets
    from unbroken.datasets.order.mixture import Mixture as Mixture
    from unbroken.datasets.sets.image_set import ImageSet as ImageSet
    from unbroken.datasets.sets.images import load_images as load_images
    from unbroken.datasets.sets.shards import ShardSet as ShardSet
    from unbroken.datasets.sets.shards import load_shards as load_shards
    from unbroken.datasets.sets.text import TextSet as TextSet
    from unbroken.datasets.sets.text import load_text as load_text
    from unbroken.datasets.text.tokenizer import Tokenizer as Tokenizer
    from unbroken.debugging.check.command import check as check
    from unbroken.determinism.randomness import reseed as reseed
    from unbroken.errors import DamagedExampleError as DamagedExampleError
    from unbroken.errors import DivergedError as DivergedError
    from unbroken.errors import InputError as InputError
    from unbroken.errors import UnbrokenError as UnbrokenError
    from unbroken.evaluation.trained import TrainedModel as TrainedModel
    from unbroken.evaluation.trained import load_model as load_model
    from unbroken.launch.execution import Result as Result
    from unbroken.recipes.phase import Phase as Phase
    from unbroken.recipes.recipe import Recipe as Recipe
    from unbroken.reports.opened import Run as Run
    from unbroken.reports.opened import open_run as open_run
    from unbroken.reports.stopping import stop as stop
    from unbroken.samples.returned import Audio as Audio
    from unbroken.samples.returned import Captioned as Captioned
    from unbroken.settings.schema import Changeable as Changeable
    from unbroken.settings.schema import Free as Free
    from unbroken.settings.schema import Options as Options
    from unbroken.sweeps.results import SweepResult as SweepResult

__version__ = "0.3.0"

# Imported on first use, so that `unbroken --help` does not wait for torch.
_HOMES = {
    "Audio": "samples.returned",
    "Buckets": "datasets.order.buckets",
    "Captioned": "samples.returned",
    "Changeable": "settings.schema",
    "Checkpointer": "adapter.checkpointer",
    "DamagedExampleError": "errors",
    "DivergedError": "errors",
    "Free": "settings.schema",
    "ImageSet": "datasets.sets.image_set",
    "InputError": "errors",
    "Mixture": "datasets.order.mixture",
    "Options": "settings.schema",
    "Phase": "recipes.phase",
    "PruneResult": "api.pruning",
    "Recipe": "recipes.recipe",
    "Result": "launch.execution",
    "Run": "reports.opened",
    "SeekableLoader": "adapter.loader",
    "ShardSet": "datasets.sets.shards",
    "SweepResult": "sweeps.results",
    "TextSet": "datasets.sets.text",
    "Tokenizer": "datasets.text.tokenizer",
    "TrainedModel": "evaluation.trained",
    "UnbrokenError": "errors",
    "check": "debugging.check.command",
    "evaluate": "api.scoring",
    "export": "api.exporting",
    "load_images": "datasets.sets.images",
    "load_model": "evaluation.trained",
    "load_shards": "datasets.sets.shards",
    "load_text": "datasets.sets.text",
    "open_run": "reports.opened",
    "precompute": "api.precomputing",
    "prune": "api.pruning",
    "ray_session": "api.ray_session",
    "reseed": "determinism.randomness",
    "resume": "api.training",
    "sample": "api.sampling",
    "stop": "reports.stopping",
    "sweep": "api.training",
    "train": "api.training",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'unbroken' has no attribute {name!r}")
    from unbroken.runtime.imports import import_quickly

    return getattr(import_quickly(f"unbroken.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
