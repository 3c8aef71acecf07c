"""Image files: flat, in a folder for each class, or with the dataset.json of EDM's tools."""

import functools
import itertools
import json
import re
from collections.abc import Iterator, Mapping

from unbroken.datasets.sources import former_splits
from unbroken.datasets.sources.captions import MISSING_ADVICE
from unbroken.datasets.sources.examples import Example, ImageOptions, ImageSource
from unbroken.datasets.sources.files import DataFiles, normalized_name, reading
from unbroken.datasets.sources.formats import caption_files, img2dataset
from unbroken.datasets.sources.listing import common_folders
from unbroken.datasets.sources.pixels import SUFFIXES
from unbroken.datasets.sources.split_names import split_in_name, splits_line, without_split
from unbroken.errors import InputError
from unbroken.wording import listed

_LABELS = "dataset.json"
_EDM_NAME = re.compile(r"\d{5}/img\d{8}\.\w+")  # EDM puts 1,000 images in each folder
_FOLDERS = "folders"  # the value of `labels` which says that the folders are the classes
_IF_CLASSES = f"If the folders are the classes, say labels={_FOLDERS}. Otherwise say labels=false."

COMPANIONS = (_LABELS,)


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def read(files: DataFiles, names: list[str], options: ImageOptions) -> list[ImageSource]:
    splits = _splits(files, names)
    groups = [group for _, group in splits]
    if files.rules.refuses_doubt and not files.splits:
        caption_files.check_split_column(files, groups[0])
    found: Mapping[str, object] = {}
    if options.captions:
        found = _captions(files, names, groups, options)
    elif options.labels:
        found = _labels(files, splits, options)
    return [_source(files, group, found) for group in groups]


def _captions(
    files: DataFiles, names: list[str], groups: list[list[str]], options: ImageOptions
) -> Mapping[str, object]:
    train, *validation = groups
    found, absent, unused = caption_files.find(files, names, options)
    # A validation split with no captions at all is left out later, as one with no labels is.
    for group in (train, *(group for group in validation if not found.keys().isdisjoint(group))):
        if missing := [name for name in group if name not in found]:
            problem = f"{files.root} has no caption for {listed(missing)}."
            raise InputError(" ".join(filter(None, [problem, absent, unused, MISSING_ADVICE])))
    if absent and not files.splits:
        there = [f"{common_folders(group)}**" for group in groups]
        files.doubt(absent, f"Restore them, or take what is there with {splits_line(there)}.")
    files.notes += [unused] if unused else []
    return found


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
    has_one_label_file = _json_folder(files, names) is not None
    former = functools.partial(former_splits.of_images, has_one_label_file=has_one_label_file)
    groups = files.by_split(names, are_images=True, former=former)

    def folder(group: list[str]) -> str:
        """It is the root if the classes lie above the splits, as in cat/train."""
        top = "".join(common_folders(group).removeprefix(root).partition("/")[:2])
        return root + top if split_in_name(top) or not files.rules.refuses_doubt else root

    return [(folder(group), group) for group in groups]


def _folder_of_split(names: list[str], patterns: tuple[str, ...]) -> str:
    """The folder that the user has named, if it is just one. Any classes lie inside it."""
    shared = common_folders(names)
    named = normalized_name(patterns[0]) + "/"
    return named if len(patterns) == 1 and shared.startswith(named) else shared


def _labels(
    files: DataFiles, splits: list[tuple[str, list[str]]], options: ImageOptions
) -> Mapping[str, object]:
    images, wanted = [name for _, group in splits for name in group], options.labels
    json_folders = [_json_folder(files, group) if wanted is True else None for _, group in splits]
    may_look = wanted is True and files.rules.reads_metadata and set(json_folders) == {None}
    is_named = wanted not in (True, _FOLDERS)
    if (may_look or is_named) and (found := caption_files.labels(files, images, options)):
        return found
    used = {prefix + _LABELS for prefix in json_folders if prefix is not None}
    for name in (name for name in files.names if name.rpartition("/")[2] == _LABELS):
        is_about_them = any(image.startswith(name.removesuffix(_LABELS)) for image in images)
        if name not in used and is_about_them and wanted is True:
            problem = f"{files.show(name)} labels only some of the images, and is not used."
            files.doubt(problem, f"Give the path of its folder. {_IF_CLASSES}")
    shards = img2dataset.folders(files.names) if files.rules.reads_metadata else set()
    labels: dict[str, object] = {}
    for (folder, names), json_folder in zip(splits, json_folders, strict=True):
        if json_folder is not None:
            labels |= _json_labels(files, names, json_folder)
        elif wanted is not True or not {name.rpartition("/")[0] for name in names} <= shards:
            known = set(map(str, labels.values()))
            own = _folder_labels(files, names, _parent_of_classes(names, folder, known))
            if wanted is True:
                _doubt_numbers(files, sorted(set(own.values())))
            labels |= _as_in_training(files, own, known) if known else own
    return labels


def _doubt_numbers(files: DataFiles, classes: list[str]) -> None:
    """Large sets are filed in folders such as 00000, 01000 and 02000, or 00000, 00001 and 00002."""
    if len(classes) < 2 or not all(name.isdecimal() and len(name) < 20 for name in classes):
        return
    steps = {b - a for a, b in itertools.pairwise(sorted(map(int, classes)))}
    if all(step % 100 == 0 for step in steps) or (min(map(len, classes)) > 3 and steps == {1}):
        files.doubt(
            f"The folders {listed(classes)} of {files.root} may be classes, or only where the "
            "images were filed.",
            _IF_CLASSES,
        )


def _as_in_training(files: DataFiles, labels: dict[str, str], known: set[str]) -> dict[str, str]:
    """The validation images in testA belong to the class that training calls trainA."""
    if not labels or not known.isdisjoint(labels.values()):
        return labels
    alike = {without_split(name): name for name in known}
    classes = {name: alike.get(without_split(name)) for name in sorted(set(labels.values()))}
    if files.rules.refuses_doubt and len(alike) == len(known) and all(classes.values()):
        return {image: str(classes[label]) for image, label in labels.items()}
    files.doubt(
        f"The validation images in {files.root} have the classes {listed(classes)}, and no "
        "training image has one of those.",
        "Name the folders alike, or do without classes: labels=false.",
    )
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


def _folder_labels(files: DataFiles, names: list[str], prefix: str) -> dict[str, str]:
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
