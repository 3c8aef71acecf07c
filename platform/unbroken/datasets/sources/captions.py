"""Captions, whatever file they come from: finding their column, and cleaning and storing them."""

import unicodedata
from collections.abc import Sequence

from unbroken.datasets.rules import Rules
from unbroken.datasets.sources.examples import Example
from unbroken.datasets.sources.files import reading
from unbroken.datasets.sources.split_names import words_in
from unbroken.errors import InputError
from unbroken.wording import counted, listed

MISSING_ADVICE = "Give every image a caption, which may be empty, or remove those without one."

_WORDS = frozenset(
    ("text", "texts", "txt", "caption", "captions", "prompt", "prompts", "description", "sentences")
)
_IF_ALONE = ("title", "alt", "alt_text", "summary", "sentence")


def named_like_captions(columns: Sequence[str], rules: Rules) -> list[str]:
    """blip_caption is. caption_id, license_text and negative_prompt only hold such a word."""
    exact = [name for name in columns if name.lower() in _WORDS]
    if rules.refuses_doubt:
        return exact or [name for name in columns if name.lower().endswith(("caption", "captions"))]
    return exact or _with_such_a_word(columns)


def _with_such_a_word(columns: Sequence[str]) -> list[str]:
    return [name for name in columns if _WORDS.intersection(words_in(name))]


def caption_column(
    texts: Sequence[str], captions: bool | str, where: str, rules: Rules, notes: list[str]
) -> str:
    """Choose among `texts`, the columns of text in the table at `where`."""
    if isinstance(captions, str):
        if captions not in texts:
            others = f"It has text in {listed(texts)}" if texts else "It has no column of text"
            raise InputError(f"{where} has no captions in {captions!r}. {others}.")
        return captions
    named = named_like_captions(texts, rules)
    found = named or _with_such_a_word(texts) or texts
    if not found:
        raise InputError(f"{where} has no column of text. Add one, or do without captions.")
    if len(found) > 1:
        raise InputError(
            f"{where} has text in {listed(found)}. Choose, as in captions={listed(found[:1])}."
        )
    if rules.refuses_doubt and not named and found[0].lower() not in _IF_ALONE:
        raise InputError(
            f"No column of {where} is named like captions. If {found[0]!r} holds them, say so: "
            f"captions={listed(found)}."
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


def with_target_read(example: Example) -> Example:
    """Read a caption or a label that has a file of its own."""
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
