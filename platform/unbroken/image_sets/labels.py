"""Labels of any kind become class numbers and class names."""

import array
import unicodedata

import numpy as np
from numpy.typing import NDArray

from unbroken.batches.order import Indices
from unbroken.errors import InputError
from unbroken.image_sets.files import Files
from unbroken.image_sets.source import some

_MOST_CLASSES = 100_000
_MEND = "Mend the labels, or do without them: labels=false."


class Labels:
    """Numbers stay as they are, also if one-hot. Texts are numbered in sorted order."""

    def __init__(self, class_names: list[str]) -> None:
        self._class_names = class_names
        self._codes: dict[int | str | None, int] = {}  # in order of first sight
        self._coded = array.array("q")
        self._first: tuple[str, object, object] | None = None

    def add(self, name: str, raw: object) -> None:
        label = self._checked(name, raw)
        kind = type(label), len(raw) if isinstance(raw, list) else None
        self._first = self._first or (name, raw, kind)
        if kind != self._first[2]:
            first, this = (
                f"{where} has {'no label' if what is None else f'the label {what!r:.60}'}"
                for where, what in (self._first[:2], (name, raw))
            )
            raise InputError(f"{first}, but {this}. {_MEND}")
        self._coded.append(self._codes.setdefault(label, len(self._codes)))

    def _checked(self, name: str, label: object) -> int | str | None:
        if isinstance(label, list) and len(label) == 1:
            label = label[0]
        elif isinstance(label, list) and label.count(1) == 1 == len(label) - label.count(0):
            label = label.index(1)
        if isinstance(label, bytes):
            label = label.decode(errors="replace")
        if label is None or isinstance(label, str):
            return label and unicodedata.normalize("NFC", label)
        limit = len(self._class_names) or _MOST_CLASSES
        if isinstance(label, int | float) and 0 <= label < limit and label == int(label):
            return int(label)
        raise InputError(
            f"{name} has the label {label!r:.60}, which is not text, one-hot or a whole number "
            f"from 0 to {limit - 1:,}. {_MEND}"
        )

    def finish(self, files: Files, train_rows: Indices) -> tuple[NDArray[np.int64], list[str]]:
        """Each example's number, and each number's name."""
        coded = np.frombuffer(self._coded, np.int64)
        if None in self._codes:
            return coded, []
        if whole := [label for label in self._codes if isinstance(label, int)]:
            classes = self._class_names or list(map(str, range(max(whole) + 1)))
            numbers = np.array(whole)[coded]
        else:
            classes = sorted(map(str, self._codes))
            if all(name.isdecimal() for name in classes):
                classes.sort(key=int)
            places = {name: place for place, name in enumerate(classes)}
            numbers = np.array([places[str(label)] for label in self._codes])[coded]
        unused = np.setdiff1d(np.arange(len(classes)), numbers[train_rows])
        if len(unused):
            names = some([classes[number] for number in unused])
            files.notes.append(f"These classes have no training image in {files.root}: {names}.")
        return numbers, classes
