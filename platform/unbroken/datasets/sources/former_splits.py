"""How `data_rules=1` tells the splits by name. Stored runs depend on all of it."""

import re
from collections.abc import Callable, Sequence

from unbroken.datasets.sources.listing import common_folders
from unbroken.datasets.sources.split_names import TEST, TRAIN, VALIDATION, Groups, words_in

_SPLITS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation"), VALIDATION),
    **dict.fromkeys(("test", "testing", "t10k"), TEST),
}
HUB_SHARD = re.compile(r".+-\d{5}-of-\d{5}(-\w+)?\.parquet")


def split_in_name(name: str) -> str | None:
    return next((_SPLITS[word] for word in reversed(words_in(name)) if word in _SPLITS), None)


def of_files(names: Sequence[str]) -> Groups | None:
    """By the last of the words in each path. None if that settles nothing."""
    has_train = TRAIN in map(split_in_name, names)
    others = {n for n in names if has_train and HUB_SHARD.fullmatch(n) and not split_in_name(n)}
    groups = _grouped([name for name in names if name not in others], split_in_name)
    return groups and groups | {None: sorted(others)}


def of_images(names: Sequence[str], has_one_label_file: bool) -> Groups | None:
    """By the top folders."""
    root = common_folders(names)

    def top(name: str) -> str:
        folder, slash, _ = name.removeprefix(root).partition("/")
        return folder if slash else ""

    splits = {folder: split_in_name(folder) for folder in set(map(top, names))}
    kinds = set(splits.values())
    if None in kinds or TRAIN not in kinds or len(kinds) < len(splits):
        splits = {folder: _SPLITS.get(folder.lower()) for folder in splits}
        if len(set(splits.values()) - {None}) < 2 or has_one_label_file:
            return {TRAIN: list(names)}
    return _grouped(names, lambda name: splits[top(name)])


def _grouped(names: Sequence[str], split_of: Callable[[str], str | None]) -> Groups | None:
    groups: Groups = {}
    for name in names:
        groups.setdefault(split_of(name), []).append(name)
    if len(groups) == 1:
        return {TRAIN: list(names)}
    return groups if TRAIN in groups and None not in groups else None
