"""Which examples train and which validate."""

import re
from collections.abc import Callable, Iterable

import numpy as np

from unbroken.batches.order import Indices, permute
from unbroken.errors import InputError
from unbroken.image_sets.files import Files
from unbroken.image_sets.source import some

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}

# Stored runs depend on these two, and on the permutation's key.
_HELD_OUT_ONE_IN = 10
_MOST_HELD_OUT = 2000


def words(name: str) -> list[str]:
    return re.findall(r"t10k|[a-z]+", name.lower())


def split_in_name(name: str) -> str | None:
    """From names such as `train-00000.parquet`, `test/0.parquet` and `x_val.npy`."""
    return next((SPLITS[word] for word in reversed(words(name)) if word in SPLITS), None)


def by_split(
    files: Files, names: Iterable[str], split_of: Callable[[str], str | None] = split_in_name
) -> list[list[str]]:
    """The names to train on and, if there are such, those to validate on."""
    groups: dict[str | None, list[str]] = {}
    for name in names:
        groups.setdefault(split_of(name), []).append(name)
    if len(groups) == 1:
        return list(groups.values())
    if None in groups or "train" not in groups:
        raise InputError(
            f"Cannot tell what to train on in {files.root}, which holds "
            f"{some([group[0] for group in groups.values()])}. Put train, validation or test in "
            "every name, or give the path of the training data alone."
        )
    if len(groups) == 3:
        files.notes.append(f"The test split of {files.root} is left out: {some(groups['test'])}.")
    return [groups["train"], groups.get("validation") or groups["test"]]


def split_rows(count: int, own_validation: int) -> tuple[Indices, Indices]:
    """The data's own validation examples come last. With none, a fixed few are held out."""
    rows = np.arange(count)
    if own_validation or count == 1:
        return rows[: count - own_validation], rows[count - own_validation :]
    held_count = min(max(count // _HELD_OUT_ONE_IN, 1), _MOST_HELD_OUT)
    held = np.sort(permute(rows[:held_count], count, seed=0, epoch=-1))  # an epoch that no run has
    return np.delete(rows, held), held
