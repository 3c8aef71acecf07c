"""What the names of files and folders say about their split. One rule serves every format."""

import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from unbroken.datasets.sources.listing import common_folders
from unbroken.datasets.sources.series import series_of
from unbroken.errors import InputError
from unbroken.wording import listed

TRAIN, VALIDATION, TEST = "train", "validation", "test"
Groups = dict[str | None, list[str]]  # the names by split. None has those that are left out.

_SPLITS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), VALIDATION),
    **dict.fromkeys(("test", "tests", "testing", "t10k", "eval", "evaluation"), TEST),
    **dict.fromkeys(("holdout", "heldout"), TEST),
}
_FILLERS = (
    *("set", "sets", "data", "dataset", "split", "subset", "part", "shard", "batch", "of"),
    *("image", "images", "img", "imgs"),
)
_ANY_SPLIT = "|".join(sorted(_SPLITS, key=len, reverse=True))
_JOINED = re.compile(rf"({_ANY_SPLIT})({_ANY_SPLIT}|{'|'.join(_FILLERS)})")  # testset, trainval
_HINT = re.compile(r"train|val|dev|test|t10k|h[eo]ld", re.IGNORECASE)  # spares most names the rest
_WORD = re.compile(r"t10k|[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # trainA is two words
_CLASS_KEYS = ("label", "labels", "class", "category", "target")  # of a partition: label=train


class _Mark(NamedTuple):
    """A folder or a file whose name has a split's word."""

    path: str  # a folder's ends in a slash
    split: str  # none of the three if it has words of several, as trainval has
    is_plain: bool  # it says nothing else, as in train2017 or testA, but not in unit_test
    ends_in_it: bool  # as in my_val_set, but not in "test tube"


def words_in(name: str) -> list[str]:
    return re.findall(r"t10k|[a-z]+", name.lower())


def _words(name: str) -> list[str]:
    """Without fillers, numbers and single letters."""
    name = re.sub(r"(?i)(h[eo]ld)[-_ ]out", r"\1out", name)
    parts = ((word.lower(), _JOINED.fullmatch(word.lower())) for word in _WORD.findall(name))
    words = (own for word, joined in parts for own in (joined.groups() if joined else (word,)))
    return [word for word in words if len(word) > 1 and word not in _FILLERS]


def _mark(path: str, name: str) -> _Mark | None:
    if not _HINT.search(name) or not (words := _words(name)):
        return None
    if not (splits := {_SPLITS[word] for word in words if word in _SPLITS}):
        return None
    split = splits.pop() if len(splits) == 1 else "+".join(sorted(splits))
    return _Mark(path, split, all(word in _SPLITS for word in words), words[-1] in _SPLITS)


def _folder_mark(start: int, folder: str) -> _Mark | None:
    """That of the outermost folder past `start`, unless only an inner one is clear."""
    marks = []
    for match in re.finditer(r"([^/=]*=)?([^/]*)/", folder[start:]):
        path, key = folder[: start + match.end()], (match[1] or "")[:-1]
        if _mark(path, key):  # is_test=0 and is_test=1 are two splits
            marks.append(_Mark(path, match[0], False, True))
        elif key.lower() not in _CLASS_KEYS and (mark := _mark(path, match[2])):
            marks.append(mark)
    return min(marks, key=lambda mark: mark.split not in _SPLITS, default=None)


def _file_mark(name: str) -> _Mark | None:
    stem = re.sub(r"\.\w+(\.(gz|bz2|xz|zstd?))?$", "", name.rpartition("/")[2])
    return _mark(name, stem)


def split_in_name(name: str) -> str | None:
    """The split of one path, such as `test/0.parquet` or `x_val.npy`."""
    mark = _folder_mark(0, name[: name.rfind("/") + 1]) or _file_mark(name)
    return mark.split if mark else None


def is_named_for_a_split(name: str) -> bool:
    """Whether a file's own name says nothing else, as val.json, and not val_results.json."""
    return bool((mark := _file_mark(name)) and mark.is_plain)


def without_split(name: str) -> str:
    """What trainA and testA, or cat_train and cat_val, have in common."""
    return _WORD.sub(lambda word: "" if word[0].lower() in _SPLITS else word[0], name)


def by_name(root: str, names: Sequence[str], are_images: bool) -> Groups:
    """Folders decide, and then the files' own names. Whatever is doubtful is refused.

    The folders of images may be classes, such as "train" and "test tube", and their own names may
    say what they show. So it takes more to raise a doubt there.
    """
    shared = common_folders(names)
    in_folder = functools.cache(functools.partial(_folder_mark, len(shared)))
    folders = [in_folder(name[: name.rfind("/") + 1]) for name in names]
    if all(folders):
        return _grouped(root, names, folders, are_images)
    files = list(map(_file_mark, names))
    marks = [folder or file for folder, file in zip(folders, files, strict=True)]
    if are_images and not _has_held_out(folders):
        marks = files if all(files) else list(map(_doubt_of_image, folders, files))
        if not all(files) and not _has_held_out(marks):
            return {TRAIN: list(names)}
    around = _mark("", f"{root}/{shared}".rstrip("/").rpartition("/")[2])
    is_in_a_split = around and around.is_plain and not any(folders)
    if is_in_a_split and not any(mark and mark.is_plain and mark.split != TRAIN for mark in marks):
        if all(marks) and {TRAIN} < {mark.split for mark in marks if mark}:
            raise _doubt(root, names, marks)  # the folder may be called train by chance
        return {TRAIN: list(names)}
    return _grouped(root, names, marks, are_images)


def _has_held_out(marks: Iterable[_Mark | None]) -> bool:
    """Whether one is more than a class such as "test tube": by itself, or beside its train."""
    found = {mark for mark in marks if mark}
    trained = {without_split(mark.path) for mark in found if mark.split == TRAIN}
    has_train = any(mark.split == TRAIN and mark.is_plain for mark in found)
    held = (mark for mark in found if mark.split != TRAIN)
    return any(has_train or own.ends_in_it or without_split(own.path) in trained for own in held)


def _doubt_of_image(folder: _Mark | None, file: _Mark | None) -> _Mark | None:
    """test_001.png is one of a series. test.png and "blood test 1.png" are pictures like others."""
    is_numbered = file and file.is_plain and re.search(r"\d[^/]*$", file.path)
    return file if is_numbered else folder


def _grouped(
    root: str, names: Sequence[str], marks: Sequence[_Mark | None], are_images: bool
) -> Groups:
    groups: Groups = {}
    for name, mark in zip(names, marks, strict=True):
        groups.setdefault(mark.split if mark else None, []).append(name)
    distinct = [mark for mark in dict.fromkeys(marks) if mark]
    # Hugging Face's other splits, such as `extra` and `unlabeled`, lie beside `train`.
    has_train = any(mark.split == TRAIN and mark.is_plain for mark in distinct)
    are_others_known = all(has_train and series_of(name) for name in groups.get(None, ()))
    if len(groups) == 1:
        groups = {TRAIN: list(names)}
    elif TRAIN not in groups or groups.keys() - {*_SPLITS, None} or not are_others_known:
        raise _doubt(root, names, marks)
    for split in (TRAIN, VALIDATION if VALIDATION in groups else TEST):
        variants = {_variant(mark, are_images) for mark in distinct if mark.split == split}
        if len(variants - {None}) > 1:
            raise _doubt(root, names, marks)
    return groups


def _variant(mark: _Mark, are_images: bool) -> str | None:
    """What tells trainA from trainB, and train_images from train_masks. Shards are numbered."""
    if mark.path.endswith("/"):
        folder = mark.path.split("/")[-2]
        return folder if are_images else re.sub(r"\d", "", folder)
    return series.stem.rpartition("/")[2] if (series := series_of(mark.path)) else None


def _doubt(root: str, names: Sequence[str], marks: Sequence[_Mark | None]) -> InputError:
    shared = common_folders(names)
    parts: dict[str, str | None] = {}  # a pattern for each part of the data, and its split
    for name, mark in zip(names, marks, strict=True):
        if mark and mark.path.endswith("/"):
            parts.setdefault(mark.path[:-1], mark.split)
        elif not mark and "/" in (inner := name.removeprefix(shared)):
            parts.setdefault(shared + inner.partition("/")[0], None)
        else:
            parts.setdefault(re.sub(r"\d+(?=[^/]*$)", "*", name), mark.split if mark else None)
    train = min(parts, key=lambda part: (parts[part] != TRAIN, parts[part] is not None))
    held = (part for own in (VALIDATION, TEST) for part in parts if parts[part] == own)
    example = splits_line([train, *itertools.islice((p for p in held if p != train), 1)])
    shown = sorted(parts, key=lambda part: parts[part] is None)
    return InputError(
        f"Cannot tell what to train on in {root}, which holds {listed(shown)}. Rename them, "
        f"or name the splits with splits=, as in {example}. "
        f"To train on all of it, give {splits_line(['**'])}."
    )


def splits_line(patterns: Iterable[str]) -> str:
    """The setting for a pattern to train on and perhaps one to validate on, as it is typed."""
    quoted = (own if re.fullmatch(r"[A-Za-z][\w./=-]*", own) else f'"{own}"' for own in patterns)
    pairs = (f"{split}: {own}" for split, own in zip((TRAIN, VALIDATION), quoted, strict=False))
    return f"'splits={{{', '.join(pairs)}}}'"


def refuse_mixed_rows(where: str, values: Iterable[object]) -> None:
    """`values` are those of a column called `split`, in the rows that would be trained on."""
    texts = sorted({value for value in values if isinstance(value, str)})
    splits = {mark.split if (mark := _mark("", text)) else None for text in texts}
    if len(splits) > 1 and splits - {TRAIN, None}:
        raise InputError(
            f"The column 'split' of {where} holds {listed(texts)}, and only files can be told "
            "apart. Store each split in files of its own, such as with partition_cols=['split']. "
            f"To train on all of it, give {splits_line(['**'])}."
        )
