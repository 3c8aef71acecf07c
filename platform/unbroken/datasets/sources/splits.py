"""Which files are for training and which for validation: by their names, or as the user says."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from unbroken.datasets.sources.listing import is_parquet, matching_names
from unbroken.errors import InputError
from unbroken.wording import listed, shortened

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
SPLITS_ADVICE = "Say which is which, as in 'splits={train: trainA, validation: testA}'"
HUB_SHARD = re.compile(r"(.+)-\d{5}-of-(\d{5})(-\w+)?\.parquet")  # as Hugging Face names them

# As the user gives them: for "train" and "validation", one or several files, folders or globs.
GivenSplits = Mapping[Any, str | Sequence[str]]
Splits = tuple[tuple[str, ...], ...]  # the patterns for training, then any for validation


def words_in(name: str) -> list[str]:
    return re.findall(r"t10k|[a-z]+", name.lower())


def split_in_name(name: str) -> str | None:
    """The split in a name such as `train-00000.parquet`, `test/0.parquet` or `x_val.npy`."""
    return next((SPLITS[word] for word in reversed(words_in(name)) if word in SPLITS), None)


def checked_splits(given: Any) -> Splits | None:
    if given is None:
        return None
    if isinstance(given, Mapping) and {"train"} <= set(given) <= {"train", "validation"}:
        values = (given[split] for split in ("train", "validation") if split in given)
        splits = tuple(tuple(v) if isinstance(v, list | tuple) else (v,) for v in values)
        if all(own and all(isinstance(name, str) and name for name in own) for own in splits):
            return splits
    raise InputError(
        f"splits={shortened(given)}: give the names of files or folders under `train`, and if you "
        "like under `validation`, as in {train: [trainA, trainB], validation: testA}."
    )


def split_files(
    root: str,
    names: Sequence[str],
    splits: Splits | None,
    notes: list[str],
    split_of: Callable[[str], str | None] = split_in_name,
    wrapper: str = "",
) -> list[list[str]]:
    """The names of the training files and, if there are any, of the validation files.

    `wrapper` is the folders that were cut from the start of every name. `splits` may include them.
    """
    if splits:
        groups = _as_given(root, names, splits, wrapper)
    else:
        groups = _by_name(root, _without_other_splits(root, names, notes), notes, split_of)
    notes += (note for group in groups for note in _missing_shards(group))
    return groups


def folders_of(names: Iterable[str]) -> list[str]:
    return sorted({name.rpartition("/")[0] or "." for name in names})


def _hub_shards(names: Iterable[str]) -> list[re.Match[str]]:
    return list(filter(None, map(HUB_SHARD.fullmatch, filter(is_parquet, names))))


def _without_other_splits(root: str, names: Sequence[str], notes: list[str]) -> Sequence[str]:
    """Leave out splits such as `extra` and `unlabeled`, which lie beside the training shards."""
    other = [shard[0] for shard in _hub_shards(names) if not split_in_name(shard[0])]
    if not other or "train" not in map(split_in_name, names):
        return names
    notes.append(f"These splits of {root} are left out: {listed(other)}.")
    return sorted(set(names) - set(other))


def _missing_shards(names: Iterable[str]) -> list[str]:
    counts = Counter((shard[1], int(shard[2])) for shard in _hub_shards(names))
    return [
        f"Reading only {count:,} of the {total:,} shards of {stem}."
        for (stem, total), count in counts.items()
        if count < total
    ]


def _by_name(
    root: str, names: Iterable[str], notes: list[str], split_of: Callable[[str], str | None]
) -> list[list[str]]:
    groups: dict[str | None, list[str]] = {}
    for name in names:
        groups.setdefault(split_of(name), []).append(name)
    if len(groups) == 1:
        return list(groups.values())
    if None in groups or "train" not in groups:
        raise InputError(
            f"Cannot tell what to train on in {root}, which holds "
            f"{listed([group[0] for group in groups.values()])}. Put train, validation or test in "
            "every name, name the splits with splits=, or give the path of the training data alone."
        )
    if len(groups) == 3:
        notes.append(f"The test split of {root} is left out: {listed(groups['test'])}.")
    return [groups["train"], groups.get("validation") or groups["test"]]


def _as_given(root: str, names: Sequence[str], splits: Splits, wrapper: str) -> list[list[str]]:
    groups = []
    for patterns in splits:
        group: set[str] = set()
        for pattern in patterns:
            if not (
                found := matching_names(pattern.removeprefix("./").rstrip("/"), names, wrapper)
            ):
                tops = dict.fromkeys(name.partition("/")[0] for name in names)
                raise InputError(
                    f"splits names {shortened(pattern)!r}, and {root} has no such data. "
                    f"It has {listed(tops)}."
                )
            group.update(found)
        groups.append(group)
    if len(groups) == 2 and (both := groups[0] & groups[1]):
        raise InputError(f"splits puts {listed(sorted(both))} in both splits. Keep each in one.")
    return [[name for name in names if name in group] for group in groups]
