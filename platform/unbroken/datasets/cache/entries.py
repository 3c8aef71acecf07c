"""One entry of the image cache: its files, and checking them against its fingerprints.

KEY.bin holds the pixels, and then an int64 for each image. That is the image's label or, with
captions, where its caption ends in the UTF-8 text that comes last. KEY.json is the index.

KEY.sums holds the digests from which the fingerprints were computed, and then a hash of the index.
Opening checks those digests, and reading an image checks the image against its own. So damage is
found whenever it comes, and no process has to read the whole cache before it starts.
"""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from unbroken.datasets.sets.decoding import CacheIndex, Digests, fingerprints_of


class CacheDamage(ValueError):
    """The entry is not what was decoded."""


class CacheEntry:
    """Decoded images in a memory map. All processes of a node share one copy in the page cache."""

    def __init__(self, file: Path, index: CacheIndex, digests: Digests) -> None:
        self.file, self.index, self.digests = file, index, digests
        content = np.asarray(np.memmap(file, mode="r"))
        size = index.count * math.prod(index.shape)
        self._images: NDArray[np.uint8] = content[:size].reshape(index.count, *index.shape)
        numbers, self._text = np.split(content[size:], [8 * index.count])
        self._numbers: NDArray[np.int64] = numbers.view("<i8").reshape(index.count)
        if len(self._text) != (self._numbers[-1] if index.captioned else 0):
            raise CacheDamage(f"{file} has the wrong size")

    @classmethod
    def open(cls, file: Path, hash_anew: bool = False) -> Self:
        """`hash_anew` reads every image, in place of KEY.sums, which earlier releases lack."""
        described = file.with_suffix(".json").read_bytes()
        index = CacheIndex(**json.loads(described))
        if hash_anew:
            entry = cls(file, index, np.empty((2, 0), "<u8"))
            entry.digests = entry._hash_all()
        else:
            sums = np.asarray(np.memmap(file.with_suffix(".sums"), "<u8", mode="r"))
            if sums[-1] != xxhash.xxh3_64_intdigest(described):
                raise CacheDamage(f"the index of {file} has changed")
            entry = cls(file, index, sums[:-1].reshape(2, index.count))
        found = fingerprints_of(entry.digests, index.shape, index.classes, index.own_validation)
        if found != index.fingerprints:
            raise CacheDamage(f"{file} does not match its fingerprints")
        return entry

    def images(self, rows: NDArray[np.int64]) -> NDArray[np.uint8]:
        """A copy, which is checked after it is made."""
        images = self._images[rows]
        self._require(map(xxhash.xxh3_64_intdigest, images), self.digests[0, rows])
        return images

    def labels(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        labels = self._numbers[rows]
        self._require(labels.tolist(), self.digests[1, rows])
        return labels

    def captions(self, rows: NDArray[np.int64]) -> list[str]:
        texts = list(map(self._caption, rows))
        self._require(map(xxhash.xxh3_64_intdigest, texts), self.digests[1, rows])
        return [text.decode() for text in texts]

    def _caption(self, row: int) -> bytes:
        return self._text[self._numbers[row - 1] if row else 0 : self._numbers[row]].tobytes()

    def _require(self, found: Iterable[int], expected: NDArray[np.uint64]) -> None:
        if list(found) != expected.tolist():
            raise CacheDamage(f"{self.file} does not match its checksums")

    def _hash_all(self) -> Digests:
        digests = np.empty((2, self.index.count), "<u8")
        digests[1] = self._numbers
        for row, image in enumerate(self._images):
            digests[0, row] = xxhash.xxh3_64_intdigest(image)
            if self.index.captioned:
                digests[1, row] = xxhash.xxh3_64_intdigest(self._caption(row))
        return digests

    def sums(self) -> bytes:
        """The content of KEY.sums."""
        of_index = xxhash.xxh3_64_intdigest(self.file.with_suffix(".json").read_bytes())
        return self.digests.tobytes() + of_index.to_bytes(8, "little")
