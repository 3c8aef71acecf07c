"""Image files: flat, in a folder for each class, or with the dataset.json of EDM's tools."""

import functools
import json
import re
from collections.abc import Iterator, Mapping

from unbroken.datasets.sources.captions import MISSING_ADVICE
from unbroken.datasets.sources.examples import Example, ImageOptions, ImageSource
from unbroken.datasets.sources.files import DataFiles, normalized_name, reading
from unbroken.datasets.sources.formats import caption_files
from unbroken.datasets.sources.listing import common_folders
from unbroken.datasets.sources.pixels import SUFFIXES
from unbroken.datasets.sources.splits import SPLITS, SPLITS_ADVICE, split_in_name
from unbroken.errors import InputError
from unbroken.wording import listed

_LABELS = "dataset.json"
_EDM_NAME = re.compile(r"\d{5}/img\d{8}\.\w+")  # EDM puts 1,000 images in each folder
# Not "test tube" or "valley", which are classes.
_LIKE_HELD_OUT = re.compile(
    r"(.*[-_. ])?(?i:test|testing|val|valid|validation)"
    r"([-_. ]?([A-Z]\w*|[a-z]|\d\w*|set|data|images))?"
)

COMPANIONS = (_LABELS,)


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def read(files: DataFiles, names: list[str], options: ImageOptions) -> list[ImageSource]:
    if options.captions:
        return _captioned(files, names, options.captions)
    splits = _splits(files, names)
    found = _labels(files, splits) if options.labels else {}
    return [_source(files, group, found) for _, group in splits]


def _captioned(files: DataFiles, names: list[str], captions: bool | str) -> list[ImageSource]:
    train, *validation = (group for _, group in _splits(files, names))
    found, unmatched = caption_files.find(files, names, captions)
    # A validation split with no captions at all is left out later, as one with no labels is.
    for group in (train, *(group for group in validation if not found.keys().isdisjoint(group))):
        if missing := [name for name in group if name not in found]:
            problem = f"{files.root} has no caption for {listed(missing)}."
            raise InputError(" ".join([problem, *unmatched, MISSING_ADVICE]))
    files.notes += unmatched
    return [_source(files, group, found) for group in (train, *validation)]


def _source(files: DataFiles, names: list[str], labels: Mapping[str, object]) -> ImageSource:
    def examples() -> Iterator[Example]:
        for name in names:
            yield Example(files.show(name), functools.partial(files.open, name), labels.get(name))

    return ImageSource(len(names), examples)


def _splits(files: DataFiles, names: list[str]) -> list[tuple[str, list[str]]]:
    """The folder and the images of each split."""
    if files.splits:
        groups = files.by_split(names)
        return [(_folder_of_split(group, files.splits[n]), group) for n, group in enumerate(groups)]
    root = common_folders(names)  # a README beside the images' folder changes nothing

    def top(name: str) -> str:
        folder, slash, _ = name.removeprefix(root).partition("/")
        return folder if slash else ""

    splits = {folder: split_in_name(folder) for folder in set(map(top, names))}  # as in train2017
    kinds = set(splits.values())
    if None in kinds or "train" not in kinds or len(kinds) < len(splits):
        # Among other folders, "train" is a class of vehicle, and "test tube" is a class too.
        splits = {folder: SPLITS.get(folder.lower()) for folder in splits}
        if len(set(splits.values()) - {None}) < 2 or _json_folder(files, names) is not None:
            files.notes += _doubt_of_splits(files, sorted(splits))
            return [(root, names)]
    groups = files.by_split(names, lambda name: splits[top(name)])
    for first, last in ((group[0], group[-1]) for group in groups):
        if top(first) != top(last):
            raise InputError(f"{files.root} has {first} and {last} for one split. Keep one.")
    return [(f"{root}{top(group[0])}/", group) for group in groups]


def _folder_of_split(names: list[str], patterns: tuple[str, ...]) -> str:
    """The folder that the user has named, if it is just one. Any classes lie inside it."""
    shared = common_folders(names)
    named = normalized_name(patterns[0]) + "/"
    return named if len(patterns) == 1 and shared.startswith(named) else shared


def _doubt_of_splits(files: DataFiles, folders: list[str]) -> list[str]:
    """Folders such as trainA and testA, or val_2 beside others, look like splits and are none."""
    if not (tests := [name for name in folders if _LIKE_HELD_OUT.fullmatch(name)]):
        return []
    return [
        f"The images in {listed(tests)} of {files.root} are trained on, like those of every other "
        f"folder. {SPLITS_ADVICE}."
    ]


def _labels(files: DataFiles, splits: list[tuple[str, list[str]]]) -> Mapping[str, object]:
    json_folders = [_json_folder(files, group) for _, group in splits]
    used = {prefix + _LABELS for prefix in json_folders if prefix is not None}
    if unused := [name for name in files.names if name.endswith(_LABELS) and name not in used]:
        files.notes.append(f"These labels in {files.root} are not used: {listed(unused)}.")
    labels: dict[str, object] = {}
    for (folder, names), json_folder in zip(splits, json_folders, strict=True):
        if json_folder is not None:
            labels |= _json_labels(files, names, json_folder)
        else:
            parent = _parent_of_classes(names, folder, set(map(str, labels.values())))
            labels |= _folder_labels(files, names, parent)
    return labels


def _parent_of_classes(names: list[str], folder: str, known: set[str]) -> str:
    """Skip folders that wrap all images, as in train/train/cat, unless one is a `known` class."""
    shared = common_folders(names)
    if len(known) < 2:
        return shared if all("/" in name.removeprefix(shared) for name in names) else folder
    for wrapper in shared.removeprefix(folder).split("/")[:-1]:
        if wrapper in known:
            break
        folder += f"{wrapper}/"
    return folder


def _json_folder(files: DataFiles, names: list[str]) -> str | None:
    """The nearest folder above all of `names` that has a dataset.json."""
    found = (name for name in files.names if name.rpartition("/")[2] == _LABELS)
    folders = (name.removesuffix(_LABELS) for name in found)
    return max(filter(common_folders(names).startswith, folders), default=None)


def _folder_labels(files: DataFiles, names: list[str], prefix: str) -> Mapping[str, object]:
    inner = [name.removeprefix(prefix) for name in names]
    loose = [name for name in inner if "/" not in name]
    if len(loose) == len(names) or all(map(_EDM_NAME.fullmatch, inner)):
        return {}
    if loose:
        raise InputError(
            f"{files.show(prefix)} has a folder for each class, but {listed(loose)} in none. "
            "Move each image into its class, or do without classes: labels=false."
        )
    labels = {name: name.removeprefix(prefix).partition("/")[0] for name in names}
    classes = sorted(set(labels.values()))
    if len({name.rpartition("/")[0] for name in inner}) > len(classes):
        files.notes.append(
            f"The classes in {files.show(prefix)} are its top folders, {listed(classes)}, and not "
            "those inside them. Give a folder's own path to use those."
        )
    return labels


def _json_labels(files: DataFiles, names: list[str], prefix: str) -> Mapping[str, object]:
    where = files.show(prefix + _LABELS)
    with reading(where), files.open(prefix + _LABELS) as file:
        content = json.load(file)
    try:
        if (pairs := content["labels"]) is None:
            return {}
        pairs = pairs.items() if isinstance(pairs, dict) else pairs
        labels = {prefix + normalized_name(name): label for name, label in pairs}
    except (KeyError, TypeError, ValueError):
        raise InputError(f'{where} should hold {{"labels": [["a.png", 0], ...]}}.') from None
    if len(labels) < len(pairs):
        raise InputError(f"{where} lists an image twice. Keep one label for each.")
    if missing := [name for name in names if name not in labels]:
        raise InputError(f"{where} has no label for {listed(missing)}. Label or remove each.")
    if absent := sorted(labels.keys() - set(filter(is_image, files.names))):
        raise InputError(f"{where} lists {listed(absent)}, not found. Restore or unlist them.")
    return labels
