"""Numbered shards. Some names say how many there are, as train-00003-of-00008.parquet does."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from unbroken.datasets.sources.listing import is_shard

_NAME = re.compile(r"(.*?)(\d{1,6})-of-(\d{1,6})([^/\d][^/]*)")
_PADDED = re.compile(r"(.*?)(?<!\d)(\d{3,8})(\.[^/\d]+(?:bz2)?)")


class Series(NamedTuple):
    stem: str  # all before the number
    total: int
    digits: int
    ending: str  # all after the number

    def name(self, number: int) -> str:
        return f"{self.stem}{number:0{self.digits}d}{self.ending}"

    def pattern(self, first: int, last: int) -> str:
        first_name, last_name = (f"{number:0{self.digits}d}" for number in (first, last))
        numbers = first_name if first == last else f"{{{first_name}..{last_name}}}"
        return f"{self.stem}{numbers}-of-{self.ending.split('-of-')[1].partition('-')[0]}*"


def series_of(name: str) -> Series | None:
    if "-of-" in name and is_shard(name) and (match := _NAME.fullmatch(name)):
        return Series(match[1], int(match[3]), len(match[2]), name[match.end(2) :])
    return None


def numbers_by_series(names: Iterable[str]) -> dict[Series, set[int]]:
    """Each shard's ending may have a hash of its own, so the first stands for all."""
    first: dict[tuple[str, int], Series] = {}
    numbers: dict[Series, set[int]] = {}
    for name in names:
        if series := series_of(name):
            number = int(name[len(series.stem) :][: series.digits])
            numbers.setdefault(first.setdefault(series[:2], series), set()).add(number)
    return numbers


def gaps(names: Iterable[str]) -> list[str]:
    """The missing names in runs such as 0000.tar to 0099.tar. Numbers far apart are no run."""
    runs: dict[tuple[str, int, str], set[int]] = {}
    for name in names:
        if "-of-" not in name and is_shard(name) and (match := _PADDED.fullmatch(name)):
            runs.setdefault((match[1], len(match[2]), match[3]), set()).add(int(match[2]))
    return [
        f"{stem}{number:0{digits}d}{ending}"
        for (stem, digits, ending), numbers in runs.items()
        if min(numbers) < 10 ** (digits - 1)  # padded, so they are no years
        if max(numbers) - min(numbers) < 2 * len(numbers) - 1
        for number in range(min(numbers), max(numbers))
        if number not in numbers
    ]
