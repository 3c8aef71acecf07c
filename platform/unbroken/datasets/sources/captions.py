"""Captions, whatever file they come from: finding their column, and cleaning and storing them."""

import unicodedata
from collections.abc import Sequence

from unbroken.datasets.sources.examples import Example
from unbroken.datasets.sources.files import reading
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


def plain_caption(stored: object) -> object:
    """The first of several, in one Unicode form. What is no text is for the caller to refuse."""
    if isinstance(stored, list):
        stored = stored[0] if stored else None
    if not isinstance(stored, str):
        return stored
    return unicodedata.normalize("NFC", stored).replace("\r\n", "\n").strip()


def with_caption_read(example: Example) -> Example:
    """Read a caption that has a file of its own."""
    return example._replace(label=example.label()) if callable(example.label) else example


class CaptionEncoder:
    """Collects the captions of all examples, as UTF-8."""

    def __init__(self) -> None:
        self.texts: list[bytes] = []
        self._with_several = 0

    def add(self, name: str, stored: object) -> None:
        self._with_several += isinstance(stored, list) and len(stored) > 1
        if (caption := plain_caption(stored)) is None:
            raise InputError(f"{name} has no caption. {MISSING_ADVICE}")
        if not isinstance(caption, str):
            raise InputError(f"{name} has the caption {caption!r:.60}. Store it as text.")
        with reading(f"the caption of {name}"):  # JSON can hold half of a surrogate pair
            self.texts.append(caption.encode())

    def notes(self, root: str) -> list[str]:
        notes = []
        if self._with_several:
            images = counted(self._with_several, "image")
            notes.append(f"{root} has several captions for {images}. The first of each is used.")
        if empty := self.texts.count(b""):
            notes.append(f"{root} has an empty caption for {counted(empty, 'image')}.")
        return notes
