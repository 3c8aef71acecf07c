"""Images that are decoded once, into an entry of the cache, and then read in any order."""

import contextlib
import json
import math
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import xxhash
from torch import Tensor

from unbroken.datasets.cache.entries import CacheDamage, MappedEntry, Record
from unbroken.datasets.cache.folder import using_cache
from unbroken.datasets.cache.kept import read_kept
from unbroken.datasets.order import Indices
from unbroken.datasets.order.arrangement import digest
from unbroken.datasets.rules import Rules
from unbroken.datasets.sets.decoding import Contents, decode
from unbroken.datasets.sets.image_set import FoundImages, ImageSet
from unbroken.datasets.sources.examples import ImageOptions
from unbroken.datasets.sources.files import open_files
from unbroken.datasets.sources.hold_out import ShardLayout, held_out_rows
from unbroken.datasets.sources.listing import Listing
from unbroken.errors import InputError
from unbroken.wording import listed

T = TypeVar("T")

_FORMAT = 4  # increase this whenever the same files would decode to a different entry
_ADVICE = "Shards that a pattern names, such as *.parquet, are streamed and need little room."


class _Decoded:
    """The entry that `decode` wrote, divided into its splits."""

    def __init__(self, entry: MappedEntry, rules: Rules) -> None:
        self._entry = entry
        self.contents = contents = Contents(**json.loads(entry.record(entry.rows - 1)))
        self._count = contents.size
        if not contents.is_captioned:
            self.labels = np.frombuffer(entry.record(self._count), "<i8")
        self.splits = _rows_of_splits(contents, rules)
        self.fingerprints = list(map(self._fingerprint, self.splits))

    def images(self, rows: Indices) -> Tensor:
        shape = self.contents.shape
        return torch.from_numpy(self._entry.stacked(rows, math.prod(shape)).reshape(-1, *shape))

    def captions(self, rows: Indices) -> list[str]:
        return [text.decode() for text in self._entry.records(self._count + rows)]

    def pairs(self, rows: Indices) -> list[tuple[Tensor, Any]]:
        images = self.images(rows).unbind()
        if self.contents.is_captioned:
            return list(zip(images, self.captions(rows), strict=True))
        return list(zip(images, torch.from_numpy(self.labels[rows]).unbind(), strict=True))

    def _fingerprint(self, rows: Indices) -> str:
        """Stored runs depend on these bytes."""
        contents, hashes = self.contents, self._entry.hashes
        state = xxhash.xxh3_128(np.array([*contents.shape, len(contents.classes)], "<i8").data)
        targets = hashes(self._count + rows) if contents.is_captioned else self.labels[rows]
        state.update(hashes(rows).data)
        state.update(targets.data)
        return state.hexdigest()


def _rows_of_splits(contents: Contents, rules: Rules) -> list[Indices]:
    rows = np.arange(contents.size)
    if contents.own_validation:
        return np.split(rows, [-contents.own_validation])
    shards = contents.shards and ShardLayout(contents.shards[0], np.array(contents.shards[1]))
    held = held_out_rows(contents.size, shards, rules)
    return [np.delete(rows, held), held] if len(held) else [rows]


class _Reader:
    """Reads the decoded images of a location, and decodes them again if they are damaged."""

    def __init__(self, listing: Listing, options: ImageOptions, rules: Rules) -> None:
        self._location, self._options, self._rules = listing.location, options, rules
        self._decoded: _Decoded | None = None
        self._fingerprints: list[str] | None = None
        self._open_and_read(listing, lambda _: None)

    def __getstate__(self) -> dict[str, object]:
        """Without the memory map, since the copy may be read on another node."""
        return vars(self) | {"_decoded": None}

    def read(self, take: Callable[[_Decoded], T]) -> T:
        if self._decoded:
            with contextlib.suppress(CacheDamage):
                return take(self._decoded)
        return self._open_and_read(Listing.of(self._location), take)

    def _open_and_read(self, listing: Listing, take: Callable[[_Decoded], T]) -> T:
        def make(scratch: Path) -> Generator[Record, None, None]:
            with open_files(listing, scratch, self._options.splits, self._rules) as files:
                yield from decode(files, self._options)

        def read(entry: MappedEntry) -> T:
            decoded = _Decoded(entry, self._rules)
            if self._fingerprints not in (None, decoded.fingerprints):
                raise InputError(
                    f"The decoded images were damaged or absent, and {self._location} has changed "
                    "since it was loaded. Restore the data, or start a new run."
                )
            self._decoded, self._fingerprints = decoded, decoded.fingerprints
            return take(decoded)

        rules = self._rules.refuses_doubt, self._rules.reads_metadata
        subject = digest(_FORMAT, listing.folder.uri(""), listing.file, self._options, rules)
        version = digest(sorted(listing.stamps.items()))
        with using_cache(_ADVICE):
            return read_kept(subject, version, make, read, f"decode {listing}")


class DecodedImages(ImageSet):
    def __init__(
        self, reader: _Reader, rows: Indices, fingerprint: str, contents: Contents
    ) -> None:
        self._reader, self._rows, self.fingerprint = reader, rows, fingerprint
        channels, height, width = contents.shape
        self.shape, self.classes = (channels, height, width), tuple(contents.classes)
        self._is_captioned = contents.is_captioned
        self._all_captions: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self._rows)

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Tensor, Any]]:
        rows = self._rows.take(indices)
        return self._reader.read(lambda decoded: decoded.pairs(rows))

    def _captions(self) -> Sequence[str]:
        if not self._all_captions:
            self._all_captions = tuple(self._reader.read(lambda own: own.captions(self._rows)))
        return self._all_captions


def decode_images(listing: Listing, options: ImageOptions, rules: Rules) -> FoundImages:
    reader = _Reader(listing, options, rules)
    decoded = reader.read(lambda decoded: decoded)
    contents = decoded.contents
    rules.note_other_splits(contents.had_other_splits)
    splits = zip(decoded.splits, decoded.fingerprints, strict=True)
    sets = [DecodedImages(reader, rows, fingerprint, contents) for rows, fingerprint in splits]
    origins = [f"from {origin}" for origin in contents.origins] or ["", ""]
    if not contents.own_validation:
        origins = [origins[0], "held out"]
    return FoundImages(sets, origins, contents.notes + _classes_without_images(decoded))


def _classes_without_images(decoded: _Decoded) -> list[str]:
    if not (classes := decoded.contents.classes):
        return []
    counts = np.bincount(decoded.labels[decoded.splits[0]], minlength=len(classes))
    if not (unused := [classes[number] for number in np.flatnonzero(counts == 0)]):
        return []
    return [f"These classes have no training image in {decoded.contents.root}: {listed(unused)}."]
