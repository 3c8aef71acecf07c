"""Captions, whatever file they come from: finding their column, and cleaning and storing them."""

import array
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from unbroken.datasets.sources.examples import Example
from unbroken.datasets.sources.files import DataFiles, reading
from unbroken.datasets.sources.splits import words_in
from unbroken.errors import InputError
from unbroken.wording import counted, listed

MISSING_ADVICE = "Give every image a caption, which may be empty, or remove those without one."

_WORDS = frozenset(
    ("text", "texts", "txt", "caption", "captions", "prompt", "prompts", "description", "sentences")
)


def named_like_captions(columns: Sequence[str]) -> list[str]:
    exact = [name for name in columns if name.lower() in _WORDS]
    return exact or [name for name in columns if _WORDS.intersection(words_in(name))]


def caption_column(notes: list[str], texts: Sequence[str], captions: bool | str, where: str) -> str:
    """Choose among `texts`, the columns of text in the table at `where`."""
    if isinstance(captions, str):
        if captions not in texts:
            others = f"It has text in {listed(texts)}" if texts else "It has no column of text"
            raise InputError(f"{where} has no captions in {captions!r}. {others}.")
        return captions
    found = named_like_captions(texts) or texts
    if not found:
        raise InputError(f"{where} has no column of text. Add one, or do without captions.")
    if len(found) > 1:
        raise InputError(
            f"{where} has text in {listed(found)}. Choose, as in captions={listed(found[:1])}."
        )
    if found[0].lower() not in _WORDS:
        notes.append(
            f"The column {found[0]!r} of {where} is taken for the captions. To confirm or change "
            f"that, name the column, as in captions={listed(found)}."
        )
    return found[0]


def cleaned(caption: str) -> str:
    return unicodedata.normalize("NFC", caption).replace("\r\n", "\n").strip()


def with_caption_read(example: Example) -> Example:
    """Read a caption that has a file of its own."""
    return example._replace(label=example.label()) if callable(example.label) else example


class CaptionEncoder:
    """Joins the captions into one run of UTF-8, and notes where each ends."""

    def __init__(self) -> None:
        self._text = bytearray()
        self._ends = array.array("q")
        self._digests = array.array("Q")
        self._with_several = 0
        self._empty = 0

    def add(self, name: str, caption: object) -> None:
        if isinstance(caption, list):
            self._with_several += len(caption) > 1
            caption = caption[0] if caption else None
        if caption is None:
            raise InputError(f"{name} has no caption. {MISSING_ADVICE}")
        if not isinstance(caption, str):
            raise InputError(f"{name} has the caption {caption!r:.60}. Store it as text.")
        with reading(f"the caption of {name}"):  # JSON can hold half of a surrogate pair
            encoded = cleaned(caption).encode()
        self._empty += not encoded
        self._text += encoded
        self._ends.append(len(self._text))
        self._digests.append(xxhash.xxh3_64_intdigest(encoded))

    def finish(self, files: DataFiles) -> tuple[bytes, NDArray[Any]]:
        """What the cache stores, and a hash of each caption."""
        if self._with_several:
            files.notes.append(
                f"{files.root} has several captions for {counted(self._with_several, 'image')}. "
                "The first of each is used."
            )
        if self._empty:
            files.notes.append(
                f"{files.root} has an empty caption for {counted(self._empty, 'image')}."
            )
        return np.array(self._ends, "<i8").tobytes() + self._text, np.array(self._digests, "<u8")
