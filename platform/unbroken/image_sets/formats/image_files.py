"""Image files: flat, in a folder for each class, or with the dataset.json of EDM's tools."""

import functools
import json
import re
from collections.abc import Iterator, Mapping

from unbroken.errors import InputError
from unbroken.image_sets.files import Files, common_folders, plain_name
from unbroken.image_sets.pixels import SUFFIXES
from unbroken.image_sets.source import Example, Part, Source, reading, some
from unbroken.image_sets.splits import SPLITS, by_split

_LABELS = "dataset.json"
_EDM_NAME = re.compile(r"\d{5}/img\d{8}\.\w+")  # these folders are thousands, not classes

COMPANIONS = (_LABELS,)


def claims(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def read(files: Files, names: list[str], labels: bool | str) -> Source:
    root = common_folders(names)  # a README beside the images' folder changes nothing

    def split_of(name: str) -> str | None:
        return SPLITS.get(name.removeprefix(root).partition("/")[0].lower())

    # A lone folder called "train" among others is a class of vehicle.
    if len(set(map(split_of, names)) - {None}) < 2 or _listed_at(files, names) is not None:
        return Source([_part(files, names, root, bool(labels))])
    groups = by_split(files, names, split_of)
    folders = [root + group[0].removeprefix(root).partition("/")[0] + "/" for group in groups]
    for group, folder in zip(groups, folders, strict=True):
        if not group[-1].startswith(folder):
            raise InputError(f"{files.root} has {folder} and {group[-1]} for one split. Keep one.")
    return Source([_part(files, *pair, bool(labels)) for pair in zip(groups, folders, strict=True)])


def _listed_at(files: Files, names: list[str]) -> str | None:
    """The nearest folder above all of these that has a dataset.json."""
    lists = (name for name in files.names if name.rpartition("/")[2] == _LABELS)
    folders = (name.removesuffix(_LABELS) for name in lists)
    return max(filter(common_folders(names).startswith, folders), default=None)


def _part(files: Files, names: list[str], folder: str, labelled: bool) -> Part:
    labels: Mapping[str, object] = {}
    if labelled and (listed_at := _listed_at(files, names)) is not None:
        labels = _listed_labels(files, names, listed_at)
    elif labelled:
        labels = _folder_labels(files, names, folder)

    def examples() -> Iterator[Example]:
        for name in names:
            yield Example(files.show(name), functools.partial(files.open, name), labels.get(name))

    return Part(len(names), examples)


def _folder_labels(files: Files, names: list[str], prefix: str) -> Mapping[str, object]:
    inner = [name.removeprefix(prefix) for name in names]
    loose = [name for name in inner if "/" not in name]
    if len(loose) == len(names) or all(map(_EDM_NAME.fullmatch, inner)):
        return {}
    if loose:
        raise InputError(
            f"{files.show(prefix)} has a folder for each class, but {some(loose)} in none. "
            "Move each image into its class, or do without classes: labels=false."
        )
    return {prefix + name: name.partition("/")[0] for name in inner}


def _listed_labels(files: Files, names: list[str], prefix: str) -> Mapping[str, object]:
    where = files.show(prefix + _LABELS)
    with reading(where), files.open(prefix + _LABELS) as file:
        content = json.load(file)
    try:
        if (pairs := content["labels"]) is None:
            return {}
        pairs = pairs.items() if isinstance(pairs, dict) else pairs
        labels = {prefix + plain_name(name): label for name, label in pairs}
    except (KeyError, TypeError, ValueError):
        raise InputError(f'{where} should hold {{"labels": [["a.png", 0], ...]}}.') from None
    if len(labels) < len(pairs):
        raise InputError(f"{where} lists an image twice. Keep one label for each.")
    if missing := [name for name in names if name not in labels]:
        raise InputError(f"{where} has no label for {some(missing)}. Add one, or remove the image.")
    if absent := sorted(labels.keys() - set(names)):
        raise InputError(f"{where} lists {some(absent)}, not found. Restore or unlist them.")
    return labels
