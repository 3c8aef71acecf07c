"""All that a score depends on, so that a kept one is used only where it would come out the same."""

import contextlib
import inspect
from pathlib import Path
from typing import Any

import numpy as np
import torch

from unbroken import __version__
from unbroken.datasets.batches import Batches, BatchRequest
from unbroken.datasets.sets.shards import unannounced
from unbroken.determinism.digests import joint_digest
from unbroken.determinism.numerics import numerics
from unbroken.determinism.randomness import CPU
from unbroken.evaluation.trained import ModelLoader
from unbroken.recipes.setup import Setup
from unbroken.settings.changes import affects_evaluation, is_free
from unbroken.settings.config import PREFIX, RESERVED, Config
from unbroken.settings.schema import Settings
from unbroken.settings.secret_options import for_showing
from unbroken.storage.disk import DiskFolder

_EXAMPLES_READ = 256  # of a data set that has no fingerprint


def free_options(config: Config) -> dict[str, Any]:
    values = config.stored_options.items()
    return {key: for_showing(key, value) for key, value in values if is_free(key, config.options)}


def files_named_by(config: Config) -> list[Any]:
    """The sizes and times of the files that free options name, such as a guiding network's."""
    found: list[Any] = []
    for key in free_options(config):
        value = getattr(config.options, key)
        with contextlib.suppress(OSError):  # a text may be too long for a path
            if isinstance(value, str | Path) and (path := Path(value)).is_file():
                found.append(DiskFolder(path.parent).stamp(path.name))
            elif isinstance(value, Path) and value.is_dir():
                found += sorted(DiskFolder(value).walk(lambda name: name.startswith(".")).items())
    return found


def scoring_settings(config: Config) -> dict[str, Any]:
    """The free settings that decide a score. The others went into the weights, or into nothing."""
    values = config.values()
    names = (name for name in Settings.model_fields if not name.startswith("preview_"))
    plain = {name: name if name in RESERVED else PREFIX + name for name in names}
    keys = [config.key(name) for name, key in plain.items() if affects_evaluation(key)]
    return {key: for_showing(key, values[key]) for key in keys}


def code_digest(loader: ModelLoader) -> str:
    """Of the user's code, and the files of the installed classes that the recipe is made of.

    It is empty for a class without a file, since nothing shows whether a notebook has changed.
    """
    if loader.recipe.kind == "object":
        return ""
    copied = set(map(loader.recipe.file, loader.recipe.code.sources))
    texts = [loader.recipe.code.digest, __version__, str(torch.__version__)]
    for base in loader.recipe_type.__mro__:
        with contextlib.suppress(TypeError, OSError):  # it has no file
            if (file := Path(inspect.getfile(base))) not in copied:
                texts.append(file.read_text(errors="replace"))
    return joint_digest(texts)


def data_digest(loader: ModelLoader) -> str:
    with numerics(loader.config.settings, CPU), unannounced():
        data = Setup(loader.recipe_type, loader.config, CPU).data
        return joint_digest([own and _contents(own) for own in (data.train, data.validation)])


def _contents(batches: Batches) -> Any:
    size, fingerprint = batches.arrangement.size, batches.arrangement.fingerprint
    if fingerprint is not None:
        return size, fingerprint
    spread = np.unique(np.linspace(0, size - 1, min(size, _EXAMPLES_READ)).astype(np.int64))
    requests = (
        BatchRequest((0, "digest", n), own) for n, own in enumerate(batches.passes(spread, 8))
    )
    return size, [joint_digest(batches[request].batch) for request in requests]
