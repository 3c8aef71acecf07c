"""Finding the files that a location stands for: a file, a folder, a glob or a brace pattern."""

import json
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Self

from unbroken.datasets.cache.folder import SUBFOLDERS
from unbroken.datasets.sources.compression import without_ending
from unbroken.errors import InputError
from unbroken.settings import limits
from unbroken.storage import open_folder, open_parent
from unbroken.storage.folder import Folder, Stamp, read_errors_as_input
from unbroken.storage.location import Location, LocationLike, is_pattern
from unbroken.wording import listed

INCOMPLETE = ".unbroken-incomplete"  # lies in a folder of samples until the last is written
TARS = (".tar", ".tar.gz", ".tgz")
METADATA_TABLES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_PARQUETS = (".parquet", ".pq")
_ARROWS = (".arrow", ".arrows", ".feather")
_JSONS = (".jsonl", ".ndjson", ".json")
_HUB_RECORDS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_IGNORED = (
    *("__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "system volume information"),
    *("lost+found", "@eadir", *SUBFOLDERS),  # @eaDir holds the thumbnails of a Synology drive
)
_RUN_RECORDS = ("run.json", "sweep.json")
_RUN_RECORD_START = re.compile(rb'{\s*"format_version": \d+,\s*"(recipe|identity)":')
_IDX_IMAGES = re.compile(r"(.*)images([-._]idx)3(.*?)(\.gz)?")


def is_tar(name: str) -> bool:
    return name.lower().endswith(TARS)


def is_parquet(name: str) -> bool:
    return name.lower().endswith(_PARQUETS)


def is_arrow(name: str) -> bool:
    return name.lower().endswith(_ARROWS)


def is_json(name: str) -> bool:
    return without_ending(name).lower().endswith(_JSONS)


def is_metadata_table(name: str) -> bool:
    return name.rpartition("/")[2].lower() in METADATA_TABLES


def is_arrow_cache(name: str) -> bool:
    """What `datasets` has computed from the files beside it."""
    return bool(re.fullmatch(r"cache-\w+\.arrow", name.rpartition("/")[2]))


def is_shard(name: str) -> bool:
    return is_tar(name) or is_parquet(name) or is_arrow(name) or is_json(name)


def is_ignored(name: str) -> bool:
    return name.startswith(".") or name.lower() in _IGNORED


@dataclass(frozen=True)
class Listing:
    """The names, sizes and times of the files at a location, found without reading the data."""

    folder: Folder
    stamps: dict[str, Stamp]  # by the path from `folder`
    file: str = ""  # if the location is one file
    pattern: str = ""  # if the location is one

    @classmethod
    def of(cls, given: LocationLike) -> Self:
        if not isinstance(given, str | os.PathLike):
            raise InputError(
                f"Data is named by one path or pattern, not a {type(given).__name__}. "
                "Braces can list several, as in {a,b}/*.tar."
            )
        location = Location.parse(given)
        with read_errors_as_input(location):
            parent, name = open_parent(location)
            if name and parent.stamp(name):
                names = (name, *_idx_labels(name))
                return cls(parent, {n: stamp for n in names if (stamp := parent.stamp(n))}, name)
            folder = open_folder(location)
            if not is_pattern(location.address) and folder.stamp(INCOMPLETE):
                raise InputError(f"`unbroken sample` has not finished {folder}. Run it again.")
            if stamps := _without_runs(folder, folder.walk(is_ignored)):
                return cls(folder, stamps)
            if is_pattern(location.address):
                folder, stamps = _matching(location)
        if not stamps:
            raise InputError(
                f"There is no data at {location.without_query()}: it is missing or empty. "
                "Give a location that every node can read."
            )
        return cls(folder, stamps, pattern=location.address)

    @property
    def chosen(self) -> str:
        """The pattern that the location has for the files' own names."""
        return self.file or self.pattern.rpartition("/")[2] or "*"

    @property
    def location(self) -> Location:
        """For a pattern, that of the folder which holds all its files."""
        return self.folder.location.child(self.file)

    def __str__(self) -> str:
        return self.location.without_query()

    def shard_names(self) -> list[str]:
        """The tars, or else the Parquet, Arrow or JSON files, in the order of their examples."""
        tars, parquets = (sorted(filter(own, self.stamps)) for own in (is_tar, is_parquet))
        if not tars and not parquets:
            if not (names := self._arrow_names() or self._json_names()):
                raise InputError(
                    f"{self} has no tar, Parquet, Arrow or JSON Lines shards, only "
                    f"{listed(sorted(self.stamps))}. For image files, use load_images."
                )
            return names
        if tars and not parquet_only_describes_tars(self.stamps):
            raise InputError(
                f"{self} has shards of two kinds, such as {tars[0]} and {parquets[0]}. "
                "Choose one with a pattern that ends in *.tar or *.parquet."
            )
        return tars or parquets

    def _arrow_names(self) -> list[str]:
        """`save_to_disk` lists its files in state.json, and may leave older ones beside them."""
        by_folder: dict[str, list[str]] = {}
        for name in sorted(filter(is_arrow, self.stamps)):
            if self.file or not is_arrow_cache(name):
                by_folder.setdefault(name[: name.rfind("/") + 1], []).append(name)
        for state in (name for name in self.stamps if name.rpartition("/")[2] == "state.json"):
            with read_errors_as_input(where := self.folder.show(state)):
                content = self.folder.read(state)
            folder = state.removesuffix("state.json")
            try:
                names = [folder + own["filename"] for own in json.loads(content)["_data_files"]]
            except (ValueError, LookupError, TypeError):  # it is some other program's
                continue
            if missing := [name for name in names if name not in self.stamps]:
                raise InputError(f"{where} names {listed(missing)}, which must be restored.")
            by_folder[folder] = names
        return [name for folder in sorted(by_folder) for name in by_folder[folder]]

    def _json_names(self) -> list[str]:
        """Beside .jsonl or compressed files, a plain .json file is taken to describe them."""
        names = sorted(n for n in self.stamps if is_json(n) and not n.endswith(_HUB_RECORDS))
        return [name for name in names if not name.lower().endswith(".json")] or names


def parquet_only_describes_tars(names: Collection[str]) -> bool:
    """Whether each Parquet file has a tar of its name, as img2dataset writes them."""
    stems = {name.rpartition(".tar")[0] for name in names if is_tar(name)}
    return all(name.rpartition(".")[0] in stems for name in filter(is_parquet, names))


def common_folders(names: Iterable[str]) -> str:
    """The longest path, ending in a slash, that all of `names` start with."""
    first, last = min(names, default=""), max(names, default="")
    folders = (first[: slash.end()] for slash in re.finditer("/", first))
    return max(filter(last.startswith, folders), default="")


def matching_names(pattern: str, names: Iterable[str], prefix: str = "") -> list[str]:
    """Those that a glob names or that lie in a folder it names, with or without their `prefix`."""
    from wcmatch import glob

    own = [pattern, glob.escape(pattern)]  # a real name may hold brackets
    own += [f"{each}/**" for each in own]
    matches = glob.compile(own, flags=glob.GLOBSTAR | glob.BRACE | glob.FORCEUNIX, limit=0).match
    return [name for name in names if matches(name) or (prefix and matches(prefix + name))]


def _idx_labels(images: str) -> tuple[str, ...]:
    if match := _IDX_IMAGES.fullmatch(images):
        return match.expand(r"\1labels\g<2>1\3"), match.expand(r"\1labels\g<2>1\3.gz")
    return ()


def _without_runs(folder: Folder, stamps: dict[str, Stamp]) -> dict[str, Stamp]:
    """Leave out runs and sweeps, whose previews would count as data with `data=.`."""

    def is_record(name: str) -> bool:
        if name.rpartition("/")[2] not in _RUN_RECORDS:
            return False
        with folder.open(name) as file:
            return _RUN_RECORD_START.match(file.read(100)) is not None

    runs = tuple(name.rpartition("/")[0] + "/" for name in stamps if is_record(name))
    return {name: stamp for name, stamp in stamps.items() if not name.startswith(runs)}


def _matching(location: Location) -> tuple[Folder, dict[str, Stamp]]:
    """Lists each folder once, since asking for each shard would take a request each."""
    by_folder: dict[str, list[str]] = {}
    for path in _expanded(location.address):
        fixed = re.split(r"[*?\[]", path, maxsplit=1)[0]
        parent = fixed[: fixed.rfind("/") + 1]
        by_folder.setdefault(parent, []).append(path.removeprefix(parent))
    root = common_folders(by_folder)
    if root.endswith("://"):
        raise InputError(f"{location.without_query()} spans buckets. Join those with a Mixture.")

    stamps: dict[str, Stamp] = {}
    missing = []
    for parent, patterns in by_folder.items():
        is_flat = all("/" not in p and is_shard(p) for p in patterns)
        found = open_folder(Location(parent, location.query)).walk(is_ignored, is_flat)
        for pattern in patterns:
            own = [pattern] if pattern in found else matching_names(pattern, found)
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
