"""Finding the shards that a folder, a file, a glob or a brace pattern stands for."""

import os
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from unbroken.datasets.sources.files import TARS, common_folders, is_ignored
from unbroken.datasets.sources.formats.parquet_images import SHARD
from unbroken.datasets.sources.splits import matcher
from unbroken.errors import InputError
from unbroken.settings import limits
from unbroken.storage import open_folder, open_parent
from unbroken.storage.folder import Folder, Stamp, read_errors_as_input
from unbroken.storage.location import Location, LocationLike, is_pattern
from unbroken.wording import listed

PARQUETS = (".parquet", ".pq")


def is_tar(name: str) -> bool:
    return name.lower().endswith(TARS)


def only_describes_tars(names: Collection[str]) -> bool:
    """Whether each Parquet file has a tar of its name, as img2dataset writes them."""
    stems = {name.rpartition(".tar")[0] for name in names if is_tar(name)}
    return all(n.rpartition(".")[0] in stems for n in names if n.lower().endswith(PARQUETS))


@dataclass(frozen=True)
class ShardListing:
    folder: Folder
    stamps: dict[str, Stamp]  # by name, in sorted order
    notes: list[str]

    @classmethod
    def of(cls, given: LocationLike) -> Self:
        if not isinstance(given, str | os.PathLike):
            raise InputError(
                f"Shards are named by one path or pattern, not a {type(given).__name__}. "
                "Braces can list several, as in {a,b}/*.tar."
            )
        location = Location.parse(given)
        with read_errors_as_input(location):
            folder, stamps = _at(location)
            if not stamps and is_pattern(location.address):
                folder, stamps = _matching(location)
        if not stamps:
            raise InputError(
                f"There is no data at {location.without_query()}: it is missing or empty. "
                "Give shards that every node can read."
            )
        return cls.among(folder, stamps)

    @classmethod
    def among(cls, folder: Folder, stamps: dict[str, Stamp]) -> Self:
        tars = sorted(filter(is_tar, stamps))
        parquets = sorted(name for name in stamps if name.lower().endswith(PARQUETS))
        if not tars and not parquets:
            raise InputError(
                f"{folder.location.without_query()} has no tar or Parquet shards, only "
                f"{listed(sorted(stamps))}. For image files, use load_images."
            )
        notes = _missing_numbers(parquets) if not tars else []
        if tars and not only_describes_tars(stamps):
            raise InputError(
                f"{folder.location.without_query()} has shards of two kinds, such as {tars[0]} and "
                f"{parquets[0]}. Choose one with a pattern that ends in *.tar or *.parquet."
            )
        return cls(folder, {name: stamps[name] for name in tars or parquets}, notes)

    def __str__(self) -> str:
        return self.folder.location.without_query()


def _at(location: Location) -> tuple[Folder, dict[str, Stamp]]:
    parent, name = open_parent(location)
    if name and (stamp := parent.stamp(name)):
        return parent, {name: stamp}
    folder = open_folder(location)
    return folder, folder.walk(is_ignored)


def _matching(location: Location) -> tuple[Folder, dict[str, Stamp]]:
    """Lists each folder once, since asking for each shard would take a request each."""
    paths = _expanded(location.address)
    by_folder: dict[str, list[str]] = {}
    for path in paths:
        fixed = re.split(r"[*?\[]", path, maxsplit=1)[0]
        parent = fixed[: fixed.rfind("/") + 1]
        by_folder.setdefault(parent, []).append(path.removeprefix(parent))
    root = common_folders(by_folder)
    if root.endswith("://"):
        raise InputError(f"{location.without_query()} spans buckets. Join those with a Mixture.")

    stamps: dict[str, Stamp] = {}
    missing = []
    for parent, patterns in by_folder.items():
        is_flat = all("/" not in p and p.lower().endswith((*TARS, *PARQUETS)) for p in patterns)
        found = open_folder(Location(parent, location.query)).walk(is_ignored, is_flat)
        for pattern in patterns:
            matches = None if pattern in found else matcher(pattern, or_below=True)
            own = list(filter(matches, found)) if matches else [pattern]
            stamps |= {parent.removeprefix(root) + name: found[name] for name in own}
            missing += [] if own else [parent.removeprefix(root) + pattern]
    if missing and stamps:
        raise InputError(
            f"{location.without_query()} names shards that are missing: {listed(missing)}. "
            "Restore them, or use * to take those that are there."
        )
    return open_folder(Location(root, location.query)), stamps


def _expanded(pattern: str) -> list[str]:
    import bracex

    try:
        return list(dict.fromkeys(bracex.iexpand(pattern, limit=limits.SHARDS.most)))
    except bracex.ExpansionLimitException:
        raise limits.SHARDS.error(os.path.basename(pattern)) from None  # noqa: PTH119


def _missing_numbers(names: list[str]) -> list[str]:
    counts = Counter((match[1], int(match[2])) for n in names if (match := SHARD.fullmatch(n)))
    return [
        f"Reading only {count:,} of the {total:,} shards of {stem}."
        for (stem, total), count in counts.items()
        if count < total
    ]
