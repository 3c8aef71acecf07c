"""Which files are for training and which for validation: by their names, or as the user says."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from unbroken.errors import InputError
from unbroken.wording import listed, shortened

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
SPLITS_ADVICE = "Say which is which, as in 'splits={train: trainA, validation: testA}'"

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


def group_by_name(
    root: str,
    names: Iterable[str],
    notes: list[str],
    split_of: Callable[[str], str | None] = split_in_name,
) -> list[list[str]]:
    """The names of the training files and, if there are any, of the validation files."""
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


def group_as_given(
    root: str, names: Sequence[str], splits: Splits, wrapper: str = ""
) -> list[list[str]]:
    """A pattern may leave out the `wrapper`, the folders that hold every file."""
    groups = []
    for patterns in splits:
        group: set[str] = set()
        for pattern in patterns:
            matches = matcher(pattern.removeprefix("./").rstrip("/"), or_below=True)
            if not (found := [n for n in names if matches(n) or matches(wrapper + n)]):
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


def matcher(pattern: str, or_below: bool = False) -> Callable[[str], bool]:
    """Tests a path against a glob, in which `**` stands for any folders."""
    from wcmatch import glob

    own = [pattern, glob.escape(pattern)]  # a real name may hold brackets
    own += [f"{each}/**" for each in own] if or_below else []
    return glob.compile(own, flags=glob.GLOBSTAR | glob.BRACE | glob.FORCEUNIX, limit=0).match
