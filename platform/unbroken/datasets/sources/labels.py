"""Labels, whatever file they come from: what a stored one means, and its class number."""

import array
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unbroken.errors import InputError

MAX_CLASSES = 100_000
LABEL_WORDS = frozenset(("label", "labels", "class", "category", "target", "targets", "y"))
LABEL_ADVICE = "Mend the labels, or do without them: labels=false."


def plain_label(stored: Any, normalizes: bool = True) -> Any:
    """A text or an int. Anything else is returned for the caller to refuse."""
    if isinstance(stored, list) and len(stored) == 1:
        stored = stored[0]
    elif isinstance(stored, list) and stored.count(1) == 1 and stored.count(0) == len(stored) - 1:
        return stored.index(1)  # one-hot
    if isinstance(stored, bytes):
        stored = stored.decode(errors="replace")
    if isinstance(stored, str):
        return unicodedata.normalize("NFC", stored) if normalizes else stored
    is_whole = isinstance(stored, int) or (isinstance(stored, float) and stored.is_integer())
    return int(stored) if is_whole else stored


class Classes:
    """Numbers are kept, gaps included. Texts are numbered in sorted order, digits by value."""

    def __init__(self, labels: Collection[Any] = (), names: Sequence[str] = ()) -> None:
        """`labels` are all texts or all ints. `names` are the format's own, for the ints."""
        self._numbers: dict[str, int] = {}
        if any(isinstance(label, str) for label in labels):
            names = sorted(labels)
            names = sorted(names, key=int) if all(map(str.isdecimal, names)) else names
            self._numbers = {name: number for number, name in enumerate(names)}
        self.names = tuple(names or map(str, range(max(labels, default=-1) + 1)))

    def number_of(self, label: Any) -> int | None:
        """None if a `plain_label` is none of the classes."""
        if isinstance(label, str):
            return self._numbers.get(label)
        return label if isinstance(label, int) and 0 <= label < len(self.names) else None


class LabelEncoder:
    """Collects the labels of all examples, which must be of one kind, and then numbers them."""

    def __init__(self, class_names: Sequence[str]) -> None:
        self._class_names = class_names
        self._codes: dict[int | str | None, int] = {}  # numbered in order of appearance
        self._coded = array.array("q")
        self._first: tuple[object, str] | None = None  # the first label's kind and description

    def add(self, name: str, stored: object) -> None:
        label, limit = plain_label(stored), len(self._class_names) or MAX_CLASSES
        if not (0 <= label < limit if isinstance(label, int) else isinstance(label, str | None)):
            raise InputError(
                f"{_describe(name, stored)}, which is not text, one-hot or a whole number from 0 "
                f"to {limit - 1:,}. {LABEL_ADVICE}"
            )
        kind = type(label), len(stored) if isinstance(stored, list) else None
        if self._first is None:
            self._first = kind, _describe(name, stored)
        elif kind != self._first[0]:
            raise InputError(f"{self._first[1]}, but {_describe(name, stored)}. {LABEL_ADVICE}")
        self._coded.append(self._codes.setdefault(label, len(self._codes)))

    def finish(self) -> tuple[NDArray[np.int64], tuple[str, ...]]:
        """Each example's class number, and the names of the classes."""
        coded = np.frombuffer(self._coded, np.int64)
        if None in self._codes:
            return coded, ()
        classes = Classes(self._codes, self._class_names)
        return np.array(list(map(classes.number_of, self._codes)))[coded], classes.names


def _describe(name: str, label: object) -> str:
    return f"{name} has no label" if label is None else f"{name} has the label {label!r:.60}"
