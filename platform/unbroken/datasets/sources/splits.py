"""Which files are for training and which for validation: by their names, or as the user says."""

import contextlib
import dataclasses
import itertools
import os
import re
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from unbroken.datasets.rules import Rules
from unbroken.datasets.sources import former_splits
from unbroken.datasets.sources.listing import matching_names
from unbroken.datasets.sources.other_formats import unread_tables
from unbroken.datasets.sources.series import gaps, numbers_by_series
from unbroken.datasets.sources.split_names import (
    TEST,
    TRAIN,
    VALIDATION,
    Groups,
    by_name,
    splits_line,
)
from unbroken.errors import InputError
from unbroken.wording import listed, shortened

# As the user gives them: for "train" and "validation", one or several files, folders or globs.
GivenSplits = Mapping[Any, str | Sequence[str]]
Splits = tuple[tuple[str, ...], ...]  # the patterns for training, then any for validation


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


@dataclasses.dataclass
class Splitter:
    root: str  # for messages
    given: Splits | None
    rules: Rules
    notes: list[str]
    chosen: str = "*"  # the pattern that the location has for the files' own names
    wrapper: str = ""  # the folders that were cut from every name. `given` may include them.
    had_other_splits: bool = False  # under the rules of version 1

    def split(
        self,
        names: Sequence[str],
        are_images: bool = False,
        former: Callable[[Sequence[str]], Groups | None] = former_splits.of_files,
        known: Groups | None = None,  # if the format has its own names for the splits
    ) -> list[list[str]]:
        """The names of the training files and, if there are any, of the validation files."""
        if self.given:
            groups = _as_given(self.root, names, self.given, self.wrapper)
        elif known:
            groups = _used(known)
        else:
            groups = self._by_name(names, are_images, former(names))
        self._check_series(groups)
        if not self.given:
            self._check_gaps(names, groups)
        return groups

    def _by_name(
        self, names: Sequence[str], are_images: bool, former: Groups | None
    ) -> list[list[str]]:
        if self.rules.refuses_doubt or not former:
            groups = by_name(self.root, names, are_images)
            self.had_other_splits = bool(former and _used(former) != _used(groups))
        else:
            groups, is_sound = former, False
            with contextlib.suppress(InputError):
                is_sound = _used(former) == _used(by_name(self.root, names, are_images))
            if not is_sound:
                self.notes.append(
                    f"data_rules=1 keeps a doubtful guess at the splits of {self.root}, so files "
                    "for testing may be trained on. A new run would not."
                )
        if others := groups.get(None):
            self.notes.append(f"These splits of {self.root} are left out: {listed(others)}.")
        if VALIDATION in groups and TEST in groups:
            self.notes.append(f"The test split of {self.root} is left out: {listed(groups[TEST])}.")
        return _used(groups)

    def _check_series(self, groups: list[list[str]]) -> None:
        """A part of a series is meant only if the user's patterns would not take the rest."""
        found = list(map(numbers_by_series, groups))
        example = list(map(_first_run, groups))
        advice = f"name those that you want, as in {splits_line(example)}."
        for own, patterns in zip(found, self.given or itertools.repeat(("**",)), strict=False):
            stems = [series.stem for series in own]
            for series, numbers in own.items():
                if stems.count(series.stem) > 1 and not self.given:
                    problem = f"{self.root} has two versions of the shards {series.stem}*."
                    self.rules.doubt(self.notes, problem, f"Delete one, or {advice}")
                if len(numbers) >= series.total:
                    continue
                problem = f"only {len(numbers):,} of the {series.total:,} shards {series.stem}*"
                missing = [series.name(n) for n in range(series.total) if n not in numbers]
                wanted = (name for own in patterns for name in _matches(own, missing, self.wrapper))
                if matching_names(self.chosen, [name.rpartition("/")[2] for name in wanted]):
                    problem = f"{self.root} has {problem}."
                    self.rules.doubt(self.notes, problem, f"Fetch the rest, or {advice}")
                else:
                    self.notes.append(f"Reading {problem}.")

    def _check_gaps(self, names: Sequence[str], groups: list[list[str]]) -> None:
        """A number that is in another folder has only been moved, as into a split."""
        files = [name.rpartition("/")[2] for name in names]
        if missing := matching_names(self.chosen, gaps(files)):
            problem = f"The numbered shards of {self.root} lack {listed(missing)}."
            stems = (os.path.commonprefix(group).rstrip(string.digits) for group in groups)  # noqa: RUF071
            line = splits_line(f"{stem}*" for stem in stems)
            advice = f"Fetch the rest, or go on without them with {line}."
            self.rules.doubt(self.notes, problem, advice)

    def check_formats(self, read: Sequence[str], names: Iterable[str]) -> None:
        """Of all the `names` at the location, only those in one format are `read`."""
        lost = unread_tables(read, names)
        if self.given:
            patterns = itertools.chain(*self.given)
            lost = sorted({name for own in patterns for name in _matches(own, lost, self.wrapper)})
        if lost:
            self.rules.doubt(
                self.notes,
                f"{self.root} has data in two formats, and beside {read[0]} these would be left "
                f"out: {listed(lost)}.",
                "Convert them, or do without them by a pattern that ends in "
                f"*.{read[0].rpartition('.')[2]}.",
            )

    def check_folders(self, names: Iterable[str], are_chosen: bool = False) -> None:
        """Hugging Face keeps each version of a set in a folder. Numbered ones are parts of one."""
        folders = sorted({name.rpartition("/")[0] or "." for name in names})
        if len({re.sub(r"(?<![v\d])\d+", "", own) for own in folders}) > 1 and not self.given:
            where = f"The shards in {listed(folders)} of {self.root}"
            if are_chosen:  # by a pattern
                self.notes.append(f"{where} are read as one set.")
                return
            self.rules.doubt(
                self.notes,
                f"{where} lie in several folders, which may be versions of one set.",
                "Give one folder, or a pattern such as */*.parquet to read them as one set.",
            )


def _first_run(names: list[str]) -> str:
    """A pattern for the shards up to the first gap, as an example for the user."""
    for series, numbers in numbers_by_series(names).items():
        last = next(n for n in itertools.count(min(numbers)) if n + 1 not in numbers)
        return series.pattern(min(numbers), last)
    return names[0]


def _used(groups: Groups) -> list[list[str]]:
    return list(filter(None, (groups[TRAIN], groups.get(VALIDATION) or groups.get(TEST))))


def _matches(pattern: str, names: Iterable[str], wrapper: str) -> list[str]:
    return matching_names(pattern.removeprefix("./").rstrip("/"), names, wrapper)


def _as_given(root: str, names: Sequence[str], splits: Splits, wrapper: str) -> list[list[str]]:
    groups = []
    for patterns in splits:
        group: set[str] = set()
        for pattern in patterns:
            if not (found := _matches(pattern, names, wrapper)):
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
