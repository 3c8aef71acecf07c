"""Which stored files a location stands for."""

import re
from dataclasses import dataclass
from typing import Self

from unbroken.errors import InputError
from unbroken.image_sets.source import reading
from unbroken.storage import Location, open_folder, open_parent
from unbroken.storage.folder import Folder, Stamp

CACHE_FOLDER = "unbroken-decoded"

_CLUTTER = (
    *("__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "system volume information"),
    *("lost+found", "@eadir", CACHE_FOLDER),  # @eaDir holds the thumbnails of a Synology drive
)
_RECORDS = ("run.json", "sweep.json")
_RECORD_START = re.compile(rb'{\s*"format_version": \d+,\s*"(recipe|identity)":')
_IDX_IMAGES = re.compile(r"(.*)images([-._]idx)3(.*?)(\.gz)?")


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


@dataclass(frozen=True)
class Listing:
    """Making one reads none of the data."""

    folder: Folder
    file: str  # the one that was named; empty if the folder was
    stamps: dict[str, Stamp]

    @classmethod
    def of(cls, location: Location) -> Self:
        folder = open_folder(location)
        with reading(folder.show()):
            is_bucket = re.fullmatch(r"\w+://[^/]*/?", folder.location.partition("?")[0])
            parent, name = (folder, "") if is_bucket else open_parent(location)
            if name and parent.stamp(name):
                names = (name, *_idx_labels(name))
                return cls(parent, name, {n: stamp for n in names if (stamp := parent.stamp(n))})
            if stamps := _without_runs(folder, folder.walk(is_clutter)):
                return cls(folder, "", stamps)
        raise InputError(
            f"There is no data at {folder.show().partition('?')[0]}: it is missing or empty. "
            "Give a file or a folder that every node can read."
        )

    def __str__(self) -> str:
        return self.folder.show(self.file).partition("?")[0]


def _idx_labels(images: str) -> tuple[str, ...]:
    if match := _IDX_IMAGES.fullmatch(images):
        return match.expand(r"\1labels\g<2>1\3"), match.expand(r"\1labels\g<2>1\3.gz")
    return ()


def _without_runs(folder: Folder, stamps: dict[str, Stamp]) -> dict[str, Stamp]:
    """With `data=.` the runs lie among the images, and their previews would join them."""

    def is_record(name: str) -> bool:
        if name.rpartition("/")[2] not in _RECORDS:
            return False
        with folder.open(name) as file:
            return _RECORD_START.match(file.read(100)) is not None

    runs = tuple(name.rpartition("/")[0] + "/" for name in stamps if is_record(name))
    return {name: stamp for name, stamp in stamps.items() if not name.startswith(runs)}
